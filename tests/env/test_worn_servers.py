"""Real servers that get slow, or that die at each first use."""

import time

import pytest

from envpool_mgr import Command, ConfigError, PoolUnavailable, ResilientVectorEnv, read_incidents
from envpool_mgr._backends.ports import is_listening
from tests.support import stub


class Ageing(stub.Client):
    """On the server `leaky`, its steps get slow after the eighth episode.

    They move a stand-in clock in the env's own process, so the machine's load plays no part.
    """

    def __init__(self, endpoint, leaky):
        super().__init__(endpoint, length=1)
        self.is_leaky, self.episodes, self.now = stub.ask(endpoint) == leaky, 0, 0.0
        time.perf_counter = lambda: self.now

    def step(self, action):
        self.episodes += 1
        self.now += 0.3 if self.is_leaky and self.episodes > 8 else 0.01
        return super().step(action)


def test_a_server_that_gets_slow_is_recycled_and_its_sibling_is_not(make_pool):
    pool = make_pool(size=2, recycle_slowdown=10)
    leaky = pool.status().slots[0].pid
    with ResilientVectorEnv(lambda at: Ageing(at, leaky), num_envs=2, pool=pool) as envs:
        envs.reset()
        for _ in range(36):
            envs.step([0, 0])
    status = pool.status()
    assert [slot.restarts["recycled"] for slot in status.slots] == [1, 0]
    assert status.counts.episodes["fault"] == 0
    pool.close()
    assert "300 ms for a step, against 10 at first" in read_incidents(pool.log_dir)[0].detail


def test_a_client_of_your_own_reports_its_steps(make_pool):
    with make_pool(recycle_slowdown=2).lease() as lease:
        answers = [lease.renew(step_seconds=seconds) for seconds in [0.1] * 5 + [0.3] * 5]
    assert answers == [True] * 9 + [False]
    with pytest.raises(ConfigError, match="factor above 1"):
        make_pool(recycle_slowdown=0.5)


def test_a_server_that_dies_at_each_first_use_is_given_up_with_its_output(
    make_pool, make_env, monkeypatch
):
    monkeypatch.setattr("envpool_mgr._env.giving_up._HOPELESS_SECONDS", 0)
    source = "import socket; socket.create_server(('{host}', {port})).accept(); open('no such map')"
    backend = Command([stub.SERVER[0], "-Sc", source], probe=lambda at: is_listening(at.port))
    with pytest.raises(PoolUnavailable, match=r"first use(?s:.*)no such map"):
        make_env(stub.Client, pool=make_pool(backend, size=2), acquire_timeout=600).reset()
