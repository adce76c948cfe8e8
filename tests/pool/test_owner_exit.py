"""Nothing outlives its owner, however that ends."""

import contextlib
import os
import pickle
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from envpool_mgr import PoolUnavailable, read_incidents
from tests.support import is_alive, output_of, script, stub, until, users_environment

OWNER = """
    import mmap, os, pathlib, pickle, signal, subprocess, sys
    from envpool_mgr import Command, Pool, ResilientEnv
    from tests.support import stub

    folder, maps_memory = pathlib.Path(sys.argv[1]), "memory" in sys.argv

    class WithChildren(stub.Client):
        def reset(self, **kwargs):
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            return super().reset(**kwargs)

        def step(self, action):
            if maps_memory:
                with open(f"/dev/shm/envpool-test-{os.urandom(4).hex()}", "x+b") as file:
                    file.truncate(1)
                    self.memory = mmap.mmap(file.fileno(), 1)
            (folder / "in-step").touch()
            signal.pause()

    launcher = f"{' '.join(stub.SERVER)} {{port}} {folder}; true"
    with Pool(Command(["sh", "-c", launcher], probe=stub.ask), size=2, log_dir=folder) as pool:
        pool.wait_ready()
        with ResilientEnv(WithChildren, pool=pool) as env:
            env.reset()
            (folder / "handle").write_bytes(pickle.dumps(pool))
            if "fork" in sys.argv and os.fork() == 0:
                (folder / "fork").write_text(str(os.getpid()))
                signal.pause()
            env.step(0)
"""


@contextlib.contextmanager
def owner_in_mid_step(folder, *args):
    env = users_environment(TMPDIR=str(folder))
    with script(folder, OWNER, folder, *args, env=env, start_new_session=True) as owner:
        until((folder / "in-step").exists)

        def with_spare():
            tree = psutil.Process(owner.pid).children(recursive=True)
            keepers = [process for process in tree if process.name() == "envpool-keeper"]
            return len(keepers) == 4 and all(keeper.children() for keeper in keepers) and tree

        until(with_spare)
        tree = with_spare()
        try:
            yield owner, tree
        finally:
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def shared_memory_of(processes):
    """What they have mapped or open. The rest of /dev/shm is other programs'."""
    files = (file for each in processes for file in (*each.memory_maps(), *each.open_files()))
    return {file.path for file in files if file.path.startswith("/dev/shm/")}


def until_gone(tree):
    until(lambda: not any(is_alive(process.pid) for process in tree), timeout=5)


@pytest.mark.parametrize("frozen", [False, True])
def test_sigkill_leaves_no_process_and_no_shared_memory(tmp_path, frozen):
    with owner_in_mid_step(tmp_path, "memory") as (owner, tree):
        shared = shared_memory_of([psutil.Process(owner.pid), *tree])
        assert shared
        names = sorted(process.name() for process in tree if "python" not in process.name())
        assert names == [*["envpool-keeper"] * 4, "sh", "sh", "sleep"]
        for process in tree if frozen else ():
            process.suspend()
        owner.kill()
        until_gone(tree)
    assert not any(map(os.path.exists, shared))


def test_a_forked_copy_keeps_nothing_alive(tmp_path):
    with owner_in_mid_step(tmp_path, "fork") as (owner, tree):
        fork = int(until(lambda: (tmp_path / "fork").exists() and (tmp_path / "fork").read_text()))
        owner.kill()
        until_gone([process for process in tree if process.pid != fork])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_step_exits_with_no_restart(tmp_path, number):
    with owner_in_mid_step(tmp_path) as (owner, tree):
        os.killpg(owner.pid, number)  # as a terminal sends Ctrl-C
        assert owner.wait(20) == -number
        until_gone(tree)
    assert read_incidents(tmp_path) == []
    assert not any("generation 2" in log.read_text() for log in tmp_path.glob("*.log"))


def test_holders_and_waiters_elsewhere_hear_of_the_owners_death(tmp_path, make_env):
    with owner_in_mid_step(tmp_path, "fork") as (owner, _), ThreadPoolExecutor() as threads:
        pool = pickle.loads((tmp_path / "handle").read_bytes())
        env = make_env(stub.Client, pool=pool, step_timeout=3600)
        (tmp_path / f"hang-{int(env.reset()[0][0])}").touch()
        step, waiter = threads.submit(env.step, 0), threads.submit(pool.lease)
        until(lambda: pool.status().waiters)
        owner.kill()
        assert isinstance(waiter.exception(30), PoolUnavailable)
        assert step.result(30)[3]
        with pytest.raises(PoolUnavailable, match="owner"):
            env.reset()


def test_a_script_that_closes_nothing_exits_cleanly(tmp_path):
    source = """
        import psutil, sys
        from envpool_mgr import Pool, ResilientEnv
        from tests.support import stub
        env = ResilientEnv(stub.Client, pool=Pool(stub.backend(sys.argv[1])))
        env.reset()
        print(*(process.pid for process in psutil.Process().children(recursive=True)))
    """
    pids = [
        int(pid) for pid in output_of(tmp_path, source, tmp_path, stderr=subprocess.STDOUT).split()
    ]
    assert 4 <= len(pids) <= 6  # the spare may still be starting
    until(lambda: not any(map(is_alive, pids)), timeout=5)
