"""Each kind of RLlib training, under faults."""

import copy
import os
import sys

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("ray.rllib")

from gymnasium.utils.env_checker import data_equivalence
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.env.env_context import EnvContext

from envpool_mgr import ConfigError
from envpool_mgr_adapters.rllib import configure
from envpool_mgr_adapters.rllib._creator import Creator
from tests.support import agents, stub, until
from tests.support.envs import Puppet
from tests.support.replays import troubled
from tests.support.training import LearnerSpy, UsersCallback, small, transitions

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

OPTIONS = {"step_timeout": 2, "fault_budget": None}


def train_through_faults(algorithm):
    for _ in range(60):
        result = algorithm.train()
        ours = result.get("env_runners", {}).get("envpool", {})
        has_whole_episode = ours.get("episode_len_mean", 0) > 0  # with none, the mean is NaN
        if has_whole_episode and ours.get("faults_lifetime", 0) >= 4 and "learners" in result:
            assert result["fault_tolerance"]["num_remote_worker_restarts"] == 0
            return result
    raise AssertionError("it met too few faults")


@pytest.mark.parametrize("kind", ["recurrent", "async"])
def test_ppo(build, make_pool, kind):
    config, pool = LearnerSpy.on(small(runners=int(kind == "async"), envs=2)), make_pool(size=3)
    if kind == "async":
        config.env_runners(gym_env_vectorize_mode="async")
    else:
        config.rl_module(model_config={"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4})
    algorithm = build(configure(config, stub.Saboteur, pool=pool, **OPTIONS))
    assert train_through_faults(algorithm)["env_runners"]["envpool"]["episode_return_mean"] == 10
    assert LearnerSpy.counted[0] > LearnerSpy.counted[1] == 0
    algorithm.stop()
    until(lambda: pool.status().leases == 0)


def test_with_resume_ppo_ends_with_the_same_weights(build, tmp_path):
    def weights(**troubles):
        factory, config = troubled("CartPole-v1", tmp_path, **troubles), small().debugging(seed=0)
        algorithm = build(configure(config, factory, resume=True, step_timeout="auto"))
        assert not any(algorithm.train()["env_runners"]["envpool"]["faults"] for _ in range(3))
        return [p.detach().numpy() for p in algorithm.get_module().parameters()]

    disturbed = weights(crashes=[10, 200], hangs=[150])
    assert (tmp_path / "steps").stat().st_size > 303
    assert data_equivalence(disturbed, weights(), exact=True)


class Meeting(Puppet):
    """Its step ends only once another env has begun the same one."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.total = folder, 0

    def step(self, action):
        self.total += 1
        (self.folder / f"{self.total}-{os.getpid()}").touch()
        until(lambda: len(list(self.folder.glob(f"{self.total}-*"))) > 1, timeout=20)
        return super().step(action)


def test_a_runners_envs_step_side_by_side_unless_a_callback_has_wrapped_them(build, tmp_path):
    def first_observations(factory, wraps):
        config = small(envs=2).debugging(seed=3)
        runner = build(configure(config, factory)).env_runner
        if wraps:
            envs = runner.env.unwrapped.envs
            envs[0] = gym.wrappers.TransformAction(envs[0], seen.append, None)
        return [episode.get_observations(0) for episode in runner.sample(num_episodes=4)]

    seen = []
    together = first_observations(lambda: Meeting(tmp_path), wraps=False)
    assert data_equivalence(together, first_observations(Puppet, wraps=True), exact=True)
    assert len(seen) == 10


def test_appo(build, make_pool):
    config = small(APPOConfig(), runners=1).callbacks(UsersCallback)
    config.reporting(min_time_s_per_iteration=1).env_runners(rollout_fragment_length=25)
    algorithm = build(configure(config, stub.Saboteur, pool=make_pool(size=2), **OPTIONS))
    sampled = train_through_faults(algorithm)["env_runners"]
    assert (sampled["invented_seen"], sampled["envpool"]["episode_return_mean"]) == (0, 10)


def test_sac(build, make_pool):
    def continuous(endpoint):
        env = stub.Saboteur(endpoint, rate=0.04)
        env.action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
        return env

    config = small(SACConfig(), train_batch_size_per_learner=16)
    config.training(num_steps_sampled_before_learning_starts=50, n_step=3)
    config.env_runners(rollout_fragment_length=5).reporting(min_time_s_per_iteration=0)
    algorithm = build(configure(config, continuous, pool=make_pool(size=2), **OPTIONS))
    train_through_faults(algorithm)
    total, invented = transitions(algorithm.local_replay_buffer.episodes)
    assert total > invented == 0


def with_agents(config):
    return config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")


@pytest.mark.parametrize(("factory", "whole"), [(agents.Trio, 23), (agents.taking_turns, 10)])
def test_many_agents(build, make_pool, factory, whole):
    config = with_agents(LearnerSpy.on(small(runners=int(factory is agents.Trio), envs=2)))
    algorithm = build(configure(config, factory, pool=make_pool(size=3), **OPTIONS))
    sampled = train_through_faults(algorithm)["env_runners"]
    ours = sampled["envpool"]
    assert ours["episode_len_mean"] == sampled["episode_len_min"] == 10
    assert whole - 2 <= ours["episode_return_mean"] <= whole  # RLlib drops some hanging rewards
    assert LearnerSpy.counted[0] > LearnerSpy.counted[1] == 0


def test_a_penalty_reaches_every_agent(build, make_pool):
    config, options = with_agents(LearnerSpy.on(small())), {**OPTIONS, "penalty": lambda _: -5}
    train_through_faults(build(configure(config, agents.Trio, pool=make_pool(size=2), **options)))
    assert LearnerSpy.rewards == {1, -5}


@pytest.mark.parametrize(
    ("factory", "if_empty"),
    [
        (lambda anything: Puppet(anything), {}),
        (lambda anything, /: Puppet(anything), {}),
        (lambda anything=None: Puppet(anything), {}),
        (lambda size=3, config=None: Puppet(config), {}),
        (lambda config="mine": Puppet(config), "mine"),
        (lambda first=None, second=None: Puppet(first), None),
        (Puppet, None),
    ],
)
def test_a_factory_gets_the_context_unless_an_empty_one_would_replace_a_default(factory, if_empty):
    creator = Creator(factory, {"isolation": "none"}, multi_agent=False)
    for given, expected in (({}, if_empty), ({"a": 1}, {"a": 1})):
        with creator(EnvContext(given, worker_index=2)) as env:
            assert env.render_mode == expected
            assert not isinstance(expected, dict) or env.render_mode.worker_index == 2


def test_an_env_config_that_no_parameter_takes_is_refused():
    with pytest.raises(ConfigError, match="env_config has level, but"):
        Creator(lambda *, size=3: Puppet(), {}, multi_agent=False)({"level": 1})


def test_a_clients_option_keeps_its_default(make_pool):
    def client(endpoint, timeout=None):
        return Puppet(timeout)

    with Creator(client, {"pool": make_pool()}, multi_agent=False)(EnvContext({}, 1)) as env:
        assert env.render_mode is None


@pytest.mark.long
def test_an_envs_process_imports_rllib_only_if_its_env_needs_it():
    def factory(settings):
        facts = ["ray" in sys.modules, copy.deepcopy(settings).worker_index]
        changed = settings.copy_with_overrides(vector_index=4)
        return Puppet([*facts, changed.vector_index, isinstance(settings, type(changed))])

    creator = Creator(factory, {"warm_spares": 0}, multi_agent=False)
    with creator(EnvContext({}, worker_index=2)) as env:
        assert env.render_mode == [False, 2, 4, True]


@pytest.mark.long
def test_two_tune_trials_share_a_pool_and_each_factory_gets_its_env_config(
    ray, make_pool, tmp_path
):
    def factory(endpoint, env_config):
        env = stub.Saboteur(endpoint, rate=0.04)
        env.length = env_config["length"]
        return env

    pool = make_pool(size=3)
    config = configure(small(), factory, pool=pool, **OPTIONS)
    config.environment(env_config={"length": tune.grid_search([4, 6])})
    run = tune.RunConfig(storage_path=tmp_path, stop={"training_iteration": 3}, verbose=0)
    results = tune.Tuner("PPO", param_space=config, run_config=run).fit()
    ours = [result.metrics["env_runners"]["envpool"] for result in results]
    assert sorted(each["episode_return_mean"] for each in ours) == [4, 6]
    assert (
        sum(each["faults_lifetime"] for each in ours) == pool.status().counts.episodes["fault"] > 0
    )
    until(lambda: pool.status().leases == 0)
