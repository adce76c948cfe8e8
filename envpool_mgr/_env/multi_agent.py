"""The guard of a multi-agent env, in its wrapper's process."""

from __future__ import annotations

import copy
from typing import Any

from envpool_mgr._env.child.agents import ALL
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import FAULT_KEY, Step
from envpool_mgr._env.spec.plan import EnvPlan

ByAgent = dict[Any, Any]


class GuardedAgents:
    """What an adapter builds its own multi-agent env on. A fault ends all agents together.

    Attributes:
        env: The `ResilientEnv`, whose spaces are by agent.
        agents: The inner env's `agents`, or none after a fault.
    """

    def __init__(self, plan: EnvPlan) -> None:
        self.env = ResilientEnv(plan)
        self.agents: list[Any] = []
        # Of each agent that is not done. In a game of turns it may be many steps old.
        self._last: ByAgent = {}

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[ByAgent, ByAgent]:
        observations, rest = self.env.reset(seed=seed, options=options)
        self.agents, self._last = rest["agents"], copy.deepcopy(dict(observations))
        return observations, rest["infos"]

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """The flags have `"__all__"` too."""
        observations, reward, terminated, truncated, rest = self.env.step(actions)
        if FAULT_KEY in rest:
            last, self._last, self.agents = self._last, {}, []
            return (
                last,
                dict.fromkeys(last, reward),
                dict.fromkeys([*last, ALL], terminated),
                dict.fromkeys([*last, ALL], truncated),
                {
                    agent: {**rest.get("infos", {}).get(agent, {}), FAULT_KEY: rest[FAULT_KEY]}
                    for agent in last
                },
            )
        self.agents = rest["agents"]
        self._last.update(copy.deepcopy(observations))
        for flags in (rest["terminated"], rest["truncated"]):
            self._last = {agent: seen for agent, seen in self._last.items() if not flags.get(agent)}
        return (
            observations,
            rest["rewards"],
            {**rest["terminated"], ALL: terminated},
            {**rest["truncated"], ALL: truncated},
            rest["infos"],
        )


class SavesAgents:
    """For a multi-agent env that is built on `GuardedAgents`: what `save` and `restore` need."""

    _guard: GuardedAgents

    def _guarded(self) -> list[ResilientEnv]:
        return [self._guard.env]

    def _own_state(self) -> dict[str, Any]:
        return {"agents": self._guard.agents, "observations": self._guard._last}

    def _come_to_rest(self) -> None:
        pass

    def _go_on_from(self, state: dict[str, Any], steps: list[Step]) -> tuple[Any, ...]:
        self._guard.agents, self._guard._last = state["agents"], state["observations"]
        observations, agents = steps[0][0], steps[0][0] or ()
        flags = (dict.fromkeys(agents, False) for _ in range(2))
        return observations, dict.fromkeys(agents, 0.0), *flags, steps[0][4].get("infos", {})
