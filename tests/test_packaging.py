"""The package as users install it, away from the checkout and with no extra."""

import functools
import subprocess
import sys

import pytest

from tests.cli.walkthrough import walk_through
from tests.support import ROOT
from tests.support.installing import install, run_outside
from tests.support.manual import Manual

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Both installs go into it, so that the dependencies are fetched once."""
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", folder := tmp_path_factory.mktemp("venv")],
        check=True,
    )
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_works_from_an_empty_folder(tmp_path, venv, source):
    python, empty = venv / "bin/python", tmp_path / "empty"
    pins = ["-c", ROOT / "constraints.txt"] if sys.version_info >= (3, 11) else []
    install([sys.executable, "-m", "pip", "--python", python], source, tmp_path, *pins)

    empty.mkdir()
    run = functools.partial(run_outside, empty)
    for name in ("README-1", "tutorial-3"):  # the others need an extra
        run(python, "-c", Manual(ROOT).set_out(name, empty))
    if source == "wheel":
        walk_through(empty, python, PYTHONPATH="")
    else:
        assert "PASSED" in run(python.with_name("envpool-mgr"), "drill", "CartPole-v1")
    for extra in ("rllib", "sumo", "sb3", "skyrl", "pettingzoo", "torchrl"):
        missing = run(python, "-c", f"import envpool_mgr_adapters.{extra}", check=False)
        assert f"pip install 'envpool-mgr[{extra}]'" in missing
    [site] = venv.glob("lib/*/site-packages")
    for shipped in (
        "envpool_mgr/py.typed",
        "envpool_mgr_adapters/py.typed",
        "envpool_mgr/_rpc/env.proto",
    ):
        assert (site / shipped).exists()


def test_each_public_name_loads_and_the_package_alone_loads_nothing():
    source = """
import sys, envpool_mgr
assert not {"numpy", "grpc", "aiohttp", "asyncio"} & set(sys.modules)
from envpool_mgr import *
"""
    assert subprocess.run([sys.executable, "-c", source], timeout=100).returncode == 0
