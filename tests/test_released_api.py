"""A program that was written against a release keeps working."""

import shutil
import subprocess

import griffe
import pytest

from tests.support import ROOT

RELEASES = ["3a2d876"]
PACKAGES = {"envpool_mgr": ".", "envpool_mgr_adapters": "adapters"}
# Users are handed these, and cannot make one: their arguments were always private.
NOT_CONSTRUCTED = tuple(
    f".{name}.__init__" for name in ("Lease", "Server", "StickyServer", "StreamedReply")
)
# Its default of "Low" could crash the server.
CORRECTED = ["CarlaServer.__init__(quality)"]


def load(root):
    loader = griffe.GriffeLoader(search_paths=[root / at for at in PACKAGES.values()])
    packages = [loader.load(name, try_relative_path=False) for name in PACKAGES]
    loader.resolve_aliases()
    return packages


def breaks(old, new):
    found = (b for pair in zip(old, new, strict=True) for b in griffe.find_breaking_changes(*pair))
    return [
        breakage.explain()
        for breakage in found
        # The expression that an attribute is first given is no promise.
        if breakage.kind is not griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE
        and not breakage.obj.path.endswith(NOT_CONSTRUCTED)
        and not _is_correction(breakage)
        and not _is_unshown_export(breakage)
    ]


def _is_unshown_export(breakage):
    is_removed = breakage.kind is griffe.BreakageKind.OBJECT_REMOVED
    return is_removed and (
        breakage.obj.parent.is_module or breakage.obj.name == "has_shown_endpoint"
    )


def _is_correction(breakage):
    if breakage.kind is not griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
        return False
    return f"{breakage.obj.parent.name}.{breakage.obj.name}({breakage.new_value.name})" in CORRECTED


@pytest.fixture(params=RELEASES, scope="module")
def released(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "archive", "-o", folder / "all.tar", request.param, "envpool_mgr", "adapters"]
    subprocess.run(archive, cwd=ROOT, check=True)
    subprocess.run(["tar", "xf", "all.tar"], cwd=folder, check=True)
    return load(folder)


def test_no_public_name_or_argument_has_gone_or_changed(released):
    assert breaks(released, load(ROOT)) == []


def test_it_notices_when_one_has(released, tmp_path):
    for folder in ("envpool_mgr", "adapters"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file, old, new in (
        ("envpool_mgr/_env/vector.py", "seed: int | Seq", "first_seed: int | Seq"),
        ("envpool_mgr/_env/group.py", "def each(", "def every("),
        ("adapters/envpool_mgr_adapters/sb3/_callback.py", "self.faults = 0", "pass"),
    ):
        (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    found = "\n".join(breaks(released, load(tmp_path)))
    assert [name for name in ("seed", "each", "faults") if name not in found] == []
