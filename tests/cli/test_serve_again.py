"""A trainer goes on through a restart of `serve`."""

import contextlib
import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from envpool_mgr import FAULT_KEY, BlockingServicePool, Pool, PoolUnavailable
from envpool_mgr._core.events import Accused, Preference
from envpool_mgr._pool import client
from envpool_mgr._waiting import block
from tests.support import ROOT, cli_process, freeze, kill, services, slot_of, stub, until


@contextlib.contextmanager
def served(folder, size=1):
    command = [*stub.SERVER, "{port}", str(folder)]
    text = f'[pools.sim]\ncommand = {command}\nprobe = "tcp"\nsize = {size}'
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


def test_the_slurm_example_runs_a_trainer_and_ends_its_pool(tmp_path):
    (tmp_path / "pool.toml").write_text(
        f'[pools.sim]\ncommand = {[*stub.SERVER, "{port}", str(tmp_path)]}\nprobe = "tcp"'
    )
    (tmp_path / "train.py").write_text(
        "import envpool_mgr as e; print(e.Pool.connect('sim').lease())"
    )
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    job = {"program": ["bash", ROOT / "deploy/train.sbatch"], "SLURM_JOB_ID": "7"}
    with cli_process(tmp_path, **job, PATH=path, TMPDIR=str(tmp_path)) as process:
        assert "<Lease of slot 0" in process.communicate(timeout=60)[0]
    assert process.returncode == 0
