"""TorchRL on guarded envs. It needs the `torchrl` extra.

Importing it has TorchRL's own collectors leave out the episodes that a fault cuts.
"""

from envpool_mgr._for_adapters import needs_extra

with needs_extra("torchrl"):
    from envpool_mgr_adapters.torchrl import _collector, _env
    from envpool_mgr_adapters.torchrl._batches import CUT_KEY, DropInventedSteps
    from envpool_mgr_adapters.torchrl._env import ResilientTorchEnv

_collector.install()
_env.install()

__all__ = ["CUT_KEY", "DropInventedSteps", "ResilientTorchEnv"]
