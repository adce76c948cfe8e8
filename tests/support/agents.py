"""Multi-agent clients of the stand-in simulator."""

from pettingzoo import ParallelEnv

from tests.support.stub import Saboteur


class Trio(ParallelEnv):
    """All see what `Saboteur` does. The agent "brief" ends after three steps."""

    metadata = {"name": "trio"}  # noqa: RUF012
    possible_agents = ("a", "b", "brief")

    def __init__(self, endpoint, rate=0.02):
        self.sim = Saboteur(endpoint, rate)

    def observation_space(self, agent):
        return self.sim.observation_space

    def action_space(self, agent):
        return self.sim.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        observation = self.sim.reset(seed=seed)[0]
        return dict.fromkeys(self.agents, observation), {agent: {} for agent in self.agents}

    def step(self, actions):
        observation, _, is_over, _, _ = self.sim.step(0)
        self.steps += 1
        acted = self.agents
        ended = {agent: is_over or (agent == "brief" and self.steps == 3) for agent in acted}
        self.agents = [agent for agent in acted if not ended[agent]]
        return (
            dict.fromkeys(acted, observation),
            dict.fromkeys(acted, 1.0),
            ended,
            dict.fromkeys(acted, False),
            {agent: {"frame": self.steps} for agent in acted},
        )


def taking_turns(endpoint):
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class Turns(MultiAgentEnv):
        def __init__(self):
            self.sim = Saboteur(endpoint)
            self.agents = self.possible_agents = ["a", "b"]
            self.observation_spaces = dict.fromkeys("ab", self.sim.observation_space)
            self.action_spaces = dict.fromkeys("ab", self.sim.action_space)
            super().__init__()

        def reset(self, *, seed=None, options=None):
            return {"a": self.sim.reset(seed=seed)[0]}, {}

        def step(self, action_dict):
            [mover] = action_dict
            observation, _, is_over, _, _ = self.sim.step(0)
            seeing = "ab" if is_over else {"a": "b", "b": "a"}[mover]
            flags = {"__all__": is_over}, {"__all__": False}
            return dict.fromkeys(seeing, observation), {mover: 1.0}, *flags, {}

    return Turns()
