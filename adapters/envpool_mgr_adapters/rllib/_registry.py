"""Keeps factories and pools in Ray's registry, so that a checkpoint holds only their name."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any, NoReturn

import gymnasium as gym
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES
from ray.tune.registry import ENV_CREATOR, _global_registry, register_env

from envpool_mgr import ConfigError, ResilientEnv
from envpool_mgr.extend import EnvPlan

# Our attribute on the config, a dict of plain data. It is stored in checkpoints.
_NOTES = "envpool"
_PREFIX = "envpool-mgr-"


def register(config: Any, plan: EnvPlan) -> None:
    """Registers the env twice: for this config alone, and as the latest of its pool's name."""
    latest = _PREFIX + plan.name
    own = f"{latest}-{uuid.uuid4().hex[:8]}"
    for name in (own, latest):
        register_env(name, lambda env_config: ResilientEnv(plan))
    config.environment(own)
    setattr(config, _NOTES, {"env": own, "latest": latest, "spaces": None})


def keep_spaces(algorithm: Any) -> None:
    notes = getattr(algorithm.config, _NOTES, None)
    if notes is not None and algorithm.config.env == notes["env"]:
        notes["spaces"] = (algorithm.spaces or {}).get(INPUT_ENV_SINGLE_SPACES)


def stand_in_for_env(config: Any) -> str | Callable[[Any], gym.Env[Any, Any]] | None:
    """What to build if the config comes from a checkpoint, and its env was another process's."""
    notes = getattr(config, _NOTES, None)
    if notes is None or config.env != notes["env"] or _is_registered(notes["env"]):
        return None
    if _is_registered(notes["latest"]):
        return str(notes["latest"])
    return lambda env_config: _Unconfigured(notes)


def _is_registered(name: str) -> bool:
    return bool(_global_registry.contains(ENV_CREATOR, name))


class _Unconfigured(gym.Env[Any, Any]):
    """Has the spaces and nothing more, which is enough to load a checkpoint and use its policy."""

    def __init__(self, notes: dict[str, Any]) -> None:
        self._name = notes["latest"].removeprefix(_PREFIX)
        if notes["spaces"] is None:
            self.reset()
        self.observation_space, self.action_space = notes["spaces"]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> NoReturn:
        raise ConfigError(
            "A checkpoint holds no factory and no pool. To go on sampling, call configure(...) "
            f"with a pool or env named {self._name!r} before you load it."
        )
