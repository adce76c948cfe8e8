"""The manual's examples run, and its links lead somewhere."""

import inspect
import re
import shutil

import pytest
import typer

from envpool_mgr import Command, Pool, ServicePool, __version__, evaluate
from envpool_mgr._cli import app
from envpool_mgr._config import read_pools
from envpool_mgr._env.spec.plan import EnvOptions
from tests.support import ROOT, cli, output_of
from tests.support.manual import Manual

MANUAL = Manual(ROOT)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", MANUAL.programs())
def test_the_example_runs(tmp_path, name):
    if name.startswith("guides-browser") and not shutil.which("chromedriver"):
        pytest.skip("needs chromium and chromedriver")
    output_of(tmp_path, MANUAL.set_out(name, tmp_path), timeout=280, cwd=tmp_path)


@pytest.mark.parametrize("page", MANUAL.pages, ids=MANUAL.name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
        ]


def check_command_lines_and_pool_files(manual, folder):
    commands = typer.main.get_command(app).commands
    assert manual.command_lines()
    for name, *arguments in manual.command_lines():
        commands[name].make_context(name, arguments)
    for source in manual.pool_files():
        (folder / "pool.toml").write_text(source)
        assert all(config.backend() for config in read_pools(folder / "pool.toml", Pool))


def test_each_command_line_parses_and_each_pool_file_reads(tmp_path):
    check_command_lines_and_pool_files(MANUAL, tmp_path)


def test_the_changelog_begins_with_the_version_that_the_command_prints(tmp_path):
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == __version__
    assert cli(tmp_path, "--version") == f"envpool-mgr {__version__}\n"


def test_the_reference_has_every_option_with_its_default():
    listed = MANUAL.options()
    assert {name for section, name in listed if section == "the"} == set(EnvOptions.__annotations__)
    for owner in (Pool, Command, ServicePool, evaluate):
        for name, parameter in inspect.signature(owner).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                shown, default = listed[owner.__name__.lower(), name], parameter.default
                if type(default) in (int, float) and not name.endswith("_bytes"):
                    assert f"{default:,}".removesuffix(".0") in shown.split(", "), name
