"""Tool environments and rubrics for verifiers that never score an outage.

The API is in `envpool_mgr_adapters.verifiers.v1` for verifiers 0.4 and newer, and in
`envpool_mgr_adapters.verifiers.classic` for `ToolEnv` and `Rubric`. These names serve both.
"""

from envpool_mgr_adapters._rollouts import LOST_METRIC, Server, Service

__all__ = ["LOST_METRIC", "Server", "Service"]
