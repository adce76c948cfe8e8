"""A skyrl-gym text env on a pooled server."""

from envpool_mgr_adapters._rollouts import LOST_METRIC, BlockingServer, Service
from envpool_mgr_adapters.skyrl._env import PooledTextEnv

__all__ = ["LOST_METRIC", "BlockingServer", "PooledTextEnv", "Service"]
