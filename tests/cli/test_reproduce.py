import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from envpool_mgr import ConfigError, GrpcEnv, Pool, ResilientEnv, read_incidents
from envpool_mgr._cli.script import _literal
from envpool_mgr._env.episode_file import EpisodeFile
from envpool_mgr._observe import log_dir
from envpool_mgr._observe.incidents import Incident
from tests.support import cli, kill, users_environment
from tests.support.replays import Walk

ENV = "tests.support.replays:Walk"


def test_it_tells_a_bug_from_an_outage_and_writes_a_script(tmp_path):
    with ResilientEnv(Walk, log_dir=tmp_path / "logs") as env:
        env.reset(seed=1)
        kill(env.step(0)[4]["pid"])
        env.step(0)
        env.set_wrapper_attr("wind", np.float32(0.1))
        env.reset(seed=2, options={"start": np.ones(1), "name": '"); print("run'})
        env.step(np.int64(1))
        env.get_wrapper_attr("jump")(by=2)
        env.step(13)
    command = ["reproduce", ENV, "--journal", "logs"]
    assert "did not come back, in 2 steps" in cli(tmp_path, *command, "--incident", 1, status=1)
    output = cli(tmp_path, *command, "--script", "bug.py")
    assert "Now:  crash in step 2" in output
    assert "came back, at the same place" in output
    run = subprocess.run([sys.executable, "bug.py"], cwd=tmp_path, env=users_environment())
    assert run.returncode == -11
    assert "envpool_mgr" not in (tmp_path / "bug.py").read_text()
    assert "exists" in cli(tmp_path, *command, "--script", "bug.py", status=1)
    assert "no incident 9" in cli(tmp_path, *command, "--incident", 9, status=1)


def test_on_a_pool_it_starts_a_server_of_its_own(tmp_path):
    file = tmp_path / "pool.toml"
    file.write_text(
        f'version = 1\n[pools.sim]\ntarget = "{ENV}"\nsize = 2\nlog_dir = "logs"\n'
        f"env = {{ PYTHONPATH = {json.dumps(users_environment()['PYTHONPATH'])} }}\n"
    )
    with Pool.from_file(file) as pool, ResilientEnv(GrpcEnv, pool=pool) as env:
        env.reset(seed=0)
        env.step(0), env.step(13)
    before = len(read_incidents(tmp_path / "logs"))
    assert "came back, at the same place" in cli(tmp_path, "reproduce", "--config", file)
    assert len(read_incidents(tmp_path / "logs")) == before


def test_an_episode_file_of_version_1_is_run_as_it_was(tmp_path):
    shutil.copytree(Path(__file__).with_name("data") / "logs-v1", tmp_path / "logs")
    output = cli(tmp_path, "reproduce", ENV, "--journal", "logs", "--script", "bug.py")
    assert "came back, at the same place" in output
    assert "env.get_wrapper_attr('jump')(*(), **{'by': 2})" in (tmp_path / "bug.py").read_text()


def episode(*calls):
    return EpisodeFile(
        step_timeout=1, reset_timeout=1, tick=None, is_multi_agent=False, calls=list(calls)
    )


def test_values_come_back_exactly_from_the_file_and_from_the_script(tmp_path):
    value = {1: (np.float32([[0.1, np.inf]]), np.uint8(3)), "a": [None, 0.1, "\n'", (True,), ()]}
    (path := tmp_path / "episode.json").write_bytes(episode(("step", (value,))).encoded())
    [(_, [read])] = EpisodeFile.read(path).calls
    assert data_equivalence(read, value, exact=True)
    assert data_equivalence(eval(_literal(value), {"np": np, "inf": np.inf}), value, exact=True)
    assert episode(("step", (object(),))).encoded() is None


@pytest.mark.parametrize(
    "change",
    [
        {"version": 3},
        {"calls": [["write", [0, "x; import os", 1]]]},
        {"calls": [["exec", ["x"]]]},
        {"calls": [["step", [{"numpy": ["O", None, [1]]}]]]},
        {"calls": 3},
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change):
    (path := tmp_path / "e.json").write_text(json.dumps(json.loads(episode().encoded()) | change))
    with pytest.raises(ConfigError, match="Cannot read the episode"):
        EpisodeFile.read(path)


def test_only_the_latest_episodes_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(log_dir, "_MAX_EPISODES", 3)
    folder = log_dir.LogDir("sim", tmp_path)
    for _ in range(10):
        fault = Incident(time=0, pool="sim", event="fault", kind="crash", detail="")
        folder.record(fault, episode=b"{}")
    folder.close()
    latest = {incident.episode_file for incident in read_incidents(tmp_path)[-3:]}
    assert {path.name for path in (tmp_path / "episodes").iterdir()} == latest
