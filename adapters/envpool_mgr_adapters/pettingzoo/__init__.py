"""PettingZoo's parallel envs behind the guard. It needs the `pettingzoo` extra."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from envpool_mgr import Fault
from envpool_mgr._for_adapters import EnvOptions, Factory, SavesAgents, needs_extra
from envpool_mgr.extend import EnvPlan, GuardedAgents

with needs_extra("pettingzoo"):
    from pettingzoo import ParallelEnv

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["ResilientParallelEnv"]

# Every other attribute is the inner env's, or that of the wrapper around it which has it.
_OWN = (
    "_guard",
    "action_spaces",
    "agents",
    "metadata",
    "observation_spaces",
    "possible_agents",
    "render_mode",
)


class ResilientParallelEnv(SavesAgents, ParallelEnv):  # type: ignore[misc]
    """As `ResilientEnv`, with its options. A fault truncates every agent, and marks each info."""

    def __init__(self, factory: Factory, **options: Unpack[EnvOptions]) -> None:
        self._guard = GuardedAgents(EnvPlan(factory, options, multi_agent=True))
        env: Any = self._guard.env
        self.observation_spaces = dict(env.observation_space.spaces)
        self.action_spaces = dict(env.action_space.spaces)
        self.possible_agents = list(self.observation_spaces)
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self.agents: list[Any] = []

    @property
    def last_fault(self) -> Fault | None:
        return self._guard.env.last_fault

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in _OWN:
            raise AttributeError(name)
        return self.get_wrapper_attr(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or type(self) is not ResilientParallelEnv:
            super().__setattr__(name, value)
        else:
            self.set_wrapper_attr(name, value)

    def observation_space(self, agent: Any) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Any:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self._guard.reset(seed, options)
        self.agents = self._guard.agents
        return result

    def step(self, actions: dict[Any, Any]) -> Any:
        result = self._guard.step(actions)
        del result[2]["__all__"], result[3]["__all__"]
        self.agents = self._guard.agents
        return result

    def render(self) -> Any:
        return self._guard.env.render()

    def state(self) -> Any:
        return self.get_wrapper_attr("state")()

    @property
    def state_space(self) -> Any:
        return self.get_wrapper_attr("state_space")

    def get_wrapper_attr(self, name: str) -> Any:
        """As for `ResilientEnv`, and so is `set_wrapper_attr`."""
        return self._guard.env.get_wrapper_attr(name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        self._guard.env.set_wrapper_attr(name, value)

    def close(self) -> None:
        self._guard.env.close()
