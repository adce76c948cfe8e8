"""`envpool-mgr status`."""

import contextlib
import time
from typing import Annotated

import msgspec
import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from envpool_mgr._cli.choosing import RayOption, served_pools
from envpool_mgr._cli.text import JsonOption, console, harmless, print_json, table
from envpool_mgr._errors import PoolUnavailable
from envpool_mgr._observe import words
from envpool_mgr._observe.status import PoolStatus

_WATCH_SECONDS = 1.0


def status(
    pool: Annotated[str | None, typer.Option(help="Only the pool of this name.")] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Again each second, until Ctrl-C.")
    ] = False,
    json: JsonOption = False,
    ray: RayOption = None,
) -> None:
    """Show each slot of the pools that you serve on this machine. Exits with 1 if one has given up.

    Example: envpool-mgr status --watch
    """
    out = console()
    is_live = watch and not json and out.is_terminal
    with Live(console=out, auto_refresh=False) if is_live else contextlib.nullcontext() as live:
        while True:
            try:
                statuses = [each.status() for each in served_pools(pool, ray)]
                view: RenderableType = Group(*map(_view, statuses))
            except PoolUnavailable as error:
                if not watch:
                    raise
                statuses, view = [], Text(harmless(str(error)), style="red")
            if json:
                print_json({"pools": list(map(_as_json, statuses))})
            elif live is not None:
                live.update(view, refresh=True)
            else:
                out.print(view)
            if not watch:
                raise typer.Exit(any(each.ended for each in statuses))
            time.sleep(_WATCH_SECONDS)


def _view(status: PoolStatus) -> Group:
    style = "bold" if status.ready >= status.desired else "bold red"
    lines = [f"Pool {status.name!r}: {words.headline(status)}", *filter(None, [status.ended])]
    page = Text(f"Status page: {harmless(status.page)}\n" if status.page else "")
    rows = map(words.slot_row, status.slots)
    return Group(Text(harmless("\n".join(lines)), style), table(words.SLOT_HEADINGS, rows), page)


def _as_json(status: PoolStatus) -> dict[str, object]:
    derived = ("size", "desired", "ready", "leases", "restarts", "uptime", "cut_share")
    plain = {**msgspec.to_builtins(status), **{name: getattr(status, name) for name in derived}}
    for row, slot in zip(plain["slots"], status.slots, strict=True):
        row["uptime"] = slot.uptime
    return plain
