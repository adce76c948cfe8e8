"""Keeps factories and pools in Ray's registry, so that a checkpoint holds only their name."""

from __future__ import annotations

import uuid
from typing import Any, NoReturn

import gymnasium as gym
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.tune.registry import ENV_CREATOR, _global_registry, register_env

from envpool_mgr import ConfigError
from envpool_mgr._for_adapters import Factory
from envpool_mgr_adapters.rllib._aliases import PREFIX
from envpool_mgr_adapters.rllib._creator import Creator
from envpool_mgr_adapters.rllib._size import check_size

# Our attribute on the config, a dict of plain data. It is stored in checkpoints. Version 1 has no
# "version" and no "aliases".
_NOTES = "envpool"
# For each name that this process has registered, the most exact alias of every env that has it.
_envs_named: dict[str, set[str]] = {}


def registered_factory(factory: Factory) -> Factory:
    """The function behind a name from Tune's `register_env`. Any other factory is itself."""
    is_tunes = isinstance(factory, str) and _is_registered(factory)
    return _global_registry.get(ENV_CREATOR, factory) if is_tunes else factory


def register(config: Any, creator: Creator, aliases: list[str]) -> None:
    """Registers the env for this config alone, and under each name that a checkpoint may ask."""
    latest = PREFIX + creator.plan.name
    register_env(own := f"{latest}-{uuid.uuid4().hex[:8]}", creator)
    for name in {*aliases, latest}:
        earlier = _envs_named.get(name, set()) if _is_registered(name) else set()
        _envs_named[name] = envs = earlier | {aliases[0]}
        register_env(name, creator if len(envs) == 1 else _ambiguous)
    config.environment(own)
    notes = {"version": 2, "env": own, "latest": latest, "aliases": aliases, "spaces": None}
    setattr(config, _NOTES, notes)


def check_room(config: Any) -> None:
    """The config may have changed since `configure`, by the user's hand or by Tune's."""
    name = stand_in_for_env(config) or config.env
    if isinstance(name, str) and name.startswith(PREFIX) and _is_registered(name):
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
    for alias in filter(_is_registered, notes.get("aliases", [notes["latest"]])):
        if _global_registry.get(ENV_CREATOR, alias) is not _ambiguous:
            return str(alias)
    kind = _UnconfiguredAgents if config.is_multi_agent else _Unconfigured
    register_env(name := f"unconfigured-{notes['env']}", lambda env_config: kind(notes))
    return name


def _ambiguous(env_config: Any) -> NoReturn:
    """Is registered under a name that several envs share."""
    raise ConfigError("Several envs have been configured under this name.")


def _is_registered(name: str) -> bool:
    return bool(_global_registry.contains(ENV_CREATOR, name))


class _Unconfigured(gym.Env[Any, Any]):
    """Has the spaces and nothing more, which is enough to load a checkpoint and use its policy."""

    def __init__(self, notes: dict[str, Any]) -> None:
        self._name = notes["latest"].removeprefix(PREFIX)
        if notes["spaces"] is None:
            self.reset()
        self.observation_space, self.action_space = notes["spaces"]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> NoReturn:
        raise ConfigError(
            "A checkpoint holds no factory and no pool, and this process has configured no env "
            "that is clearly its own. To go on sampling, call configure(...) with a pool or env "
            f"named {self._name!r} and the same factory before you load it. Or build the "
            "algorithm anew, and call restore_from_path."
        )


class _UnconfiguredAgents(_Unconfigured, MultiAgentEnv):
    def __init__(self, notes: dict[str, Any]) -> None:
        super().__init__(notes)
        self.agents = self.possible_agents = list(notes["spaces"][0])
