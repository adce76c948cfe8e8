"""Stable-Baselines3 on guarded envs. It needs the `sb3` extra."""

from envpool_mgr.extend import needs_extra

with needs_extra("sb3"):
    from envpool_mgr_adapters.sb3._callback import FaultCallback
    from envpool_mgr_adapters.sb3._vec_env import ResilientVecEnv

__all__ = ["FaultCallback", "ResilientVecEnv"]
