"""Real Stable-Baselines3: what its buffers and scores hold. tests/twins has whole scripts."""

import io
import pickle
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import HumanOutputFormat, Logger
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

from envpool_mgr import GrpcEnv, GrpcServer, ResilientEnv
from envpool_mgr_adapters import sb3
from envpool_mgr_adapters.sb3 import FaultCallback, ResilientVecEnv
from tests.support import freeze, kill, stub
from tests.support.envs import Unlucky

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Evaluation environment")]

ROOT = Path(__file__).parents[2]
SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}
UNLUCKY = {"isolation": "none", "carry": ["episodes"]}


@pytest.fixture
def unlucky():
    envs = ResilientVecEnv(Unlucky, num_envs=3, **UNLUCKY)
    yield VecMonitor(envs)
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


@pytest.mark.parametrize("handles_timeouts", [True, False])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_the_replay_buffer_has_no_invented_step(unlucky, n_steps, handles_timeouts):
    options = {"replay_buffer_kwargs": {"handle_timeout_termination": handles_timeouts}}
    model = DQN("MlpPolicy", unlucky, buffer_size=150, n_steps=n_steps, **options, **SMALL)
    model.learn(336, callback=(counter := FaultCallback()))
    model.save_replay_buffer(saved := io.BytesIO())
    assert counter.faults > 9
    assert b"envpool" not in saved.getvalue()
    buffer = pickle.loads(saved.getvalue())
    before, after, dones, timeouts, rewards = (
        np.roll(getattr(buffer, name), -buffer.pos, axis=0)
        for name in ("observations", "next_observations", "dones", "timeouts", "rewards")
    )
    assert (rewards == 1).all()
    assert np.array_equal(after[:-1][dones[:-1] == 0], before[1:][dones[:-1] == 0])
    assert (timeouts <= dones).all()
    assert {episode["r"] for episode in model.ep_info_buffer} == {10}


def test_a_buffer_that_saves_memory_gives_no_invented_step_even_after_loading(unlucky):
    options = {"replay_buffer_kwargs": {"handle_timeout_termination": False}, **SMALL}
    model = DQN("MlpPolicy", unlucky, buffer_size=150, optimize_memory_usage=True, **options)
    buffer = pickle.loads(pickle.dumps(model.learn(336).replay_buffer))
    assert len(buffer.faulted_rows) == (buffer.rewards == 0).any(axis=1).sum() > 0
    assert (buffer.sample(3000).rewards == 1).all()


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_ppo_gives_invented_steps_no_weight(unlucky, is_recurrent, caplog):
    seen, errors = [], []

    class Spy(pytest.importorskip("sb3_contrib").RecurrentPPO if is_recurrent else PPO):
        def train(self):
            buffer = self.rollout_buffer
            errors.extend(buffer.advantages[buffer.rewards != 1])
            for batch in buffer.get(16):
                seen.append(batch.mask.sum() if is_recurrent else len(batch.actions))
            super().train()

    policy, counter = "MlpLstmPolicy" if is_recurrent else "MlpPolicy", FaultCallback()
    model = Spy(policy, unlucky, n_steps=32, batch_size=16, n_epochs=1, **SMALL).learn(192, counter)
    assert model.num_timesteps - sum(seen) == len(errors) == counter.faults > 6
    assert not any(errors)
    assert "is invented" not in caplog.text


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
    env, model = make(), PPO("MlpPolicy", Unlucky(), **SMALL)
    assert evaluate_policy(model, env, 10, return_episode_rewards=True) == ([10] * 10,) * 2
    assert "episodes of the evaluation" in caplog.text
    env.close()


class Gamble(gym.Env):
    """It deals a card. On one in five, its second step crashes. No reset has a seed."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,), float), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.card, self.steps = self.np_random.random(1), 0
        return self.card, {}

    def step(self, action):
        self.steps += 1
        if self.card > 0.8 and self.steps == 2:
            raise ConnectionResetError
        return self.card, 5.0, self.steps == 2, False, {}


def test_the_count_of_episodes_that_the_policy_crashes_stands_beside_the_score(caplog):
    with ResilientEnv(Gamble, isolation="none", fault_budget=None) as env:
        env.reset(seed=0)
        judge = EvalCallback(env, n_eval_episodes=30, eval_freq=2, verbose=0)
        model = PPO("MlpPolicy", Monitor(TimeLimit(Gamble(), 1)), n_steps=2, batch_size=2, **SMALL)
        model.set_logger(Logger(None, [HumanOutputFormat(log := io.StringIO())]))
        model.learn(2, judge)
    assert judge.failed_episodes == judge.cut_episodes > 2
    assert re.search(rf"failed_episodes +\| {judge.failed_episodes} ", log.getvalue())
    assert f"has failed in {judge.failed_episodes} of them" in caplog.text


def test_a_penalty_is_scored_although_the_monitor_inside_is_lost():
    options = {"isolation": "none", "fault_budget": None, "penalty": lambda fault: -100}
    with ResilientEnv(lambda: Monitor(Gamble()), **options) as env:
        env.reset(seed=0)
        scores, _ = evaluate_policy(PPO("MlpPolicy", env), env, 30, return_episode_rewards=True)
    assert set(scores) == {10, -95}


def test_the_callback_scores_no_cut_episode_and_the_monitor_files_none(tmp_path):
    envs = sb3.VecMonitor(ResilientVecEnv(Unlucky, num_envs=2, **UNLUCKY), str(tmp_path))
    judged = sb3.VecMonitor(ResilientVecEnv(Unlucky, num_envs=1, **UNLUCKY))
    judge, ours = sb3.EvalCallback(judged, n_eval_episodes=7, eval_freq=64), FaultCallback()
    PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, **SMALL).learn(256, callback=[ours, judge])
    envs.close(), judged.close()
    assert (judge.best_mean_reward, judge.last_mean_reward, judge.cut_episodes) == (10, 10, 6)
    assert ours.faults > 6
    assert set(load_results(tmp_path).r) == {10}


def in_processes(factories):
    return SubprocVecEnv(factories, start_method="spawn")  # a fork server would outlive the test


@pytest.mark.parametrize("kind", [DummyVecEnv, pytest.param(in_processes, marks=pytest.mark.long)])
def test_the_log_has_the_time_lost_with_no_callback(kind, make_pool):
    pool, table = make_pool(size=2), io.StringIO()
    envs = kind([lambda: ResilientEnv(lambda at: stub.Saboteur(at, rate=0), pool=pool)])
    model = PPO("MlpPolicy", envs, n_steps=8, batch_size=8, n_epochs=1, **SMALL)
    model.set_logger(Logger(None, [HumanOutputFormat(table)]))
    model.learn(8)
    assert "seconds_lost" not in table.getvalue()
    kill(next(slot.pid for slot in pool.status().slots if slot.holders))
    model.learn(8, reset_num_timesteps=False)
    envs.close()
    [logged] = re.findall(r"seconds_lost +\| (\S+)", table.getvalue())
    assert float(logged) == pytest.approx(pool.status().seconds_lost, rel=0.1)


def test_a_script_that_never_names_the_adapter_learns_nothing_invented():
    script = """
from envpool_mgr import ResilientEnv
from tests.support.envs import Unlucky
env = ResilientEnv(Unlucky, isolation="none", carry=["episodes"])
from stable_baselines3 import DQN
model = DQN("MlpPolicy", env, buffer_size=76).learn(76)
assert env.last_fault and (model.replay_buffer.rewards == 1).all()
assert {episode["r"] for episode in model.ep_info_buffer} == {10}
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100, cwd=ROOT)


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
