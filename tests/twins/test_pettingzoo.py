"""Scripts on PettingZoo's parallel API."""

import copy
import itertools

import pytest

pytest.importorskip("mpe2")

from pettingzoo.utils import BaseParallelWrapper, parallel_to_aec

from envpool_mgr import FAULT_KEY
from envpool_mgr_adapters.pettingzoo import ResilientParallelEnv
from tests.twins.harness import twins

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Scaled(BaseParallelWrapper):
    """A user's wrapper with a setting, which also tells the witness of each step."""

    def __init__(self, env, witness):
        super().__init__(env)
        self.scale, self._witness, self._numbers = 1.0, witness, itertools.count(1)

    def step(self, actions):
        self._witness.before_step(next(self._numbers))
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: self.scale * r for agent, r in rewards.items()}, *rest


def spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(max_cycles=4)


def rock_paper_scissors():
    from pettingzoo.classic import rps_v2

    return rps_v2.parallel_env(max_cycles=4)


def build(run, make):
    def factory(witness=run.witness):
        return Scaled(make(), witness)

    return run.closing(run.pick(factory, lambda: ResilientParallelEnv(factory))())


def evaluate(run, env, seeds):
    for seed in seeds:
        steps = [env.reset(seed=seed)]
        spaces = {agent: copy.deepcopy(env.action_space(agent)) for agent in env.agents}
        for space in spaces.values():
            space.seed(seed)
        while env.agents:
            steps.append(env.step({agent: spaces[agent].sample() for agent in env.agents}))
        if not any(FAULT_KEY in info for info in steps[-1][4].values()):
            run.seeded(seed, steps)


@pytest.mark.parametrize(
    "make", [spread, pytest.param(rock_paper_scissors, marks=pytest.mark.long)]
)
def test_a_curriculum_on_a_wrappers_attribute(tmp_path, make):
    def script(run):
        env = build(run, make)
        run.setting("agents", (env.possible_agents, env.metadata))
        evaluate(run, env, [0])
        env.scale = 2.0
        evaluate(run, env, range(1, 4))
        run.setting("settings", (env.scale, env.unwrapped.max_cycles))

    twins(script, tmp_path, kills=(6,))


@pytest.mark.long
def test_a_loop_over_turns_with_the_global_state(tmp_path):
    def script(run):
        env = parallel_to_aec(build(run, spread))
        for seed in range(3):
            env.reset(seed=seed)
            turns = [env.state()]
            for agent in env.agent_iter():
                *_, terminated, truncated, info = last = env.last()
                turns.append((agent, last))
                env.step(None if terminated or truncated else seed)
            if FAULT_KEY not in info:
                run.seeded(seed, turns)

    twins(script, tmp_path, kills=(6,))
