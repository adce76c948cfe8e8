"""DQN on attached servers, with a Dict of 22 floats and two float64 maps, and 29 actions."""

import threading

import pytest

pytest.importorskip("ray.rllib")

from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.connectors.env_to_module import FlattenObservations

from envpool_mgr import FAULT_KEY
from envpool_mgr_adapters.rllib import configure
from tests.adapters.carla.conftest import BOOT, REAL, TIMEOUTS
from tests.adapters.carla.envs import Endless
from tests.support import slot_of, until
from tests.support.training import small

pytestmark = [pytest.mark.slow, pytest.mark.timeout(10 * BOOT)]


def dqn(pool):
    config = small(DQNConfig(), runners=1, train_batch_size_per_learner=16)
    config.training(num_steps_sampled_before_learning_starts=20)
    config.reporting(min_sample_timesteps_per_iteration=60, min_time_s_per_iteration=0)
    config.env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    # One long episode, so that each fault finds the env in a step.
    return configure(config, lambda at: Endless(at, max_steps=None), pool=pool, **TIMEOUTS)


def check(algorithm, result, faults):
    ours, stored = result["env_runners"], algorithm.local_replay_buffer.episodes
    assert ours["envpool"]["faults_lifetime"] == faults
    assert sum(map(len, stored)) == ours["num_env_steps_sampled_lifetime"] - faults
    assert not any(FAULT_KEY in info for episode in stored for info in episode.get_infos())
    assert result["learners"]["__all_modules__"]["num_env_steps_trained"] > 0
    assert result["fault_tolerance"]["num_remote_worker_restarts"] == 0


def test_it_trains_through_every_kind_of_fault(attach, build):
    pool, *servers = attach(2)
    algorithm = build(dqn(pool))
    algorithm.train()
    faults = ["kill", "freeze", *([] if REAL else ["silent_stream", "stuck_game_thread"])]
    for number, fault in enumerate(faults, 1):
        [victim] = [servers[slot.slot] for slot in pool.status().slots if slot.holders]
        victim.suffer(fault)
        check(algorithm, algorithm.train(), number)
        victim.stop()
        victim.start()
        pool.wait_ready()


@pytest.mark.long
def test_it_reconnects_when_its_only_server_is_back(attach, build):
    pool, server = attach()
    algorithm = build(dqn(pool))
    algorithm.train()
    server.suffer("kill")
    before = slot_of(pool).state_seconds["starting"]

    def come_back():
        until(lambda: slot_of(pool).state_seconds["starting"] > before + 3, timeout=BOOT)
        server.start()

    mending = threading.Thread(target=come_back)
    mending.start()
    check(algorithm, algorithm.train(), 1)
    mending.join()
