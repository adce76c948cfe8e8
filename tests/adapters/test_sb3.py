"""Real Stable-Baselines3 on real server processes."""

import io
import pickle
import random

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3 import DQN, PPO, HerReplayBuffer
from stable_baselines3.common import evaluation
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from envpool_mgr import ConfigError, GrpcEnv, GrpcServer, ResilientEnv
from envpool_mgr_adapters import sb3
from envpool_mgr_adapters.sb3 import FaultCallback, ResilientVecEnv
from tests.support import freeze, kill, stub
from tests.support.envs import Unlucky

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:A fault has cut")]

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}


@pytest.fixture
def faulty(make_pool):
    pool = make_pool(size=4)
    envs = ResilientVecEnv(stub.Saboteur, num_envs=3, pool=pool, step_timeout=1, fault_budget=None)
    yield VecMonitor(envs), lambda: pool.status().counts.episodes["fault"]
    envs.close()


def test_without_faults_it_matches_dummy_vec_env():
    ours = ResilientVecEnv("CartPole-v1", num_envs=2)
    results = []
    for envs in (ours, DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2)):
        envs.seed(1)
        results.append([envs.reset(), *(envs.step(np.array([0, 1])) for _ in range(30))])
    assert data_equivalence(*results, exact=True)
    ours.set_attr("gravity", 1.0, indices=1)
    assert ours.get_attr("gravity") == [9.8, 1.0]
    ours.close()


@pytest.mark.parametrize("callback", [False, True])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_the_replay_buffer_has_invented_steps_only_without_the_callback(faulty, callback, n_steps):
    envs, faults = faulty
    model = DQN("MlpPolicy", envs, learning_starts=30, buffer_size=9000, n_steps=n_steps, **SMALL)
    while faults() < 6:
        model.learn(150, callback=FaultCallback() if callback else None, reset_num_timesteps=False)
    model.save_replay_buffer(saved := io.BytesIO())
    assert b"envpool" not in saved.getvalue()
    buffer = pickle.loads(saved.getvalue())
    before, after = buffer.observations[: buffer.pos], buffer.next_observations[: buffer.pos]
    assert (before == after).all(axis=-1).sum() == (0 if callback else faults())
    goes_on = buffer.dones[: buffer.pos - 1] == 0
    assert np.array_equal(after[:-1][goes_on], before[1:][goes_on])
    assert ({episode["r"] for episode in model.ep_info_buffer} == {10}) == callback


@pytest.mark.parametrize("callback", [False, True])
def test_ppo_gives_invented_steps_weight_only_without_the_callback(faulty, callback):
    envs, faults = faulty
    seen, errors = [], []

    class Spy(PPO):
        def train(self):
            buffer = self.rollout_buffer
            # An episode's real steps all have reward 1, plus a value if they are truncated.
            errors.extend(buffer.advantages[buffer.rewards != 1])
            seen.extend(len(batch.actions) for batch in buffer.get(16))
            super().train()

    model, ours = Spy("MlpPolicy", envs, n_steps=32, batch_size=16, n_epochs=1, **SMALL), None
    while faults() < 6:
        ours = ours or (FaultCallback() if callback else None)
        model.learn(96, callback=ours, reset_num_timesteps=False)
    assert model.num_timesteps - sum(seen) == (faults() if callback else 0)
    assert (len(errors), not any(errors)) == (faults(), callback)
    assert not callback or ours.faults == faults()


@pytest.mark.filterwarnings("default")
def test_it_warns_without_the_callback_and_refuses_a_buffer_that_it_cannot_mend(faulty):
    envs, faults = faulty
    model = DQN("MlpPolicy", envs, replay_buffer_kwargs={"handle_timeout_termination": False})
    with pytest.raises(ConfigError, match="handle_timeout_termination"):
        model.learn(1, callback=FaultCallback())
    with pytest.warns(UserWarning, match="without FaultCallback"):  # noqa: PT031
        while not faults():
            envs.step(np.zeros(3, int))


UNLUCKY = {"isolation": "none", "carry": ["episodes"]}


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
@pytest.mark.parametrize(
    "make",
    [
        lambda: ResilientEnv(Unlucky, **UNLUCKY),
        lambda: ResilientVecEnv(Unlucky, num_envs=2, **UNLUCKY),
        lambda: VecMonitor(ResilientVecEnv(Unlucky, num_envs=2, **UNLUCKY)),
    ],
    ids=["plain", "vector", "monitored"],
)
def test_an_evaluation_scores_no_cut_episode(make, caplog):
    env = make()
    model = PPO("MlpPolicy", Unlucky(), **SMALL)
    assert evaluation.evaluate_policy(model, env, 10)[0] < 8
    assert sb3.evaluate_policy(model, env, 10, return_episode_rewards=True) == ([10] * 10,) * 2
    assert "episodes of the evaluation" in caplog.text
    env.close()


def test_the_callback_scores_no_cut_episode_and_the_monitor_files_none(tmp_path):
    envs = sb3.VecMonitor(ResilientVecEnv(Unlucky, num_envs=2, **UNLUCKY), str(tmp_path))
    judged = sb3.VecMonitor(ResilientVecEnv(Unlucky, num_envs=1, **UNLUCKY))
    judge, ours = sb3.EvalCallback(judged, n_eval_episodes=7, eval_freq=64), FaultCallback()
    PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, **SMALL).learn(256, callback=[ours, judge])
    envs.close(), judged.close()
    assert (judge.best_mean_reward, judge.last_mean_reward, judge.cut_episodes) == (10, 10, 6)
    assert ours.faults > 6
    assert set(load_results(tmp_path).r) == {10}


@pytest.mark.parametrize("callback", [False, True])
def test_a_plain_wrapper_is_mended_by_the_callback_or_gives_advice(caplog, callback):
    with ResilientEnv(Unlucky, **UNLUCKY) as env:
        model = PPO("MlpPolicy", env, n_steps=76, batch_size=38, n_epochs=1, **SMALL)
        model.learn(76, callback=FaultCallback() if callback else None)
    assert sum(len(batch.actions) for batch in model.rollout_buffer.get(38)) == 76 - 3 * callback
    assert ("is invented" in caplog.text) != callback


class Flipper(BitFlippingEnv):
    """Every real step changes its state."""

    def __init__(self):
        super().__init__(n_bits=6, max_steps=6)

    def step(self, action):
        if random.random() < 0.1:
            raise ConnectionResetError
        return super().step(action)


@pytest.mark.parametrize("callback", [False, True])
def test_her_samples_invented_steps_only_without_the_callback(callback):
    envs = ResilientVecEnv(Flipper, num_envs=2, isolation="none", fault_budget=None)
    options = {"replay_buffer_class": HerReplayBuffer, "learning_starts": 100, "buffer_size": 150}
    model = DQN("MultiInputPolicy", envs, train_freq=32, **options, **SMALL)
    model.learn(500, callback=FaultCallback() if callback else None)
    batch = model.replay_buffer.sample(3000)
    envs.close()
    before, after = batch.observations["observation"], batch.next_observations["observation"]
    assert bool((before == after).all(-1).any()) != callback


def test_with_resume_ppo_ends_with_the_same_weights(make_pool):
    pool = make_pool(GrpcServer("CartPole-v1"), size=3, probe_timeout=1)

    def weights(harms):
        def strike(*_):
            if harm := harms.get(model.num_timesteps):
                pool.wait_ready(60)
                harm(next(slot.pid for slot in pool.status().slots if slot.holders))
            return True

        envs = ResilientVecEnv(GrpcEnv, num_envs=2, pool=pool, resume=True, step_timeout="auto")
        model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, **SMALL)
        model.learn(512, callback=strike)
        envs.close()
        return [parameter.detach().numpy() for parameter in model.policy.parameters()]

    disturbed = weights({10: kill, 200: freeze, 300: kill, 400: freeze})
    assert pool.status().counts.resumes["resumed"] >= 4
    assert data_equivalence(disturbed, weights({}), exact=True)
