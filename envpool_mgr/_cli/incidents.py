"""`envpool-mgr incidents`."""

import logging
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from envpool_mgr._cli.choosing import served_names, served_pools
from envpool_mgr._cli.text import JsonOption, console, log_to_terminal, print_json, say, table
from envpool_mgr._config import read_pools
from envpool_mgr._errors import ConfigError
from envpool_mgr._observe import words
from envpool_mgr._observe.incidents import Incident, read_incidents
from envpool_mgr._pool.pool import Pool

_LATEST = 10


def incidents(
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="[PATH]",
            help="A journal, a log_dir or a pool.toml. Default: the served pools, else pool.toml.",
        ),
    ] = None,
    pool: Annotated[str | None, typer.Option(help="Only the pool of this name.")] = None,
    show: Annotated[
        int | None, typer.Option(help="Show the one with this number in full. -1 is the last.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Summarise the incident journal by kind and slot, or show one incident in full.

    Example: envpool-mgr incidents --show -1
    """
    log_to_terminal(logging.WARNING)
    places = _places(source)
    found = [each for place in places for each in read_incidents(place)]
    found = sorted((each for each in found if pool in (None, each.pool)), key=lambda i: i.time)
    if show is not None:
        if not 0 < abs(show) <= len(found):
            raise ConfigError(f"There is no incident {show}: there are {len(found)}.")
        found = [found[show - 1 if show > 0 else show]]
    if json:
        print_json({"incidents": found})
    elif show is not None:
        say(words.in_full(found[0]))
    elif found:
        _summarise(found)
    else:
        say(f"No incidents{f' of pool {pool!r}' if pool else ''} in {', '.join(map(str, places))}.")


def _places(source: Path | None) -> list[Path]:
    if source is None and (served_names() or not Path("pool.toml").exists()):
        return list(dict.fromkeys(pool.log_dir for pool in served_pools(None)))
    source = source or Path("pool.toml")
    if not source.exists():
        raise ConfigError(f"{source} does not exist.")
    if source.suffix != ".toml":
        return [source]
    folders = [config.options.get("log_dir") for config in read_pools(source, Pool)]
    if not any(folders):
        raise ConfigError(f"{source} sets no log_dir. Name the folder that `serve` printed.")
    return [folder for folder in dict.fromkeys(folders) if folder and folder.exists()]


def _summarise(found: list[Incident]) -> None:
    out = console()
    say(
        f"{len(found)} incidents, {words.moment(found[0].time)} to {words.moment(found[-1].time)}\n"
    )
    rows = []
    for key, number in Counter((i.pool, i.event, i.kind) for i in found).most_common():
        slots = Counter(i.slot for i in found if (i.pool, i.event, i.kind) == key)
        by_slot = [f"slot {slot}: {n}" for slot, n in slots.most_common(8) if slot is not None]
        rows.append((*key, number, ", ".join(by_slot + ["..."] * (len(slots) > 8))))
    out.print(table(("Pool", "Event", "Kind", "Count", "By slot"), rows), "")
    latest = [
        (n, words.moment(i.time), i.pool, "" if i.slot is None else i.slot, i.kind, i.detail)
        for n, i in list(enumerate(found, 1))[-_LATEST:]
    ]
    out.print(table(("Number", "Time", "Pool", "Slot", "Kind", "Detail"), latest))
    say("\nSee one in full, with the server's log: envpool-mgr incidents --show NUMBER")
