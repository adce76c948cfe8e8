"""The `envpool-mgr` command, with one file for each of its commands."""

import os
import sys
from typing import Annotated

import typer

from envpool_mgr import __version__
from envpool_mgr._cli.doctor import doctor
from envpool_mgr._cli.drill import drill
from envpool_mgr._cli.evaluate import evaluate
from envpool_mgr._cli.gateway import gateway
from envpool_mgr._cli.incidents import incidents
from envpool_mgr._cli.init import init
from envpool_mgr._cli.orders import drain, resize, restart
from envpool_mgr._cli.reproduce import reproduce
from envpool_mgr._cli.serve import serve
from envpool_mgr._cli.serve_env import serve_env
from envpool_mgr._cli.status import status
from envpool_mgr._cli.text import TRACEBACK_VARIABLE, explained, harmless

app = typer.Typer(
    help="Keeps reinforcement-learning runs alive when their simulators fail.\n\n"
    "Example: envpool-mgr init && envpool-mgr serve",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(init, serve, status, restart, drain, resize, incidents),
    *(reproduce, evaluate, drill, doctor, gateway, serve_env),
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"envpool-mgr {__version__}")
        raise typer.Exit


@app.callback()
def _options_before_the_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="envpool-mgr")
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        sys.exit(f"Error: {harmless(explained(error))}")
