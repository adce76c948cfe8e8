"""Real Stable-Baselines3 on real server processes."""

import io
import pickle

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from envpool_mgr import ConfigError
from envpool_mgr_adapters.sb3 import FaultCallback, ResilientVecEnv
from tests.support import stub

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
