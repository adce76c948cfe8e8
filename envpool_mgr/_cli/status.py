"""`envpool-mgr status`."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Annotated, NoReturn

import msgspec
import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from envpool_mgr._cli.choosing import RayOption, served_pools
from envpool_mgr._cli.text import JsonOption, console, harmless, print_json, say, table
from envpool_mgr._errors import PoolUnavailable
from envpool_mgr._observe import trouble, words
from envpool_mgr._observe.status import PoolStatus
from envpool_mgr._pool.pool import Pool

_WATCH_SECONDS = 1.0
_DERIVED = ("seconds_lost", "size", "desired", "ready", "leases", "restarts", "uptime", "cut_share")


def status(
    pool: Annotated[str | None, typer.Option(help="Only the pool of this name.")] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Again each second, until Ctrl-C.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="If a pool needs a person, say why and exit with 1.")
    ] = False,
    json: JsonOption = False,
    ray: RayOption = None,
) -> None:
    """Show each slot of the pools that you serve on this machine. Exits with 1 if one has given up.

    Example: envpool-mgr status --watch
    """
    if check:
        if watch or json:
            raise typer.BadParameter("--check goes with neither --watch nor --json.")
        _check(lambda: served_pools(pool, ray))
    out = console()
    is_live = watch and not json and out.is_terminal
    with Live(console=out, auto_refresh=False) if is_live else contextlib.nullcontext() as live:
        while True:
            try:
                statuses = [each.status(history=not json) for each in served_pools(pool, ray)]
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


def _check(pools: Callable[[], Sequence[Pool]]) -> NoReturn:
    """A healthy pool prints nothing, since cron mails all output."""
    try:
        found = {each.name: trouble.needs_person(each.status(history=True)) for each in pools()}
        concerns = [f"Pool {name!r}: {text}" for name, text in found.items() if text]
    except PoolUnavailable as error:
        concerns = [str(error)]
    if concerns:
        say(" ".join(" ".join(concerns).split()))
    raise typer.Exit(bool(concerns))


def _view(status: PoolStatus) -> Group:
    alarm = trouble.alarm(status)
    first, *rest = map(harmless, filter(None, [alarm, words.cost(status)]))
    lead = Text("\n".join([f"Pool {harmless(repr(status.name))}: {first}", *rest]), "bold")
    if alarm or status.ready < status.desired:
        lead.stylize("red")
    page = Text(f"Status page: {harmless(status.page)}\n" if status.page else "")
    rows = map(words.slot_row, words.shown_slots(status))
    return Group(lead, Text(words.headline(status)), table(words.SLOT_HEADINGS, rows), page)


def _as_json(status: PoolStatus) -> dict[str, object]:
    plain = {**msgspec.to_builtins(status), **{name: getattr(status, name) for name in _DERIVED}}
    for row, slot in zip(plain["slots"], status.slots, strict=True):
        row["uptime"] = slot.uptime
    return plain
