"""The package on a fresh Python from conda-forge, whose standard library lacks some calls."""

import ast
import re
import shutil

import pytest

from tests.support import ROOT
from tests.support.installing import install, run_outside

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("micromamba"), reason="it needs micromamba on the PATH"),
]

OLDEST, *_, NEWEST = re.findall(r"Python :: (3\.\d+)", (ROOT / "pyproject.toml").read_text())
# What these offer depends on the machine on which Python was built.
SYSTEM = ("errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "time")


def installed_on_conda(version, source, folder):
    create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
    run_outside(folder, *create, "--prefix", folder / "conda", f"python={version}", "pip")
    python = folder / "conda/bin/python"
    install([python, "-m", "pip"], source, folder)
    shutil.copy(ROOT / "tests/support/lake_training.py", folder)
    return python


def system_names_in_the_source():
    for file in (*ROOT.glob("envpool_mgr/**/*.py"), *ROOT.glob("adapters/**/*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        imported = {a.name for node in nodes if isinstance(node, ast.Import) for a in node.names}
        for node in nodes:
            match node:
                case ast.Attribute(ast.Name(module), name) if module in imported & {*SYSTEM}:
                    yield module, name
                case ast.ImportFrom(module, names) if module in SYSTEM:
                    yield from ((module, alias.name) for alias in names)


def lacking(python, folder):
    source = f"""
for module, name in {sorted(set(system_names_in_the_source()))}:
    if not hasattr(__import__(module), name):
        print(f"{{module}}.{{name}}")
"""
    return run_outside(folder, python, "-c", source).split()


def test_it_lacks_nothing_that_we_use_and_trains_through_kills(tmp_path):
    python = installed_on_conda(OLDEST, "wheel", tmp_path)
    assert lacking(python, tmp_path) == []
    output = run_outside(tmp_path, python, "lake_training.py", "kill")
    assert "learned through [['crash', 'crash']]" in output


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_it_trains_through_kills_and_freezes(tmp_path, version, source):
    python = installed_on_conda(version, source, tmp_path)
    assert lacking(python, tmp_path) == []
    output = run_outside(tmp_path, python, "lake_training.py", "freeze", "kill")
    assert "learned through [['timeout', 'timeout'], ['crash', 'crash']]" in output
