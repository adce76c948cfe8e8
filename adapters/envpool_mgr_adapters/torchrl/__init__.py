"""TorchRL on guarded envs. It needs the `torchrl` extra."""

from envpool_mgr._for_adapters import needs_extra

with needs_extra("torchrl"):
    from envpool_mgr_adapters.torchrl._batches import CUT_KEY, DropInventedSteps
    from envpool_mgr_adapters.torchrl._env import ResilientTorchEnv

__all__ = ["CUT_KEY", "DropInventedSteps", "ResilientTorchEnv"]
