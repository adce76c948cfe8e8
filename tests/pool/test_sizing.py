"""`max_size`, `spares` and `resize`, on real servers."""

import pickle
import re

import pytest

from envpool_mgr import Attached, ConfigError, Pool, PoolUnavailable, TcpProbe
from envpool_mgr._pool import pool as pool_module
from tests.support import is_alive, stub, until


def test_it_grows_for_its_envs_and_stops_what_they_leave(make_pool, make_env, monkeypatch):
    monkeypatch.setattr(pool_module, "IDLE_SECONDS", 0.3)
    pool = make_pool(max_size=8)
    assert (pool.size, pool.max_size) == (1, 8)
    stays, leaves = (make_env(stub.Client, pool=pool) for _ in range(2))
    leaves.reset(), stays.reset()
    pool.wait_ready(60)
    servers = [slot.pid for slot in pool.status().slots]
    assert (pool.size, pool.status().ready) == (3, 3)
    leaves.close()
    until(lambda: pool.size == 2)
    assert sum(map(is_alive, servers)) == 2
    assert stub.finish_episode(stays)[2]
    status = pool.status(history=True)
    assert (status.ready, status.desired, status.restarts, status.incidents) == (2, 2, 0, ())


def test_any_handle_resizes_a_fixed_pool_and_no_lease_is_lost(make_pool):
    pool = make_pool()
    handle = pickle.loads(pickle.dumps(pool))
    handle.resize(3)
    assert (pool.size, pool.max_size, pool.status().ready) == (3, 3, 3)
    with pool.lease() as first, pool.lease() as second:
        handle.resize(1)
        assert (pool.size, handle.max_size, first.check(), second.check()) == (2, 1, True, True)
    until(lambda: pool.size == 1)
    with pytest.raises(PoolUnavailable, match=f"no slot {second.slot} in use"):
        pool.restart(second.slot)
    pool.restart(first.slot)


def test_a_resize_that_cannot_be_done_says_why(make_pool):
    pool = make_pool(size=2, max_size=3, min_ready=2, ready=False)
    attached = make_pool(Attached(list, probe=TcpProbe()), ready=False)
    for which, size, why in [
        (pool, 4, "max_size=3"),
        (pool, 1, "min_ready=2"),
        (pool, 0, "whole number"),
        (attached, 2, "Change the list"),
    ]:
        with pytest.raises(ConfigError, match=why):
            which.resize(size)
    assert pool.size == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 3, "max_size": 2}, "max_size is 2, which is less than size=3"),
        ({"spares": 1}, "spares needs max_size"),
        ({"max_size": 2, "spares": -1}, "spares must be a whole number"),
        ({"max_size": 2.5}, "max_size must be a whole number"),
        ({"max_size": 2, "min_ready": 3}, "min_ready must be a whole number from 0 to 2"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(tmp_path, options, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        Pool(stub.backend(tmp_path), **options)


def test_attached_servers_take_no_max_size():
    with pytest.raises(ConfigError, match="max_size needs servers that the pool launches"):
        Pool(Attached(list, probe=TcpProbe()), max_size=2)
