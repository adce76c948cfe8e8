"""The package as users install it, away from the checkout and with no extra."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.cli.walkthrough import walk_through
from tests.support import ROOT
from tests.support.manual import Manual

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SOURCES = ["envpool_mgr", "adapters", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]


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
    env = {**os.environ, "PYTHONPATH": "", "TMPDIR": str(tmp_path)}

    def run(*argv, cwd=tmp_path, check=True):
        result = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, timeout=800)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout + result.stderr

    copy, python = tmp_path / "copy", venv / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    copy.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    run(*pip, "uninstall", "--yes", "envpool-mgr")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", copy)
        [package] = tmp_path.glob("*.whl")
    else:
        someone = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*someone, "commit", "-m", "All"]):
            run("git", *command, cwd=copy)
        package = f"git+file://{copy}"
    pins = ["-c", ROOT / "constraints.txt"] if sys.version_info >= (3, 11) else []
    run(*pip, "install", "--no-compile", *pins, package)
    shutil.rmtree(copy)

    (tmp_path / "empty").mkdir()
    for name in ("README-1", "tutorial-3"):  # the others need an extra
        run(python, "-c", Manual(ROOT).set_out(name, tmp_path / "empty"), cwd=tmp_path / "empty")
    if source == "wheel":
        walk_through(tmp_path / "empty", python, PYTHONPATH="")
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
