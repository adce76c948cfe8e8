"""What the last release's docs and examples show keeps working: programs, names, options, flags.

A name that could be imported, and was never shown, is no promise.
"""

import functools
import os
import re
import shutil
import subprocess
import sys

import griffe
import pytest

from tests.support import ROOT, output_of
from tests.support.manual import Manual
from tests.test_docs import check_command_lines_and_pool_files

pytestmark = pytest.mark.slow

RELEASE = "3a2d876"
# The breaks since then, as these tests name them. Each has its upgrade step in CHANGELOG.md.
# The manual never showed these two. It only has the same words, as members of other classes.
ACCEPTED = {"Service.client(for_grading)", "Service.sticky"}

PACKAGES = {"envpool_mgr": ".", "envpool_mgr_adapters": "adapters"}
TRAINER = re.compile(r"envpool_mgr_adapters\.(ray|rllib|sb3|torchrl|trl|verifiers)\b")
Kind = griffe.BreakageKind


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    tar = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "x"], input=tar.stdout, cwd=folder, check=True)
    return folder


@functools.cache
def load(root):
    loader = griffe.GriffeLoader(search_paths=[root / at for at in PACKAGES.values()])
    packages = [loader.load(name, try_relative_path=False) for name in PACKAGES]
    loader.resolve_aliases()
    return packages


def shows(code, word):
    return any(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", page) for page in code)


def is_shown(code, item):
    if item.name == "__init__":  # of many classes, users are only handed objects
        return any(re.search(rf"\b{item.parent.name}[()]", page) for page in code)
    if item.parent.is_class:  # as a member, and not as a word of some comment
        return any(re.search(rf"(\.|`|def ){item.name}\b", page) for page in code)
    if item.parent.is_public:
        # A word such as `count` is this module's only on a page that speaks of the module.
        is_top = item.parent.parent is None
        code = [page for page in code if is_top or item.parent.path in page]
    return shows(code, item.name)


def broken_names(release):
    code = Manual(release).code()
    for old, new in zip(load(release), load(ROOT), strict=True):
        for breakage in griffe.find_breaking_changes(old, new):
            item, argument = breakage.obj, breakage.old_value or breakage.new_value
            if breakage.kind is Kind.ATTRIBUTE_CHANGED_VALUE or not is_shown(code, item):
                continue
            is_removed = breakage.kind is Kind.OBJECT_REMOVED
            if is_removed and item.name == "__init__" and len(item.parameters) == 1:
                continue  # it took nothing, and the inherited one serves
            name = f"{item.parent.name}.{item.name}"
            if not isinstance(argument, griffe.Parameter):
                yield name
            elif shows(code, argument.name) or breakage.kind is Kind.PARAMETER_ADDED_REQUIRED:
                yield f"{name}({argument.name})"


@functools.cache
def flags(root):
    path = os.pathsep.join(str(root / at) for at in PACKAGES.values())
    argv = [sys.executable, "-c", (ROOT / "tests/support/flags.py").read_text()]
    env = {**os.environ, "PYTHONPATH": path, "COLUMNS": "200"}
    return set(subprocess.check_output(argv, cwd=root, env=env, text=True, timeout=100).split("\n"))


def breaks(release):
    manual = Manual(release)
    code = manual.code()
    # tests/test_docs.py holds today's reference to the options that the code takes.
    options = manual.options().keys() - Manual(ROOT).options().keys()
    return {
        *broken_names(release),
        *(f"option {name}" for _, name in options),
        *(flag for flag in flags(release) - flags(ROOT) if shows(code, flag.split()[-1])),
    }


def run_programs(release, folder, *, with_trainers=False):
    """Only those that today's manual no longer has, since tests/test_docs.py runs the others."""
    manual, todays = Manual(release), Manual(ROOT).programs().values()
    for name, program in manual.programs().items():
        is_chosen = bool(TRAINER.search(program[0])) == with_trainers
        if is_chosen and program not in todays and name not in ACCEPTED:
            (own := folder / name).mkdir()
            output_of(own, manual.set_out(name, own), timeout=280, cwd=own)


def test_its_names_options_and_flags_are_still_there(release):
    assert breaks(release) - ACCEPTED == set()


def test_its_command_lines_parse_and_its_pool_files_read(release, tmp_path):
    check_command_lines_and_pool_files(Manual(release), tmp_path)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("with_trainers", [False, pytest.param(True, marks=pytest.mark.long)])
def test_its_programs_run(release, tmp_path, with_trainers):
    run_programs(release, tmp_path, with_trainers=with_trainers)


def renamed(release, folder, *words):
    """A release that had `former_WORD` for each word, so that today's code seems to break it."""
    shutil.copytree(release, folder)
    pattern = rf"\b({'|'.join(words)})\b"
    for file in (*folder.rglob("*.py"), *folder.rglob("*.md")):
        file.write_text(re.sub(pattern, r"former_\1", file.read_text()))
    return folder


def test_it_notices_the_loss_of_what_was_shown_and_of_nothing_else(release, tmp_path):
    shown = ["run_ahead", "wait_ready", "last_faults", "first_port", "warm_spares", "pooled_reward"]
    unshown = ["is_listening", "is_stream", "as_service"]
    former = renamed(release, tmp_path / "former", *shown, *unshown)
    for file in ("docs/testing.md", "envpool_mgr/_cli/drill.py"):
        text = (former / file).read_text()
        (former / file).write_text(re.sub(r"recovery([-_])timeout", r"former\1timeout", text))
    found = {name for name in breaks(former) if "former" in name}
    assert found >= {
        "extend.former_run_ahead",
        "trl.former_pooled_reward",
        "Pool.former_wait_ready",
        "ResilientVectorEnv.former_last_faults",
        "Command.__init__(former_first_port)",
        "option former_warm_spares",
        "envpool_mgr drill --former-timeout",
    }
    assert [name for name in found for word in unshown if word in name] == []


def test_it_notices_a_program_that_fails(release, tmp_path):
    former = shutil.copytree(release, tmp_path / "former")
    (former / "README.md").write_text("```python\nfrom envpool_mgr import FormerEnv\n```")
    with pytest.raises(AssertionError):
        run_programs(former, tmp_path)
    assert (tmp_path / "README-1").exists()
