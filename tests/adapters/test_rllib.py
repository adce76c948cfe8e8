"""Real RLlib on real server processes."""

import os
import signal
import threading
import traceback

import pytest

pytest.importorskip("ray.rllib")

import gymnasium as gym
import psutil
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.tune import register_env
from ray.tune.registry import ENV_CREATOR, _global_registry

from envpool_mgr import ConfigError, FaultBudgetExceeded, PoolUnavailable, ResilientEnv
from envpool_mgr._pool.pool import info_of
from envpool_mgr_adapters.rllib import FaultCallback, configure
from envpool_mgr_adapters.rllib._registry import stand_in_for_env
from tests.support import output_of, stub, until
from tests.support.envs import Buggy, Puppet
from tests.support.training import LearnerSpy, UsersCallback, small, transitions

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

OPTIONS = {"step_timeout": 2, "fault_budget": None}


def guard(config, pool, callback):
    if callback:
        return configure(config.callbacks(UsersCallback), stub.Saboteur, pool=pool, **OPTIONS)
    register_env("unguarded", lambda _: ResilientEnv(stub.Saboteur, pool=pool, **OPTIONS))
    return config.environment("unguarded")


def train_through_faults(algorithm, pool):
    results = []
    while len(results) < 2 or pool.status().counts.episodes["fault"] < 12:
        assert len(results) < 30
        results.append(algorithm.train())
    assert results[-1]["fault_tolerance"]["num_remote_worker_restarts"] == 0
    assert results[-1]["fault_tolerance"]["num_env_runners_dropped_lifetime"] == 0
    return results


def small_dqn(**runners):
    config = DQNConfig().training(num_steps_sampled_before_learning_starts=50)
    config.reporting(min_sample_timesteps_per_iteration=200, min_time_s_per_iteration=0)
    # Short fragments, so that some faults are the only step of their chunk.
    return small(config, **runners, train_batch_size_per_learner=16).env_runners(
        rollout_fragment_length=3
    )


def evaluated(config):
    return config.evaluation(
        evaluation_interval=1, evaluation_num_env_runners=1, evaluation_duration=8
    )


@pytest.mark.parametrize("callback", [False, True])
@pytest.mark.parametrize("name", ["PPO", pytest.param("DQN", marks=pytest.mark.long)])
def test_invented_transitions_are_learned_only_without_the_callback(
    build, make_pool, name, callback
):
    runners = 2 if callback else 0  # each takes ten seconds to start
    if name == "PPO":
        config = LearnerSpy.on(small(runners=runners, envs=2, train_batch_size_per_learner=200))
    else:
        config = small_dqn(runners=runners // 2, envs=2)
    pool = make_pool(size=7)
    algorithm = build(guard(evaluated(config) if callback else config, pool, callback))
    results = train_through_faults(algorithm, pool)
    total, invented = (
        LearnerSpy.counted if name == "PPO" else transitions(algorithm.local_replay_buffer.episodes)
    )
    print(f"{name}, callback={callback}: {invented} of {total} transitions were invented")
    if not callback:
        assert invented == pool.status().counts.episodes["fault"]
        return

    assert invented == 0
    sampled, evaluation = results[-1]["env_runners"], results[-1]["evaluation"]
    ours = sampled["envpool"]
    faults = sum(result["env_runners"]["envpool"]["faults"] for result in results)
    assert faults == ours["faults_lifetime"] > 0
    lost = sum(result["env_runners"]["envpool"]["seconds_lost"] for result in results)
    assert lost == pytest.approx(ours["seconds_lost_lifetime"])
    assert 0 < lost < 1.1 * pool.status().seconds_lost  # which has the first waits too
    assert sum(ours["faults_by_kind"].values()) == ours["faults"]
    assert total == sampled["num_env_steps_sampled_lifetime"] - faults
    assert (ours["episode_return_mean"], ours["episode_len_mean"]) == (10, 10)
    for own in (sampled, evaluation["env_runners"]):
        assert own["episode_return_mean"] == own["episode_return_min"] == 10
    assert {result["evaluation"]["env_runners"]["num_episodes"] for result in results} == {8}
    assert all(result["env_runners"]["invented_seen"] == 0 for result in results)
    assert evaluation["env_runners"]["envpool"]["episode_return_mean"] == 10
    assert evaluation["num_remote_worker_restarts"] == 0
    algorithm.stop()
    until(lambda: pool.status().leases == 0)


def test_a_penalised_step_is_trained_on(build, make_pool):
    pool, config = make_pool(size=2), LearnerSpy.on(small())
    options = {**OPTIONS, "penalty": lambda fault: -5}
    results = train_through_faults(
        build(configure(config, stub.Saboteur, pool=pool, **options)), pool
    )
    assert LearnerSpy.counted[1] == pool.status().counts.episodes["fault"]
    assert LearnerSpy.rewards == {1, -5}
    assert results[-1]["env_runners"]["envpool"]["episode_return_mean"] < 10


def test_the_guard_outlasts_later_changes_to_the_config(build, make_pool):
    class Mine(SingleAgentEnvRunner):
        pass

    pool, config = make_pool(size=2), LearnerSpy.on(small()).env_runners(env_runner_cls=Mine)
    configure(config, stub.Saboteur, pool=pool, **OPTIONS).callbacks(UsersCallback)
    algorithm = build(config)
    train_through_faults(algorithm, pool)
    assert isinstance(algorithm.env_runner, Mine)
    assert LearnerSpy.counted[1] == 0


@pytest.mark.parametrize(
    "config",
    [
        lambda: small(),
        lambda: small(runners=1).fault_tolerance(restart_failed_sub_environments=True),
        lambda: small_dqn(runners=1),
        pytest.param(lambda: small(APPOConfig(), runners=1), marks=pytest.mark.long),
    ],
    ids=["local", "PPO", "DQN", "APPO"],
)
def test_a_bug_in_the_env_raises_from_train(build, config):
    algorithm = build(configure(config(), Buggy))
    with pytest.raises(KeyError, match="speed") as raised:
        until(lambda: not algorithm.train(), timeout=200)  # APPO does not wait for its samples
    assert '{}["speed"]' in "".join(traceback.format_exception(raised.value))
    assert algorithm.env_runner_group.num_remote_worker_restarts() == 0


def test_a_bug_in_the_factory_raises_from_the_build(build):
    with pytest.raises(ZeroDivisionError):
        build(configure(small(runners=1), lambda: 1 / 0))


def test_a_run_that_mostly_faults_raises_from_train(build, make_pool):
    def factory(endpoint):
        return stub.Saboteur(endpoint, rate=1)

    pool = make_pool(size=2)
    config = configure(small(), factory, pool=pool, step_timeout=0.5, fault_window=4)
    with pytest.raises(FaultBudgetExceeded):
        build(config).train()


def test_an_evaluation_that_only_faults_repeats_no_seed_and_ends(build, monkeypatch, tmp_path):
    class Noting(Buggy):
        def reset(self, *, seed=None, options=None):
            with (tmp_path / "seeds").open("a") as file:
                print(seed, file=file)
            return super().reset(seed=seed)

    monkeypatch.setattr("envpool_mgr_adapters.rllib._runner._MOST_FRUITLESS_ROUNDS", 2)
    options = {"isolation": "none", "fault_on": KeyError, "fault_budget": None}
    config = small().debugging(seed=7).evaluation(evaluation_duration=1)
    with pytest.raises(FaultBudgetExceeded, match="cut every episode in 2 rounds"):
        build(configure(config, Noting, **options)).evaluate()
    seeds = (tmp_path / "seeds").read_text().split()
    assert len(set(seeds)) == len(seeds) == 2


@pytest.mark.long
def test_an_evaluation_runner_with_no_instance_raises_from_train(build, make_pool):
    pool = make_pool(size=2)
    config = configure(evaluated(small()), stub.Client, pool=pool, acquire_timeout=3)
    with pool.lease(), pytest.raises(PoolUnavailable, match="held by env"):
        build(config).train()


def test_too_small_a_pool_is_refused_with_the_numbers(build, make_pool):
    pool = make_pool(size=2, ready=False)
    numbers = (
        "room for 2 envs, but the config has 9: 2 runners of 3 for training and 1 runners of 3"
    )
    with pytest.raises(ConfigError, match=numbers):
        configure(evaluated(small(runners=2, envs=3)), stub.Client, pool=pool)
    with pytest.raises(ConfigError, match="config has 3"):
        build(configure(small(), stub.Client, pool=pool).env_runners(num_envs_per_env_runner=3))


@pytest.mark.long
def test_a_dead_runner_is_restarted_and_a_dead_pool_is_not_retried(build, make_pool):
    pool = make_pool(size=2)
    algorithm = build(configure(small(runners=2), stub.Client, pool=pool))
    algorithm.train()
    victim = algorithm.env_runner_group.foreach_env_runner(lambda _: os.getpid())[-1]
    tree = psutil.Process(victim).children(recursive=True)
    os.kill(victim, signal.SIGKILL)
    until(lambda: pool.status().leases == 1 and not any(p.is_running() for p in tree[1:]))
    until(lambda: algorithm.train()["fault_tolerance"]["num_remote_worker_restarts"], timeout=200)
    assert pool.status().leases == 2
    pool.close()
    with pytest.raises(PoolUnavailable):
        algorithm.train()


@pytest.mark.long
def test_an_outage_longer_than_the_sampling_time_out_only_pauses(build, make_pool, tmp_path):
    pool = make_pool()
    config = small_dqn(runners=1).env_runners(sample_timeout_s=0.2)
    algorithm = build(configure(config, stub.Client, pool=pool))
    algorithm.train()
    (tmp_path / "no-boot").touch()
    before = pool.status().slots[0]
    os.kill(before.pid, signal.SIGKILL)

    def mend():
        waited = before.state_seconds["starting"] + 2
        until(lambda: pool.status().slots[0].state_seconds["starting"] > waited)
        (tmp_path / "no-boot").unlink()

    threading.Thread(target=mend).start()
    assert algorithm.train()["fault_tolerance"]["num_env_runners_dropped_lifetime"] == 0
    assert pool.status().slots[0].generation == 2


def test_configure_covers_the_deadlines_and_keeps_the_users_callbacks():
    config = PPOConfig().callbacks(UsersCallback).env_runners(num_envs_per_env_runner=20)
    options = {"step_timeout": 50, "reset_timeout": 200, "acquire_timeout": 900}
    assert configure(config, Puppet, **options) is config
    assert min(config.sample_timeout_s, config.evaluation_sample_timeout_s) > 20 * 1150
    assert configure(config, Puppet).callbacks_class == [FaultCallback, UsersCallback]
    with pytest.raises(ConfigError, match="step_timeout"):
        configure(PPOConfig(), Puppet, step_timeout=0)
    with pytest.raises(ConfigError, match="AlgorithmConfig"):
        configure(PPOConfig, Puppet)


def test_a_checkpoint_finds_its_own_env_or_none(ray):
    def corridor(length):
        return lambda: Puppet(length)

    def from_another_process(config, **changes):
        config.env = config.envpool["env"] = "gone"
        config.envpool.update(changes)
        return config

    def found(config):
        name = stand_in_for_env(config)
        return None if name.startswith("unconfigured") else _global_registry.get(ENV_CREATOR, name)

    factories = ["CartPole-v1", "Acrobot-v1", Puppet, corridor(1), corridor(2)]
    configs = [configure(PPOConfig(), factory) for factory in factories]
    for config in configs:
        own = _global_registry.get(ENV_CREATOR, config.env).plan.recipe.key
        assert found(from_another_process(config)).plan.recipe.key == own
        config.envpool["aliases"][0] = "its code has moved"
        assert found(config).plan.recipe.key == own
    assert not found(from_another_process(configs[0], aliases=["never configured"]))

    old = configure(PPOConfig(), Puppet, name="old")
    old.env, old.envpool = "gone", {"env": "gone", "latest": "envpool-mgr-old", "spaces": None}
    assert found(old)
    configure(PPOConfig(), "CartPole-v1", name="old")
    assert not found(old)


TWO_ENVS = """
    import sys
    from ray.rllib.algorithms.algorithm import Algorithm
    from envpool_mgr_adapters.ray import local_ray
    from envpool_mgr_adapters.rllib import configure
    from tests.support.training import small
    import gymnasium as gym

    with local_ray(num_cpus=1, log_to_driver=False):
        configure(small(), lambda: gym.make("CartPole-v1", max_episode_steps=3))
        configure(small(), lambda: gym.make("CartPole-v1", max_episode_steps=5))
        resumed = Algorithm.from_checkpoint(sys.argv[1])
        resumed.train()
        print("limit", resumed.env_runner.sample(num_episodes=1)[0].t)
        resumed.stop()
"""


@pytest.mark.long
def test_a_new_process_with_two_envs_resumes_on_the_checkpoints_own(build, tmp_path):
    algorithm = build(configure(small(), lambda: gym.make("CartPole-v1", max_episode_steps=3)))
    path = algorithm.save_to_path(tmp_path / "checkpoint")
    assert "limit 3" in output_of(tmp_path, TWO_ENVS, path, timeout=300)


RESTORE = """
    import sys
    import psutil
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.ppo import PPOConfig
    from envpool_mgr import ConfigError, Pool
    from envpool_mgr.testing import FaultInjector
    from envpool_mgr_adapters.ray import local_ray
    from envpool_mgr_adapters.rllib import configure
    from tests.support import stub

    with local_ray(num_cpus=4, log_to_driver=False):
        alone = Algorithm.from_checkpoint(sys.argv[1])
        print("loaded", alone.iteration, alone.get_module().action_space)
        try:
            alone.train()
        except ConfigError as error:
            print(error)
        alone.stop()
    with local_ray(num_cpus=4, log_to_driver=False), Pool(stub.backend("."), name="sim") as pool:
        configure(PPOConfig().env_runners(num_env_runners=1), stub.Client, pool=pool)
        resumed = Algorithm.from_checkpoint(sys.argv[1])
        print("resumed", resumed.train()["training_iteration"], pool.status().leases)
        FaultInjector(pool).kill()
        resumed.train()
        print("then restarts", pool.status().restarts)
        tree = psutil.Process().children(recursive=True)
        hosts = {c.laddr.ip for p in tree for c in p.net_connections() if c.status == "LISTEN"}
        print("listening on", sorted({host.removeprefix("::ffff:") for host in hosts}))
        resumed.stop()
"""


@pytest.mark.long
def test_a_checkpoint_holds_no_pool_and_loads_in_a_new_process(build, make_pool, tmp_path):
    token = "a-secret-in-the-closure"
    pool = make_pool(name="sim")
    config = configure(small(runners=1), lambda at: token and stub.Client(at), pool=pool)
    algorithm = build(config)
    algorithm.train()
    path = tmp_path / "checkpoint"
    algorithm.save_to_path(str(path))
    algorithm.stop()
    pool.close()
    stored = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
    assert b"envpool-mgr-sim" in stored
    for secret in (token, info_of(pool).address, "PoolInfo"):
        assert secret.encode() not in stored

    output = output_of(tmp_path, RESTORE, path, timeout=300)
    for text in (
        "loaded 1 Discrete(3)",
        "call configure(...) with a pool or env named 'sim'",
        "resumed 2 1",
        "then restarts 1",
        "listening on ['127.0.0.1']",
    ):
        assert text in output
