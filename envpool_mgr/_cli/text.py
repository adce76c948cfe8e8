"""Writes to the terminal, and keeps text from servers and users from acting on it."""

import contextlib
import json
import logging
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from envpool_mgr._env.process.portable import RemoteTraceback
from envpool_mgr._errors import EnvPoolError, describe_error

TRACEBACK_VARIABLE = "ENVPOOL_MGR_TRACEBACK"

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]

# Control characters, and those that reverse the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """`text` with each control character, other than a tab or a newline, spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def console() -> Console:
    usual = Console()
    width = None if usual.is_terminal else 200  # in a pipe, a row stays on its line
    return Console(markup=False, highlight=False, emoji=False, width=width)


def say(text: str, style: str | None = None) -> None:
    console().print(harmless(text), style=style, soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(box=None, pad_edge=False)
    for heading in headings:
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*(Text(harmless(str(cell))) for cell in row))
    return made


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value)), flush=True)


def explained(error: Exception) -> str:
    """Our own errors speak for themselves. Any other is given with the line that raised it."""
    if isinstance(error, EnvPoolError) or isinstance(error.__cause__, ModuleNotFoundError):
        return str(error)
    cause = error.__cause__
    own = "".join(traceback.format_tb(error.__traceback__))
    stack = str(cause) if isinstance(cause, RemoteTraceback) else own
    places = re.findall(r'File "(.*)", line (\d+)', stack)
    where = "\n  at {}, line {}".format(*places[-1]) if places else ""
    return f"{describe_error(error)}{where}\nSet {TRACEBACK_VARIABLE}=1 for the whole traceback."


class _Harmless(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return harmless(super().format(record))


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not end a pool
            print(self.format(record), file=sys.stderr, flush=True)  # a progress bar redirects it


def log_to_terminal(level: int) -> None:
    handler = _Stderr()
    handler.setFormatter(_Harmless("%(asctime)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("envpool_mgr").setLevel(level)
