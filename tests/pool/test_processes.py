"""One pool, many processes."""

import ctypes
import dataclasses
import multiprocessing
import os
import pickle
import signal

import pytest

from envpool_mgr import Pool, PoolUnavailable
from envpool_mgr._pool.pool import info_of
from tests.support import freeze, is_alive, output_of, slot_of, stub, until

METHODS = pytest.mark.parametrize("method", ["spawn", "fork"])


@pytest.fixture
def start():
    """Starts `target(*args, pipe)` in a process, and returns that and the pipe's other end."""
    processes = []

    def start(method, target, *args):
        context = multiprocessing.get_context(method)
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=target, args=(*args, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        return processes[-1], ours

    yield start
    for process in processes:
        process.kill()
        process.join()


def take_turns(pool, folder, pipe):
    for _ in range(50):
        with pool.lease() as lease:
            marker = folder / f"in-use-{lease.slot}"
            marker.touch(exist_ok=False)
            stub.ask(lease.endpoint)
            marker.unlink()
    pool.close()
    pipe.send("done")


def hold(pool, pipe):
    lease = pool.lease()
    pipe.send(lease.slot)
    while True:
        pipe.send(pipe.recv()(lease))


def hog_the_gil(lease):
    ctypes.PyDLL(None).usleep(1_500_000)
    return lease.lost


def await_loss(lease):
    lease.wait_lost(30)
    lease.release()
    return lease.lost


def fork_a_sleeper(lease):
    if (pid := os.fork()) == 0:
        signal.pause()
    return pid


@METHODS
def test_leases_are_exclusive_across_processes(make_pool, start, tmp_path, method):
    pool = make_pool(size=2)
    pipes = [start(method, take_turns, pool, tmp_path)[1] for _ in range(4)]
    assert [pipe.recv() for pipe in pipes] == ["done"] * 4
    status = pool.status()
    assert (status.ready, status.leases, status.restarts) == (2, 0, 0)
    assert sum(status.acquire_durations.buckets) == 200


@METHODS
def test_a_dead_holders_lease_comes_back_at_once(make_pool, start, method):
    pool = make_pool(lease_timeout=3600)
    holder, pipe = start(method, hold, pool)
    pipe.recv()
    pipe.send(fork_a_sleeper)  # which must not keep the holder's connection open
    sleeper = pipe.recv()
    try:
        holder.kill()
        assert pool.lease(timeout=30).generation == 1
    finally:
        os.kill(sleeper, signal.SIGKILL)


@METHODS
def test_a_silent_holder_loses_its_lease_and_its_instance(make_pool, start, method):
    pool = make_pool(lease_timeout=0.2)
    holder, pipe = start(method, hold, pool)
    pipe.recv()
    old = slot_of(pool).pid
    freeze(holder.pid)
    with pool.lease(timeout=30) as lease:
        assert not is_alive(old)
        os.kill(holder.pid, signal.SIGCONT)
        pipe.send(await_loss)
        assert "silent" in pipe.recv()
        assert (lease.lost, pool.status().leases) == (None, 1)


def test_a_busy_holder_keeps_its_lease_even_with_the_gil_held(make_pool, start):
    pool = make_pool(lease_timeout=0.2)
    _, pipe = start("spawn", hold, pool)
    pipe.recv()
    pipe.send(hog_the_gil)
    assert pipe.recv() is None
    assert (pool.status().leases, pool.status().restarts) == (1, 0)


def test_a_forked_copy_neither_releases_nor_closes_its_parents(make_pool, start):
    pool = make_pool()
    lease = pool.lease()

    def tidy_up(pipe):
        lease.release()
        pool.close()
        pipe.send(lease.lost)

    assert "forked" in start("fork", tidy_up)[1].recv()
    assert (pool.status().leases, lease.lost) == (1, None)
    assert stub.ask(lease.endpoint)


def test_a_handle_to_a_closed_pool_says_so(make_pool):
    pool = make_pool()
    handle = pickle.loads(pickle.dumps(pool))
    assert (handle.name, handle.size, handle.status().ready) == ("pool", 1, 1)
    pool.close()
    until(lambda: not os.path.exists(info_of(pool).address))
    with pytest.raises(PoolUnavailable, match="gone"):
        handle.lease()


def test_a_handle_on_another_machine_says_what_to_use(make_pool):
    handle = Pool.__new__(Pool)
    info = info_of(make_pool())
    handle.__setstate__(dataclasses.replace(info, hostname="other", address=f"{info.address}2"))
    with pytest.raises(PoolUnavailable, match=r"runs on other.*RayPool"):
        handle.lease()


def test_a_fork_in_the_middle_of_a_launch_does_not_hold_it_up(tmp_path):
    source = """
        import os, threading
        from envpool_mgr.extend import Process

        def launch():
            for _ in range(40):
                Process(["true"]).stop()

        release, held = os.pipe()
        (launcher := threading.Thread(target=launch, daemon=True)).start()
        for _ in range(200):
            if os.fork() == 0:
                os.close(held)
                os._exit(len(os.read(release, 1)))
        launcher.join(40)
        print(launcher.is_alive())
    """
    assert output_of(tmp_path, source) == "False\n"
