"""The `envpool-mgr` command, with one file for each of its commands."""

import sys

import typer

from envpool_mgr._cli.drill import drill
from envpool_mgr._cli.gateway import gateway
from envpool_mgr._cli.serve_env import serve_env
from envpool_mgr._cli.text import harmless
from envpool_mgr._errors import EnvPoolError

app = typer.Typer(
    help="Keeps reinforcement-learning runs alive when their simulators fail.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)
app.command()(drill)
app.command()(gateway)
app.command()(serve_env)


def main() -> None:
    try:
        app(prog_name="envpool-mgr")
    except EnvPoolError as error:
        sys.exit(f"Error: {harmless(str(error))}")
