"""`envpool-mgr restart` and `envpool-mgr drain`."""

import shlex
from typing import Annotated

import typer

from envpool_mgr._cli.choosing import PoolOption, served_pool
from envpool_mgr._cli.text import say
from envpool_mgr._options import count
from envpool_mgr._pool.pool import Pool

Slot = Annotated[int, typer.Argument(help="Its number, as `status` shows it.")]
Force = Annotated[bool, typer.Option("--force", help="Cut the episode that is running.")]
Timeout = Annotated[float, typer.Option(min=0, help="Seconds to wait. The request outlasts it.")]


def restart(
    slot: Slot, pool: PoolOption = None, force: Force = False, timeout: Timeout = 600.0
) -> None:
    """Replace a slot's server at the end of its episode, or bring a drained slot back.

    Example: envpool-mgr restart 2
    """
    _announced(pool, slot, force).restart(slot, force=force, timeout=timeout)
    say(f"Slot {slot} is ready again.")


def drain(
    slot: Slot, pool: PoolOption = None, force: Force = False, timeout: Timeout = 600.0
) -> None:
    """Stop a slot's server at the end of its episode, until `restart`.

    Example: envpool-mgr drain 2
    """
    _announced(pool, slot, force).drain(slot, force=force, timeout=timeout)
    which = f" --pool {shlex.quote(pool)}" if pool else ""
    say(f"Slot {slot} is drained. `envpool-mgr restart {slot}{which}` brings it back.")


def _announced(name: str | None, slot: int, force: bool) -> Pool:
    pool = served_pool(name)
    holders = pool.status().slots[count("SLOT", slot, least=0, most=pool.size - 1)].holders
    if holders and not force:
        say(f"Waiting for the episode of {', '.join(holders)} to end. --force does not wait.")
    return pool
