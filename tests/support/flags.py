"""Prints each flag that `--help` lists, after its program, for the package on the path."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import typer

import envpool_mgr_adapters
from envpool_mgr._cli import app

adapters = Path(envpool_mgr_adapters.__file__).parent
programs = [["envpool_mgr", command] for command in typer.main.get_command(app).commands]
for main in adapters.rglob("__main__.py"):
    programs.append([".".join(main.parent.relative_to(adapters.parent).parts)])

for program in [["envpool_mgr"], *programs]:
    sys.argv = [*program, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        runpy.run_module(program[0], run_name="__main__")
    # A row of the table of options begins with its flags, and two spaces end them.
    for row in re.findall(r"^[│* ]{2,5}(-.*?)(?:  |$)", text.getvalue(), re.M):
        for flag in re.findall(r"--[\w-]+", row):
            print(*program, flag)
