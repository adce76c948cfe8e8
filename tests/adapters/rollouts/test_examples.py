"""The examples for Inspect and verl, with those libraries."""

import json
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, cli

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]


def installed(name):
    if not (folder := Path(sys.prefix, name)).exists():
        pytest.skip(f"`make test-long` installs {name}")
    return folder


def test_inspect_scores_each_sample_right_though_its_mcp_server_is_killed(tmp_path):
    program = [installed("inspect") / "bin/python", ROOT / "examples/inspect_mcp/run.py"]
    output = cli(tmp_path, program=program, HOME=str(tmp_path), NO_PROXY="127.0.0.1")
    assert "Answers: ['6', '30', '15']. Resumed: 3. Reruns: 0." in output


def test_verls_tool_loop_resumes_and_is_graded_on_its_own_sandbox(tmp_path, sandboxes):
    sandboxes(size=2, name="sandbox").publish()
    program = [sys.executable, Path(__file__).with_name("verl_rollouts.py")]
    path = ":".join(map(str, (ROOT, ROOT / "adapters", ROOT / "examples", installed("verl"))))
    output = cli(tmp_path, program=program, PYTHONPATH=path, HF_HUB_OFFLINE="1")
    assert json.loads(output.partition("results: ")[2].splitlines()[0]) == [
        [1, 3, False],
        [0, 3, False],
    ]
