"""A trainer goes on through a restart of `serve`."""

import contextlib
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from envpool_mgr import FAULT_KEY, BlockingServicePool, Pool, PoolUnavailable, read_incidents
from envpool_mgr._core.events import Accused, Preference
from envpool_mgr._pool import client
from envpool_mgr._waiting import block
from tests.support import cli_process, freeze, is_alive, kill, services, slot_of, stub, until


@contextlib.contextmanager
def served(folder, size=1, more=""):
    command = [*stub.SERVER, "{port}", str(folder)]
    text = f'[pools.sim]\ncommand = {command}\nprobe = "tcp"\nsize = {size}\n{more}'
    (folder / "pool.toml").write_text(text)
    with cli_process(folder, "serve", TMPDIR=str(folder)) as process:
        assert "Pool 'sim'" in process.stdout.readline()
        yield process
        process.terminate()
        process.wait(30)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_it_costs_an_env_one_episode(make_env, tmp_path, how):
    with ThreadPoolExecutor() as threads:
        with served(tmp_path) as first:
            pool = pickle.loads(pickle.dumps(Pool.connect("sim")))
            env = make_env(stub.Client, pool=pool)
            env.reset()
            waiter = threads.submit(pool.lease, timeout=60)
            until(lambda: pool.status().waiters)
            first.send_signal(how)
            first.wait(30)
        assert FAULT_KEY in stub.finish_episode(env)[4]
        with pytest.raises(PoolUnavailable, match="is gone"):
            pool.lease(timeout=0.3)
        resetting, ready = threads.submit(env.reset), threads.submit(pool.wait_ready, 60)
        with served(tmp_path, size=2):
            resetting.result(), ready.result()
            assert FAULT_KEY not in stub.finish_episode(env)[4]
            assert (pool.size, waiter.result().lost) == (2, None)
            env.close()


def test_serve_clears_up_after_a_predecessor_that_died_with_its_keepers(tmp_path):
    with served(tmp_path) as first:
        (pool := Pool.connect("sim")).wait_ready()
        server = psutil.Process(slot_of(pool).pid)
        folders = [server.environ()["TMPDIR"], os.path.dirname(pool._info.address), pool.log_dir]
        freeze(first.pid)
        kill(server.ppid())
        first.kill()
    assert all(map(os.path.exists, folders))
    with served(tmp_path):
        assert not any(map(os.path.exists, folders))


def test_nothing_from_the_old_pool_counts_in_the_new_one(make_pool):
    (old := make_pool(name="sim", size=2)).publish()
    handle = Pool.connect("sim")
    leases = [handle.lease(), handle.lease()]
    instances = sorted(lease._claim.instance for lease in leases)
    old.close()
    (new := make_pool(name="sim")).publish()
    for lease in leases:
        assert lease.wait_lost(30)
        lease.fail("it is the old one's", restart=True)
        client.accuse(handle._info, Accused(lease._claim.instance, "stale"))
    retry = Preference(avoid=(instances[0],), prefer=instances[1])
    claim = block(client.acquire(handle._info, 30, None, retry))
    assert (claim.slot, claim.generation, new.status().restarts) == (0, 1, 0)


@pytest.mark.parametrize("was_updated", [False, True])
def test_a_service_goes_on_unless_its_weights_would_be_old(make_pool, tmp_path, was_updated):
    def publish():
        (pool := make_pool(services.backend(tmp_path), name="policy")).publish()
        return pool

    old = publish()
    with BlockingServicePool(Pool.connect("policy")) as service:
        assert service.get("/health").status == 200
        if was_updated:
            assert service.post("/update_weights_from_disk", json={"model_path": "1"}).status == 200
        old.close()
        publish()
        if not was_updated:
            assert service.get("/health").status == 200
            return
        with pytest.raises(PoolUnavailable, match="send the update anew"):
            service.get("/health")
    assert Pool.connect("policy").status().ready == 1


def test_a_stop_that_reaches_the_servers_first_is_no_failure_and_an_earlier_death_is(tmp_path):
    with served(tmp_path, size=2, more='log_dir = "logs"') as serve:
        (pool := Pool.connect("sim")).wait_ready(60)
        os.kill(slot_of(pool).pid, signal.SIGTERM)
        until(lambda: read_incidents(tmp_path / "logs"))
        pool.wait_ready(60)
        servers = [slot.pid for slot in pool.status().slots]
        for pid in servers:
            os.kill(pid, signal.SIGTERM)
        until(lambda: not any(map(is_alive, servers)))
        serve.terminate()
        assert serve.wait(30) == 0
    assert [(each.slot, each.generation) for each in read_incidents(tmp_path / "logs")] == [(0, 1)]
