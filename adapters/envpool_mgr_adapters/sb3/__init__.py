"""Stable-Baselines3 on guarded envs. It needs the `sb3` extra."""

from envpool_mgr._for_adapters import needs_extra

with needs_extra("sb3"):
    from envpool_mgr_adapters.sb3._callback import FaultCallback
    from envpool_mgr_adapters.sb3._evaluation import EvalCallback, evaluate_policy
    from envpool_mgr_adapters.sb3._monitor import VecMonitor
    from envpool_mgr_adapters.sb3._vec_env import ResilientVecEnv

__all__ = ["EvalCallback", "FaultCallback", "ResilientVecEnv", "VecMonitor", "evaluate_policy"]
