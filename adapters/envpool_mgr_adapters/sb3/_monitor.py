"""Keeps cut episodes out of the monitors and the log, and has a monitor inside the guard found."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor

from envpool_mgr import FAULT_KEY
from envpool_mgr._for_adapters import is_wrapped_inside
from envpool_mgr_adapters._patching import patch_function, patch_method
from envpool_mgr_adapters.sb3._vec_env import guarded_in, is_invented, take_charge


def install() -> None:
    patch_function(is_wrapped, _is_wrapped)
    patch_method(Monitor, "step", _step)
    patch_method(VecMonitor, "step_wait", _step_wait)
    patch_method(BaseAlgorithm, "_setup_learn", _setup_learn)
    patch_method(BaseAlgorithm, "_update_info_buffer", _update_info_buffer)


def _is_wrapped(own: Callable[..., bool], env: Any, wrapper_class: type) -> bool:
    is_inside = (is_wrapped_inside(each, wrapper_class) for each in guarded_in(env))
    return own(env, wrapper_class) or any(is_inside)


def _step(own: Callable[..., Any], monitor: Any, action: Any) -> Any:
    if monitor.needs_reset:
        return own(monitor, action)  # which raises
    env = monitor.env
    _, _, terminated, _, info = step = env.step(action)
    if FAULT_KEY in info and not terminated:
        monitor.needs_reset = True
        return step
    _fill_keywords(monitor, info)
    monitor.env = SimpleNamespace(step=lambda _: step)
    try:
        return own(monitor, action)
    finally:
        monitor.env = env


def _step_wait(own: Callable[..., Any], monitor: Any) -> Any:
    envs = monitor.venv
    observations, rewards, dones, infos = envs.step_wait()
    cut = np.array([is_invented(info) for info in infos])
    for info in infos:
        _fill_keywords(monitor, info)
    whole = observations, rewards, np.where(cut, False, dones), infos
    monitor.venv = SimpleNamespace(step_wait=lambda: whole)
    try:
        infos = own(monitor)[3]
    finally:
        monitor.venv = envs
    monitor.episode_returns[cut], monitor.episode_lengths[cut] = 0, 0
    return observations, rewards, dones, infos


def _fill_keywords(monitor: Any, info: dict[str, Any]) -> None:
    """The step that a penalty makes lacks the keys that the env gives only at an ending."""
    if FAULT_KEY in info:
        info |= {key: info.get(key) for key in monitor.info_keywords}


def _setup_learn(own: Callable[..., Any], model: BaseAlgorithm, *args: Any, **kwargs: Any) -> Any:
    take_charge(model.env)
    return own(model, *args, **kwargs)


def _update_info_buffer(own: Callable[..., None], model: Any, infos: Any, dones: Any = None) -> Any:
    return own(model, [{} if is_invented(info) else info for info in infos], dones)
