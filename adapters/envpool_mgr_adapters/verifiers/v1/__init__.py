"""For the `verifiers.v1` API, from verifiers 0.4 on."""

from envpool_mgr_adapters.verifiers._versions import require

require("v1")

from envpool_mgr_adapters.verifiers.v1._env import PooledEnv
from envpool_mgr_adapters.verifiers.v1._harness import PooledHarness
from envpool_mgr_adapters.verifiers.v1._rollout import RolloutLost
from envpool_mgr_adapters.verifiers.v1._task import PooledTask, pooled_reward

__all__ = ["PooledEnv", "PooledHarness", "PooledTask", "RolloutLost", "pooled_reward"]
