"""`save`, `restore` and `deepcopy` under the conventions of trainers and of many agents."""

import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from envpool_mgr import restore, save
from envpool_mgr.extend import EnvPlan
from envpool_mgr_adapters.pettingzoo import ResilientParallelEnv
from envpool_mgr_adapters.sb3 import ResilientVecEnv
from tests.env.test_saving import assert_same, guarded

OPTIONS = {"resume": True, "isolation": "none"}


def ours(folder):
    envs = ResilientVecEnv("CartPole-v1", num_envs=2, **OPTIONS)
    return VecFrameStack(VecNormalize(VecMonitor(envs, str(folder))), 3)


def theirs(folder):
    return DummyVecEnv([lambda: Monitor(guarded("CartPole-v1"), str(folder))] * 2)


def play(envs, steps):
    seen = []
    for _ in range(steps):
        *result, infos = envs.step(np.array([envs.action_space.sample() for _ in range(2)]))
        seen.append((*copy.deepcopy(result), [info.get("episode", {}).get("r") for info in infos]))
    return seen


@pytest.mark.parametrize("make", [ours, theirs])
def test_a_vec_env_goes_on_with_its_stack_its_statistics_and_its_monitor(tmp_path, make):
    first, second = make(tmp_path / "first"), make(tmp_path / "second")
    first.seed(0)
    first.reset()
    *_, last = play(first, 30)
    observations, infos = restore(second, pickle.loads(pickle.dumps(save(first))))
    assert_same(observations, last[0])
    assert len(infos) == 2
    assert_same(play(second, 60), play(first, 60))
    first.close(), second.close()
    assert len((tmp_path / "second.monitor.csv").read_text().splitlines()) > 2


def test_a_copy_of_a_vec_env_has_the_seed_that_waits_for_its_reset():
    first = ResilientVecEnv("CartPole-v1", num_envs=2, **OPTIONS)
    first.seed(3)
    twin, second = copy.deepcopy(first), ResilientVecEnv("CartPole-v1", num_envs=2, **OPTIONS)
    restore(second, save(first))
    expected = first.reset()
    for envs in (twin, second):
        assert_same(envs.reset(), expected)
        envs.close()
    first.close()


class Race(ParallelEnv):
    """An agent leaves once it has passed 3."""

    metadata = {"name": "race"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.rng, self.agents = np.random.default_rng(seed), ["a", "b"]
        self.places = {agent: self.rng.random(1) for agent in self.agents}
        return self.places, {agent: {} for agent in self.agents}

    def step(self, actions):
        self.places = {a: self.places[a] + actions[a] + self.rng.random() / 9 for a in self.agents}
        ended = {agent: bool(place[0] > 3) for agent, place in self.places.items()}
        self.agents = [agent for agent in ended if not ended[agent]]
        infos = {agent: {"by": actions[agent]} for agent in ended}
        return self.places, dict.fromkeys(ended, 1.0), ended, dict.fromkeys(ended, False), infos


def for_rllib():
    from envpool_mgr_adapters.rllib._multi_agent import GuardedMultiAgentEnv

    return GuardedMultiAgentEnv(EnvPlan(Race, OPTIONS, multi_agent=True))


@pytest.mark.parametrize(
    "make", [lambda: BaseParallelWrapper(ResilientParallelEnv(Race, **OPTIONS)), for_rllib]
)
def test_many_agents_go_on_as_bare_ones_after_one_has_left(make):
    bare, first, second = Race(), make(), make()
    for env in (bare, first):
        env.reset(seed=0)
        observations, *_, infos = env.step({"a": 3, "b": 0})
    assert_same(restore(second, pickle.loads(pickle.dumps(save(first)))), (observations, infos))
    twin, expected = copy.deepcopy(first), bare.step({"b": 1})
    assert second.agents == twin.agents == first.agents
    for env in (second, twin, first):
        assert_same(env.step({"b": 1})[:2], expected[:2])
        env.close()
