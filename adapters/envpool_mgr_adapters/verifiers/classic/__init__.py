"""For the classic API of verifiers, up to 0.3.1: `ToolEnv` and `Rubric`."""

from envpool_mgr_adapters.verifiers._versions import require

require("classic")

from envpool_mgr_adapters.verifiers.classic._env import PooledToolEnv
from envpool_mgr_adapters.verifiers.classic._rewards import RolloutLost, pooled_reward

__all__ = ["PooledToolEnv", "RolloutLost", "pooled_reward"]
