"""`envpool-mgr incidents`."""

import logging
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from envpool_mgr._cli.choosing import RayOption, served_names, served_pools
from envpool_mgr._cli.text import JsonOption, console, log_to_terminal, print_json, say, table
from envpool_mgr._config import read_pool, read_pools
from envpool_mgr._errors import ConfigError
from envpool_mgr._observe import words
from envpool_mgr._observe.incidents import FILE_NAME, Incident, read_incidents
from envpool_mgr._pool.pool import Pool
from envpool_mgr._references import resolve

_LATEST = 10
# An incident, and the folder of its journal.
_Located = tuple[Path, Incident]


def incidents(
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="[PATH]",
            help="A journal, a log_dir or a pool.toml. Default: ./pool.toml, else what is served.",
        ),
    ] = None,
    pool: Annotated[str | None, typer.Option(help="Only the pool of this name.")] = None,
    show: Annotated[
        int | None, typer.Option(help="Show the one with this number in full. -1 is the last.")
    ] = None,
    json: JsonOption = False,
    ray: RayOption = None,
) -> None:
    """Summarise the incident journal by kind and slot, or show one incident in full.

    Example: envpool-mgr incidents --show -1
    """
    log_to_terminal(logging.WARNING)
    places, located = journals(source, pool, ray)
    found = [each for _, each in (located if show is None else [numbered(located, show)])]
    if json:
        print_json({"incidents": found})
    elif show is not None:
        say(words.in_full(found[0]))
    elif found:
        say(f"From {', '.join(map(str, places))}")
        _summarise(found)
    else:
        say(f"No incidents{f' of pool {pool!r}' if pool else ''} in {', '.join(map(str, places))}.")


def journals(
    source: Path | None, pool: str | None, ray: str | None = None
) -> tuple[list[Path], list[_Located]]:
    """Where it has looked, and the incidents in the order of their numbers."""
    if ray is None:
        by_place = {place: read_incidents(place) for place in _places(source, pool)}
    elif source is None:
        in_cluster: Any = resolve("--ray", "envpool_mgr_adapters.ray._commands:journals")
        by_place = in_cluster(ray, pool)
    else:
        raise ConfigError("Give a PATH or --ray, and not both.")
    found = [
        (place if place.is_dir() else place.parent, each)
        for place, journal in by_place.items()
        for each in journal
        if pool in (None, each.pool)
    ]
    return list(by_place), sorted(found, key=lambda located: located[1].time)


def numbered(found: list[_Located], number: int) -> _Located:
    if not 0 < abs(number) <= len(found):
        raise ConfigError(f"There is no incident {number}: there are {len(found)}.")
    return found[number - 1 if number > 0 else number]


def _places(source: Path | None, name: str | None) -> list[Path]:
    """Raises `ConfigError` rather than let a missing journal look like an empty one."""
    if source is None:
        served, file = served_names(), Path("pool.toml")
        is_ours = file.exists() and name not in served
        if not is_ours or (not name and {c.name for c in read_pools(file, Pool)} <= set(served)):
            return list(dict.fromkeys(pool.log_dir for pool in served_pools(name)))
        source = file
    if not source.exists():
        raise ConfigError(f"{source} does not exist.")
    if source.is_dir() and not any(source.glob(f"{FILE_NAME}*")) and not any(source.glob("*.log")):
        raise ConfigError(f"{source} has no {FILE_NAME}, and no log of a pool.")
    if source.suffix != ".toml":
        return [source]
    places, served = [], served_names()
    for config in [read_pool(source, name, Pool)] if name else read_pools(source, Pool):
        own = config.options.get("log_dir")
        folder = own or (Pool.connect(config.name).log_dir if config.name in served else None)
        if folder is not None and folder.exists():
            places.append(folder)
        else:
            why = "has not run yet" if own else "has no log_dir: name the folder that serve printed"
            logging.getLogger("envpool_mgr").warning("Pool %r %s.", config.name, why)
    if not places:
        raise ConfigError(f"There is no journal of {source} to read.")
    return list(dict.fromkeys(places))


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
