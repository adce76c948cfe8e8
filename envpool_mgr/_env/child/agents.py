"""Gives a multi-agent env the face of a single one, inside its process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from envpool_mgr._env.child.attributes import Attributes
from envpool_mgr._errors import ConfigError

ALL = "__all__"


def is_multi_agent(env: object) -> bool:
    return bool(_kinds(env) & {"MultiAgentEnv", "ParallelEnv", "AECEnv"})


def _kinds(env: object) -> set[str]:
    bases = (c for c in type(env).__mro__ if c.__module__.startswith(("ray.", "pettingzoo.")))
    return {base.__name__ for base in bases}


class Packed(gym.Env[Any, Any]):
    """Its observation is that of the agents who have one. The rest of a step is in its info."""

    def __init__(self, env: Any) -> None:
        self.env, kinds = env, _kinds(env)
        self._is_rllib = "MultiAgentEnv" in kinds
        if "AECEnv" in kinds or not (self._is_rllib or hasattr(env, "possible_agents")):
            raise ConfigError(
                "factory must return a PettingZoo parallel env or an RLlib MultiAgentEnv; got "
                f"{env!r}."
            )
        agents, spaces = env.possible_agents, (env.observation_space, env.action_space)
        if self._is_rllib:
            agents = agents or env.observation_spaces or env.observation_space
            spaces = env.get_observation_space, env.get_action_space
        self.observation_space, self.action_space = (
            gym.spaces.Dict([(agent, space_of(agent)) for agent in agents]) for space_of in spaces
        )
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.env.reset(seed=seed, options=options)
        return observations, {"infos": infos, "agents": list(self.env.agents)}

    def step(self, action: Any) -> Any:
        observations, rewards, terminated, truncated, infos = self.env.step(action)
        if not all(isinstance(part, Mapping) for part in (rewards, terminated, truncated)):
            raise ConfigError("The env's step must give its rewards and flags by agent.")
        agents = list(self.env.agents)
        if self._is_rllib:
            flags = bool(terminated.get(ALL)), bool(truncated.get(ALL))
        else:
            is_cut = any(truncated.values())
            flags = not agents and not is_cut, not agents and is_cut
        rest = {"rewards": rewards, "terminated": terminated, "truncated": truncated}
        total = sum(rewards.values())  # which is finite only if each is
        return observations, total, *flags, {**rest, "infos": infos, "agents": agents}

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return self._owner_of(name) is not None

    def get_wrapper_attr(self, name: str) -> Any:
        owner = self._owner_of(name) or self.env
        return getattr(owner, name, owner) if name == "unwrapped" else getattr(owner, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if is_set := force or self.has_wrapper_attr(name):
            setattr(self._owner_of(name) or getattr(self.env, "unwrapped", self.env), name, value)
        return is_set

    def _owner_of(self, name: str) -> Any:
        attributes = Attributes(self.env)
        return None if (place := attributes.find(name)) is None else attributes.layers[place[0]]
