"""Keeps factories and pools in Ray's registry, so that a checkpoint holds only their name."""

from __future__ import annotations

import functools
import inspect
import uuid
from collections.abc import Mapping
from typing import Any, NoReturn

import gymnasium as gym
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.tune.registry import ENV_CREATOR, _global_registry, register_env

from envpool_mgr import ConfigError, ResilientEnv
from envpool_mgr._for_adapters import EnvOptions, Factory
from envpool_mgr.extend import EnvPlan
from envpool_mgr_adapters.rllib._multi_agent import GuardedMultiAgentEnv
from envpool_mgr_adapters.rllib._size import check_size

# Our attribute on the config, a dict of plain data. It is stored in checkpoints.
_NOTES = "envpool"
_PREFIX = "envpool-mgr-"


class Creator:
    """Builds a guarded env from RLlib's `env_config`."""

    def __init__(self, factory: Factory, options: EnvOptions, *, multi_agent: bool) -> None:
        self._is_id = isinstance(factory, str)
        self._keyword = _config_parameter(factory, skip=options.get("pool") is not None)
        if self._keyword is not None and callable(factory):
            parameter = inspect.signature(factory).parameters[self._keyword]
            if parameter.default is parameter.empty:  # or an empty env_config would replace that
                factory = functools.partial(factory, **{self._keyword: {}})
        self.plan = EnvPlan(factory, options, multi_agent=multi_agent)

    def __call__(self, env_config: Mapping[str, Any]) -> gym.Env[Any, Any]:
        # A plain dict: RLlib's own would have each env's process import Ray.
        plan, given = self.plan, dict(env_config)
        if given and (self._is_id or self._keyword):
            plan = plan.with_keywords({self._keyword: given} if self._keyword else given)
        return GuardedMultiAgentEnv(plan) if plan.multi_agent else ResilientEnv(plan)


def _config_parameter(factory: Any, skip: bool) -> str | None:
    try:
        names = list(inspect.signature(factory).parameters)[skip:]
    except (TypeError, ValueError):
        return None
    bound = getattr(factory, "keywords", None) or {}
    return next((n for n in ("env_config", "config") if n in names and n not in bound), None)


def register(config: Any, creator: Creator) -> None:
    """Registers the env twice: for this config alone, and as the latest of its pool's name."""
    latest = _PREFIX + creator.plan.name
    own = f"{latest}-{uuid.uuid4().hex[:8]}"
    for name in (own, latest):
        register_env(name, creator)
    config.environment(own)
    setattr(config, _NOTES, {"env": own, "latest": latest, "spaces": None})


def check_room(config: Any) -> None:
    """The config may have changed since `configure`, by the user's hand or by Tune's."""
    name = stand_in_for_env(config) or config.env
    if isinstance(name, str) and name.startswith(_PREFIX) and _is_registered(name):
        check_size(config, _global_registry.get(ENV_CREATOR, name).plan.pool)


def keep_spaces(algorithm: Any) -> None:
    notes = getattr(algorithm.config, _NOTES, None)
    if notes is not None and algorithm.config.env == notes["env"]:
        notes["spaces"] = (algorithm.spaces or {}).get(INPUT_ENV_SINGLE_SPACES)


def stand_in_for_env(config: Any) -> str | None:
    """What to build if the config comes from a checkpoint, and its env was another process's."""
    notes = getattr(config, _NOTES, None)
    if notes is None or config.env != notes["env"] or _is_registered(notes["env"]):
        return None
    if _is_registered(notes["latest"]):
        return str(notes["latest"])
    kind = _UnconfiguredAgents if config.is_multi_agent else _Unconfigured
    register_env(name := f"unconfigured-{notes['env']}", lambda env_config: kind(notes))
    return name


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


class _UnconfiguredAgents(_Unconfigured, MultiAgentEnv):
    def __init__(self, notes: dict[str, Any]) -> None:
        super().__init__(notes)
        self.agents = self.possible_agents = list(notes["spaces"][0])
