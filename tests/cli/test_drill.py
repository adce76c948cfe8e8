import os
import subprocess
import sys

import pytest

from envpool_mgr._cli.drill.comparison import compare
from tests.support import ROOT, cli, drilled, kill


@pytest.fixture
def drill(tmp_path):
    def run(*args):
        argv = [sys.executable, "-m", "envpool_mgr", "drill", *args]
        env = {**os.environ, "TMPDIR": str(tmp_path)}
        return subprocess.run(argv, capture_output=True, text=True, timeout=100, cwd=ROOT, env=env)

    return run


def test_it_reports_what_was_survived(drill):
    result = drill("CartPole-v1", "--faults", "2")
    assert result.returncode == 0, result.stdout + result.stderr
    for text in (
        "kill ",
        "freeze ",
        "injected:  2",
        "survived:  2",
        "Recovery",
        "Uptime",
        "Bare and guarded: the same in",
        "no attribute was seen",
        "PASSED",
    ):
        assert text in result.stdout


@pytest.mark.slow
def test_it_fails_when_a_server_does_not_come_back(drill, tmp_path, monkeypatch):
    (tmp_path / "licensed.py").write_text(
        "import os, pathlib, gymnasium\n"
        "seats = pathlib.Path(__file__).with_name('seats')\n"
        "with seats.open('a') as file: file.write('x')\n"
        "assert len(seats.read_text()) <= 3, 'no licence left'\n"
        "make = lambda: gymnasium.make('CartPole-v1')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = drill("licensed:make", "--recovery-timeout", "5")
    assert result.returncode == 1
    assert "NOT SURVIVED" in result.stdout
    assert "survived:  0" in result.stdout
    assert "Last failure: slot" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "text"), [("tests.support.served:Buggy", "served.py"), ("No\x1b[2Jpe-v0", "gave up")]
)
def test_it_fails_with_a_message_for_an_env_that_cannot_work(drill, env, text):
    result = drill(env)
    output = result.stdout + result.stderr
    assert result.returncode == 1
    assert text in output
    assert "drill.py" not in output
    assert "\x1b" not in output


@pytest.mark.slow
def test_it_strikes_an_envs_own_simulator_alone(drill):
    result = drill("tests.support.owning:Owner", "--faults", "2")
    assert result.returncode == 0, result.stdout + result.stderr
    assert ") alone: stepping after" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", ["drill --faults 1", "evaluate --policy random --seeds 12"])
def test_fault_on_names_an_exception(tmp_path, command):
    argv = [*command.split(), "tests.support.owning:Failing"]
    assert "Severed" in cli(tmp_path, *argv, status=1, TMPDIR=str(tmp_path))
    cli(tmp_path, *argv, "--fault-on", "tests.support.owning:Severed", TMPDIR=str(tmp_path))
    assert "Severd" in cli(tmp_path, *argv, "--fault-on", "tests.support.owning:Severd", status=1)


@pytest.mark.slow
def test_it_fails_if_the_guarded_env_differs(drill):
    result = drill("tests.support.drilled:two_faced", "--faults", "1")
    assert result.returncode == 1
    assert "DIFFERENT in reward, at step 1 of episode 1" in result.stdout
    assert "survived:  1" in result.stdout


def test_the_line_that_it_prints_keeps_what_a_replacement_would_forget(make_env):
    comparison = compare(drilled.Curriculum, None, 0, (), 60)
    assert not comparison.differs
    assert "but for info['episode']['t']," in str(comparison)
    guarded = make_env(drilled.Curriculum, carry=eval(str(comparison).partition("carry=")[2]))
    bare = drilled.Curriculum()
    assert guarded.reset()[1] == bare.reset()[1]
    kill(guarded._guard.envs.env.worker.pid)
    guarded.step(0)
    assert guarded.reset()[1] == bare.reset()[1]


@pytest.mark.parametrize(
    ("factory", "text"),
    [(drilled.unseeded, "one seed differ too: reward"), (drilled.fragile, "exited with code 3")],
)
def test_without_a_bare_run_that_repeats_it_claims_nothing(factory, text):
    comparison = compare(factory, None, 0, (), 60)
    assert not comparison.differs
    assert comparison.verdict.startswith("not compared")
    assert text in comparison.verdict
