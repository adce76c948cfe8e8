"""Puts `envpool/seconds_lost` into an algorithm's log, from the first loss on."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv

from envpool_mgr_adapters._patching import patch_method
from envpool_mgr_adapters._time_lost import Period, TimeLost
from envpool_mgr_adapters.sb3._batch import BatchVecEnv
from envpool_mgr_adapters.sb3._vec_env import guarded_in

# Not on the model, whose attributes are saved with it.
_lost = weakref.WeakKeyDictionary[Any, TimeLost]()


def install() -> None:
    patch_method(BaseAlgorithm, "__init__", _init)
    for kind in (OnPolicyAlgorithm, OffPolicyAlgorithm):
        patch_method(kind, "dump_logs", _dump_logs)


def seconds_lost(model: Any) -> float:
    """Since the model was made or loaded."""
    lost = _lost.setdefault(model, TimeLost())
    lost.add(lost.news(functools.partial(_periods, model.env)))
    return lost.seconds


def _init(own: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    _lost[model] = TimeLost()
    own(model, *args, **kwargs)


def _dump_logs(own: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    if model.env is not None and (seconds := seconds_lost(model)):
        model.logger.record("envpool/seconds_lost", seconds)
    own(model, *args, **kwargs)


def _periods(envs: Any, after: float) -> list[list[Period]]:
    if isinstance(envs.unwrapped, SubprocVecEnv) and envs.has_attr("_lost_periods"):
        return list(envs.env_method("_lost_periods", after))
    if isinstance(envs.unwrapped, BatchVecEnv):  # its batches have one caller
        return [envs.unwrapped._envs._group.envs[0]._lost_periods(after)]
    return [env._lost_periods(after) for env in guarded_in(envs)]
