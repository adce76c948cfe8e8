"""PPO trains through a kill and a freeze on each simulator of the README's picture."""

import shutil

import pytest


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["traffic", "browser", "game"])
def test_a_fault_costs_at_most_an_episode_and_training_goes_on(tmp_path, name):
    from benchmarks.real.__main__ import run
    from benchmarks.real.logs import read

    if name == "browser" and not shutil.which("chromedriver"):
        pytest.skip("needs chromium and chromedriver")
    figures = run(name, "guarded", seed=0, seconds=59, folder=tmp_path)
    assert not figures["crashed"], (tmp_path / "log").read_text()
    assert figures["lost"] <= figures["faults"] == 3
    times = [at for at, _ in read(tmp_path / "iterations")]
    assert times[-1] - times[0] > 40  # the last fault comes by second 38
