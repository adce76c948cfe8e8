"""Real OpenEnv servers, of the env that `openenv init` writes. They have a venv of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("websockets")

from envpool_mgr import ConfigError, InstanceLost, Pool
from envpool_mgr_adapters.openenv import GuardedOpenEnv, OpenEnvServer
from tests.support import freeze, kill

VENV = Path(sys.prefix, "openenv")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    if not VENV.exists():
        pytest.skip("`make test` makes the venv for OpenEnv")
    folder = tmp_path_factory.mktemp("openenv")
    # With no PATH it finds no `uv`, which would go to the network.
    subprocess.run([VENV / "bin/openenv", "init", "echo"], cwd=folder, env={"PATH": ""}, check=True)
    backend = OpenEnvServer("echo.server.app:app", python=VENV / "bin/python", cwd=folder)
    with Pool(backend, size=2, log_dir=folder) as pool:
        yield pool


@pytest.fixture(autouse=True)
def no_process_left_behind():
    """The pool's new servers outlast the test that has killed the old."""


def server_of(pool):
    return next(slot.pid for slot in pool.status().slots if slot.holders)


@pytest.mark.parametrize("resume", [False, True])
def test_a_lost_episode_raises_or_resumes(pool, resume):
    pool.wait_ready(100)
    with GuardedOpenEnv(pool=pool, resume=resume, step_timeout=2) as env:
        assert env.reset(seed=0).done is False
        assert env.step({"message": "ab"}).reward == pytest.approx(0.2)
        (freeze if resume else kill)(server_of(pool))
        if not resume:
            with pytest.raises(InstanceLost, match="is cut"):
                env.step({"message": "c"})
            env.reset()
        assert env.step({"message": "c"}).observation["echoed_message"] == "c"
        assert (env.state()["step_count"], env.last_fault.resumed) == (1 + resume, resume)


def test_the_envs_own_error_raises_and_sessions_follow_each_other(pool):
    pool.wait_ready(100)
    for _ in range(5):
        with GuardedOpenEnv(pool=pool) as env:
            env.reset()
            with pytest.raises(RuntimeError, match="VALIDATION_ERROR"):
                env.step({"massage": "a"})
            assert env.last_fault is None


def test_a_wrong_app_is_named():
    with pytest.raises(ConfigError, match="app must be like"):
        OpenEnvServer("--reload")
