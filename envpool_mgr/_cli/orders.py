"""`envpool-mgr restart`, `drain` and `resize`."""

import shlex
from typing import Annotated

import typer

from envpool_mgr._cli.choosing import PoolOption, RayOption, served_pool
from envpool_mgr._cli.text import say
from envpool_mgr._options import count
from envpool_mgr._pool.pool import Pool

Slot = Annotated[int, typer.Argument(help="Its number, as `status` shows it.")]
Force = Annotated[bool, typer.Option("--force", help="Cut the episode that is running.")]
Timeout = Annotated[float, typer.Option(min=0, help="Seconds to wait. The request outlasts it.")]


def restart(
    slot: Slot,
    pool: PoolOption = None,
    force: Force = False,
    timeout: Timeout = 600.0,
    ray: RayOption = None,
) -> None:
    """Replace a slot's server at the end of its episode, or bring a drained slot back.

    Example: envpool-mgr restart 2
    """
    _announced(served_pool(pool, ray), slot, force).restart(slot, force=force, timeout=timeout)
    say(f"Slot {slot} is ready again.")


def drain(
    slot: Slot,
    pool: PoolOption = None,
    force: Force = False,
    timeout: Timeout = 600.0,
    ray: RayOption = None,
) -> None:
    """Stop a slot's server at the end of its episode, until `restart`.

    Example: envpool-mgr drain 2
    """
    _announced(served_pool(pool, ray), slot, force).drain(slot, force=force, timeout=timeout)
    flags = {"--pool": pool, "--ray": ray}
    which = "".join(f" {flag} {shlex.quote(value)}" for flag, value in flags.items() if value)
    say(f"Slot {slot} is drained. `envpool-mgr restart {slot}{which}` brings it back.")


def resize(
    size: Annotated[int, typer.Argument(help="How many servers. With a max_size, the least.")],
    pool: PoolOption = None,
    timeout: Timeout = 600.0,
    ray: RayOption = None,
) -> None:
    """Change the size of a running pool. A leased server stops only once it is released.

    Example: envpool-mgr resize 4
    """
    chosen = served_pool(pool, ray)
    chosen.resize(size, timeout=timeout)
    status = chosen.status()
    say(f"Pool {status.name!r} has size {status.size}.")
    if status.size > status.max_size:
        say(f"It shrinks to {size} as leases are released.")
    elif status.max_size > size:
        say(f"It keeps at least {size}, and follows its leases up to max_size={status.max_size}.")


def _announced(pool: Pool, slot: int, force: bool) -> Pool:
    slots = pool.status().slots
    holders = slots[count("SLOT", slot, least=0, most=len(slots) - 1)].holders
    if holders and not force:
        say(f"Waiting for the episode of {', '.join(holders)} to end. --force does not wait.")
    return pool
