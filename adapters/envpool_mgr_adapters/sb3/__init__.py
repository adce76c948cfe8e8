"""Stable-Baselines3 on guarded envs. It needs the `sb3` extra.

Importing it has Stable-Baselines3's own algorithms, monitors and evaluation leave out what a fault
invents. Without a fault they do what they did.
"""

from envpool_mgr._for_adapters import needs_extra

with needs_extra("sb3"):
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecMonitor

    from envpool_mgr_adapters.sb3 import _batch, _evaluation, _logging, _monitor, _replay, _rollout
    from envpool_mgr_adapters.sb3._callback import EvalCallback, FaultCallback
    from envpool_mgr_adapters.sb3._vec_env import ResilientVecEnv

# `_rollout` builds on a method that `_monitor` has patched.
for _part in (_batch, _evaluation, _logging, _monitor, _replay, _rollout):
    _part.install()

__all__ = ["EvalCallback", "FaultCallback", "ResilientVecEnv", "VecMonitor", "evaluate_policy"]
