"""The manual's examples run, and its links lead somewhere."""

import inspect
import re
import shlex

import pytest
import typer

from envpool_mgr import Command, Pool, ServicePool, evaluate
from envpool_mgr._cli import app
from envpool_mgr._config import read_pools
from envpool_mgr._env.spec.plan import EnvOptions
from tests.support import ROOT, output_of

PAGES = sorted(
    page for where in ("*.md", "docs/*.md", "examples/*.md") for page in ROOT.glob(where)
)
BLOCKS = {page: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}
# A block that begins with a file's name is a file for the other blocks of its page.
NAMED = re.compile(r"# (\w+\.py)\n")
EXAMPLES = {
    f"{page.stem}-{number}": (page, source)
    for page, blocks in BLOCKS.items()
    for number, source in enumerate(blocks, 1)
    if not NAMED.match(source)
}


def set_out(name, folder):
    """Writes the files that an example needs, and returns its source."""
    page, source = EXAMPLES[name]
    for named in filter(None, map(NAMED.match, BLOCKS[page])):
        (folder / named[1]).write_text(named.string)
    return source


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(tmp_path, name):
    output_of(tmp_path, set_out(name, tmp_path), timeout=280, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
        ]


def test_each_command_line_parses_and_each_pool_file_reads(tmp_path):
    text, commands = (
        "".join(page.read_text() for page in PAGES),
        typer.main.get_command(app).commands,
    )
    lines, files = (
        re.findall(r"^envpool-mgr (.*)", text.replace("\\\n", ""), re.M),
        re.findall(r"```toml(.*?)```", text, re.S),
    )
    assert lines
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, arguments)
    for source in files:
        (tmp_path / "pool.toml").write_text(source)
        assert all(config.backend() for config in read_pools(tmp_path / "pool.toml", Pool))


def test_the_reference_has_every_option_with_its_default():
    listed = {}
    for section in (ROOT / "docs/options.md").read_text().split("\n## ")[1:]:
        rows = re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.M)
        for names, defaults in rows:
            listed |= {(section.split()[0].lower(), n): defaults for n in re.findall(r"\w+", names)}
    assert {name for section, name in listed if section == "the"} == set(EnvOptions.__annotations__)
    for owner in (Pool, Command, ServicePool, evaluate):
        for name, parameter in inspect.signature(owner).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                shown, default = listed[owner.__name__.lower(), name], parameter.default
                if type(default) in (int, float) and not name.endswith("_bytes"):
                    assert f"{default:,}".removesuffix(".0") in shown.split(", "), name
