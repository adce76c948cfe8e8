"""Installs this tree as a user would, and runs programs that cannot see the checkout."""

import os
import shutil
import subprocess

from tests.support import ROOT

SOURCES = ["envpool_mgr", "adapters", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]


def run_outside(folder, *argv, check=True):
    env = {**os.environ, "PYTHONPATH": "", "TMPDIR": str(folder)}
    result = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, timeout=800)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result.stdout + result.stderr


def install(pip, source, folder, *flags):
    """`pip` is a command, and `source` is "wheel" or "git". No source is left afterwards."""
    copy = folder / "copy"
    copy.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    if source == "wheel":
        run_outside(folder, *pip, "wheel", "--no-deps", copy)
        [package] = folder.glob("*.whl")
    else:
        someone = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*someone, "commit", "-m", "All"]):
            run_outside(folder, "git", "-C", copy, *command)
        package = f"git+file://{copy}"
    run_outside(folder, *pip, "uninstall", "--yes", "envpool-mgr")
    run_outside(folder, *pip, "install", "--no-compile", *flags, package)
    shutil.rmtree(copy)
