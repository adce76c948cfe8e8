"""The crystal example, as its users run it."""

import sys

import pytest

pytest.importorskip("verifiers", minversion="0.4")
pytest.importorskip("ase")

from tests.support import ROOT, cli


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_its_rewards_are_the_same_when_each_kind_of_server_is_killed(tmp_path):
    script = ROOT / "examples/crystal_relaxation/run.py"
    output = cli(tmp_path, script, "--rollouts", 24, program=[sys.executable], TMPDIR=str(tmp_path))
    assert (output.count("killed slot"), "All 24 rewards are the same" in output) == (3, True)
