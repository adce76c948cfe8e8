"""Under real gVisor, as in hosted sandboxes, whose /proc gives 0 for every exit code."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import cli

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

OWN_SIMULATOR = """
from envpool_mgr import ResilientEnv
from tests.support import Marked, kill, stub
from tests.support.owning import Owner, clean_up_and_hide, hide

def ask_to_leave(env):
    env.sock.sendall(b"leave\\n")
    env.sock.recv(100)

for launcher, then, code in (
    ("direct", None, -9), ("direct", hide, -9), ("direct", clean_up_and_hide, -9),
    ("shell", hide, 137),
):
    with ResilientEnv(lambda: Owner(launcher, then), fault_budget=None) as env:
        for _ in range(3):
            kill(int(env.reset()[0][0]))
            assert env.step(0)[2:] == (False, True, Marked("crash")), (launcher, then)
            assert env.last_fault.exit_code == code, env.last_fault

for launcher in ("direct", "shell"):
    with ResilientEnv(lambda: Owner(launcher, at_end=ask_to_leave)) as env:
        for _ in range(3):
            env.reset()
            assert stub.finish_episode(env)[2:] == (True, False, {})
        assert env.last_fault is None, env.last_fault
"""


@pytest.fixture
def python(tmp_path):
    """The command for a Python in a sandbox, which has a loopback of its own and no other net."""
    if os.geteuid() != 0 or not shutil.which("runsc"):
        pytest.skip("it needs root, and gVisor's runsc")
    sandbox = ["runsc", f"--root={tmp_path}/runsc", "--network=none", "--ignore-cgroups", "do"]
    trial = subprocess.run([*sandbox, "true"], capture_output=True, text=True, timeout=60)
    if trial.returncode:
        pytest.skip(f"gVisor does not run here: {trial.stderr}")
    return [*sandbox, sys.executable]


def test_a_simulators_death_is_a_crash_with_its_code_and_its_exit_is_an_ending(python, tmp_path):
    cli(tmp_path, "-c", OWN_SIMULATOR, program=python)


def test_a_pools_servers_survive_the_drill(python, tmp_path):
    drill = ["drill", "CartPole-v1", "--faults=2", "--step-timeout=2", "--reset-timeout=10"]
    assert "PASSED" in cli(tmp_path, "-m", "envpool_mgr", *drill, program=python)
