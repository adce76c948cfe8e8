"""`restart` and `drain`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from envpool_mgr import FAULT_KEY, BlockingServicePool, ConfigError, PoolUnavailable
from tests.support import is_alive, services, slot_of, stub, until
from tests.support.pages import scrape


def test_a_restart_waits_for_the_episodes_end(make_pool, make_env):
    pool = make_pool()
    env = make_env(stub.Client, pool=pool)
    server = env.reset()[0][0]
    with pytest.raises(PoolUnavailable, match=r"held by env.*The request stands"):
        pool.restart(0, timeout=0.1)
    assert slot_of(pool).draining
    observation, _, terminated, _, _ = stub.finish_episode(env)
    assert (observation[0], terminated) == (server, True)
    assert env.reset()[0][0] != server
    assert (slot_of(pool).restarts["requested"], env.last_fault) == (1, None)


def test_a_forced_restart_cuts_it(make_pool, make_env):
    pool = make_pool()
    env = make_env(stub.Client, pool=pool)
    env.reset()
    pool.restart(0, force=True)
    assert FAULT_KEY in env.step(0)[4]
    assert "restarted on request" in env.last_fault.detail


def test_a_drained_slot_stays_out_until_it_is_restarted(make_pool, tmp_path):
    pool = make_pool(services.backend(tmp_path), size=2, capacity=4)
    gone, other = (slot.pid for slot in pool.status().slots)
    with BlockingServicePool(pool) as client, ThreadPoolExecutor() as threads:
        job = {"id": 0, "until": "go"}
        calls = [threads.submit(client.post, "/work", json=job) for _ in range(2)]
        until(lambda: len(services.noted(tmp_path)) == 2)
        draining = threads.submit(pool.drain, 0)
        until(lambda: slot_of(pool).draining)
        (tmp_path / "go").touch()
        assert {call.result().json()["pid"] for call in calls} == {gone, other}
        draining.result()
        assert {client.get("/").json()["pid"] for _ in range(4)} == {other}
    pool.wait_ready(0)
    assert (is_alive(gone), scrape(pool.serve_metrics())("instances_desired")) == (False, 1)
    pool.restart(0)
    assert pool.status().ready == pool.status().desired == 2
    with pytest.raises(ConfigError, match="from 0 to 1"):
        pool.drain(2)


def test_envs_that_would_wait_for_each_other_are_restarted_only_by_force(make_pool):
    pool = make_pool(capacity=2)
    with pool.lease(), pool.lease() as lease:
        with pytest.raises(PoolUnavailable, match="2 holders of slot 0 of 'pool' have nowhere"):
            pool.restart(0)
        assert lease.renew()
        pool.restart(0, force=True)
