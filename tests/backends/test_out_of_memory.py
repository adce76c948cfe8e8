"""Memory runs out in a small cgroup, which each test makes inside the one that it runs in."""

import contextlib
import secrets
from pathlib import Path

import pytest

from envpool_mgr import read_incidents
from tests.support import output_of, until

LIMIT = 500 * 2**20
# The trainer is by far the largest, and it is the one whose request finds no memory.
TRAINER = """
    import os, sys
    from pathlib import Path

    Path(sys.argv[1], "cgroup.procs").write_text(str(os.getpid()))

    from envpool_mgr import Command, Pool, ResilientEnv
    from tests.support import is_alive, kill, stub, until
    from tests.support.envs import Puppet

    def grow_until_the_end_of(pid):
        held = []
        while is_alive(pid) and len(held) < 500:
            held.append(b"x" * 2**20)

    def hold(inner):
        inner.held = b"x" * 80_000_000

    if sys.argv[2] == "env":
        with ResilientEnv(Puppet, warm_spares=0, log_dir="logs") as env:
            for end in (grow_until_the_end_of, kill):
                end(env.reset(options={"do": hold})[1]["pid"])
                assert env.step(0)[3]
    else:
        launcher = ["sh", "-c", '"$@"; exit $?', "sh"] * (sys.argv[2] == "launched server")
        backend = Command([*launcher, *stub.SERVER, "{port}", "."], probe=stub.ask)
        with Pool(backend, log_dir="logs") as pool:
            with ResilientEnv(stub.Client, pool=pool, warm_spares=0) as env:
                for end in (grow_until_the_end_of, kill):
                    env.reset()
                    end(stub.ask(pool.status().slots[0].endpoint, "leak 120000000", 30))
                    assert env.step(0)[3]
"""


@pytest.fixture
def cgroup():
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    groups = {controllers: group for _, controllers, group in rows}
    if "memory" in groups:
        parent, files = f"memory{groups['memory']}", ("limit_in_bytes", "swappiness")
    else:
        parent, files = groups.get("", "").lstrip("/"), ("max", "swap.max")
    group = Path("/sys/fs/cgroup", parent, f"envpool-test-{secrets.token_hex(4)}")
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            for name, value in zip(files, (LIMIT, 0), strict=True):
                with open(group / f"memory.{name}", "r+") as file:
                    file.write(str(value))
        except OSError as error:
            pytest.skip(f"no memory cgroup can be made here: {error}")
        yield group
        until(lambda: not (group / "cgroup.procs").read_text())


@pytest.mark.parametrize(
    ("victim", "ending"),
    [
        ("env", "was killed by SIGKILL"),
        ("server", "was killed by SIGKILL"),
        ("launched server", "exited with code 137"),
    ],
)
def test_the_trainer_lives_and_only_that_kill_is_put_down_to_memory(
    cgroup, tmp_path, victim, ending
):
    output_of(tmp_path, TRAINER, cgroup, victim, cwd=tmp_path)
    first, second = (i.detail for i in read_incidents(tmp_path / "logs") if i.event == "fault")
    assert f"{ending} when memory ran out" in first
    assert (ending in second, "memory" in second) == (True, False)
