"""The temporary folder and the shared memory of a server or an env that is killed."""

import mmap
import os
import secrets
import sys
from pathlib import Path

import psutil
import pytest

from envpool_mgr import Command
from envpool_mgr._backends.leftovers import SharedMemory
from envpool_mgr._backends.process import Process
from tests.support import kill, script, slot_of, stub, until, until_replaced
from tests.support.envs import Puppet, hang

LITTER = 'mkdir -p {tmp}/a/b && touch {tmp}/a/b/c && chmod 500 {tmp}/a/b && exec "$@"'


def littering(folder, **options):
    argv = ["sh", "-c", LITTER, "sh", *stub.SERVER, "{port}", folder]
    return Command(argv, probe=stub.ask, **options)


def tmpdir_of(pid):
    return Path(psutil.Process(pid).environ()["TMPDIR"])


@pytest.mark.parametrize("victim", ["server", "keeper"])
def test_each_instance_has_a_folder_that_goes_with_it(make_pool, tmp_path, victim):
    pool = make_pool(littering(tmp_path), size=2)
    first, second = (tmpdir_of(slot.pid) for slot in pool.status().slots)
    assert first != second
    assert (first / "a/b/c").exists()
    kill(slot_of(pool).pid if victim == "server" else psutil.Process(slot_of(pool).pid).ppid())
    until_replaced(pool)
    assert (first.exists(), second.exists()) == (False, True)
    pool.close()
    assert not second.parent.exists()


@pytest.mark.parametrize("with_its_parent", [False, True])
def test_a_folder_that_a_cleaner_has_removed_comes_back(make_pool, tmp_path, with_its_parent):
    pool = make_pool(littering(tmp_path))
    folder = tmpdir_of(slot_of(pool).pid)
    with pool.lease() as lease:
        (folder.parent if with_its_parent else folder).rename(tmp_path / "removed")
        until(folder.exists)
        assert lease.lost is None
    assert {each.stat().st_mode & 0o777 for each in (folder, folder.parent)} == {0o700}
    pool.close()
    assert not folder.parent.exists()


def test_the_users_own_tmpdir_stands(make_pool, tmp_path):
    (own := tmp_path / "own").mkdir()
    pool = make_pool(littering(tmp_path, env={"TMPDIR": own}))
    assert tmpdir_of(slot_of(pool).pid) == own
    pool.close()
    assert own.exists()


def test_the_folder_goes_after_sigkill_of_the_owner(tmp_path):
    source = """
        import sys
        from envpool_mgr import Pool
        from tests.backends.test_leftovers import littering

        (pool := Pool(littering(sys.argv[1]), log_dir=sys.argv[1])).wait_ready()
        print(pool.status().slots[0].pid)
        sys.stdin.read()
    """
    with script(tmp_path, source, tmp_path) as owner:
        folder = tmpdir_of(int(owner.stdout.readline()))
        assert (folder / "a").exists()
    until(lambda: not folder.exists())
    (folder.parent / "pool.sock").unlink()
    folder.parent.rmdir()


@pytest.fixture
def named():
    paths = []
    yield lambda: paths.append(Path(f"/dev/shm/envpool-test-{secrets.token_hex(4)}")) or paths[-1]
    for path in paths:
        path.unlink(missing_ok=True)


def mapped(path):
    with open(path, "a+b") as file:
        file.truncate(4096)
        return mmap.mmap(file.fileno(), 4096)


def test_only_the_envs_own_shared_memory_is_removed(make_env, named):
    older, own, trainers, plain = named(), named(), named(), named()
    mapped(older).close()
    env = make_env(Puppet, step_timeout=1, warm_spares=0)

    def use(inner):
        inner.kept = [mapped(path) for path in (older, own, trainers)]
        plain.write_text("results")

    with mapped(trainers):
        env.reset(options={"do": use})
        assert own.exists()
        assert env.step(hang)[3]
        until(lambda: not own.exists())
        env.close()
    assert [path.exists() for path in (older, trainers, plain)] == [True] * 3


MAKER = """
import mmap, signal, sys, time

kept = []
for number in range(900):
    with open(f"{sys.argv[1]}-{number}", "a+b") as file:
        file.truncate(1)
        kept.append(mmap.mmap(file.fileno(), 1))
    time.sleep(0.0005)
signal.pause()
"""


def test_memory_that_is_made_up_to_the_moment_of_a_kill_is_removed(named):
    prefix = named()

    def pieces():
        return list(prefix.parent.glob(f"{prefix.name}-*"))

    process = Process([sys.executable, "-c", MAKER, str(prefix)])
    try:
        until(lambda: len(pieces()) > 2)
    finally:
        process.stop()
    for path in (left := pieces()):
        path.unlink()
    assert len(left) <= 1  # the last may have had its name, and not yet its mapping


def test_memory_that_another_process_has_come_to_use_stays(named):
    """Here this process plays the keeper, and maps for the command and then for the stranger."""
    shared, own, memory = named(), named(), SharedMemory()
    with mapped(shared), mapped(own):
        memory.look()
    with mapped(shared):
        memory.remove()
    assert (shared.exists(), os.path.exists(own)) == (True, False)
