"""RLlib's face of a guarded multi-agent env."""

from __future__ import annotations

from typing import Any

from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envpool_mgr import FAULT_KEY
from envpool_mgr._for_adapters import SavesAgents
from envpool_mgr.extend import EnvPlan, GuardedAgents

# RLlib calls a truncated agent terminated if another has ended so before. This tells them apart.
PENALISED_KEY = "envpool_penalised"


class GuardedMultiAgentEnv(SavesAgents, MultiAgentEnv):
    """An attribute that RLlib's class does not have is the inner env's, to read, set or call."""

    _is_built = False

    def __init__(self, plan: EnvPlan) -> None:
        self._guard = GuardedAgents(plan)
        env: Any = self._guard.env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.observation_spaces = dict(env.observation_space.spaces)
        self.action_spaces = dict(env.action_space.spaces)
        self.possible_agents = list(self.observation_spaces)
        self.agents = list(self.possible_agents)
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self.take_charge_of_faults = env.take_charge_of_faults
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_built = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not self._is_built:
            raise AttributeError(name)
        return self._guard.env.get_wrapper_attr(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_built or name in vars(self) or hasattr(MultiAgentEnv, name):
            super().__setattr__(name, value)
        else:
            self._guard.env.set_wrapper_attr(name, value)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self._guard.reset(seed, options)
        self.agents = self._guard.agents or list(result[0])
        return result

    def step(self, action_dict: Any) -> Any:
        result = observations, _, terminated, _, infos = self._guard.step(action_dict)
        # RLlib wants an agent listed at its last step too.
        self.agents = list(dict.fromkeys([*self._guard.agents, *observations]))
        for info in infos.values() if terminated["__all__"] else ():
            if isinstance(info, dict) and FAULT_KEY in info:
                info[PENALISED_KEY] = True
        return result

    def render(self) -> Any:
        return self._guard.env.render()

    def close(self) -> None:
        self._guard.env.close()
