"""The names by which a checkpoint finds its env again, in another process."""

from __future__ import annotations

import functools
import hashlib
import inspect
from typing import Any

from envpool_mgr._for_adapters import EnvOptions, Factory, info_of
from envpool_mgr.extend import EnvPlan

PREFIX = "envpool-mgr-"
_DEPTH = 5


def aliases_of(factory: Factory, options: EnvOptions, plan: EnvPlan) -> list[str]:
    """From the most exact to the least. Factories may hold secrets, so they appear as digests."""
    name, servers = PREFIX + plan.name, plan.pool and info_of(plan.pool).backend
    aliases = [
        f"{name}-{hashlib.sha256(repr([likeness, servers]).encode()).hexdigest()[:16]}"
        for likeness in (plan.recipe.key or id(factory), _outline(factory, _DEPTH))
    ]
    # The default name is every env's, so it says nothing.
    return [*aliases, name] if plan.pool or options.get("name") else aliases


def _outline(value: Any, depth: int) -> Any:
    """What stays the same when code moves to another file, or a class is edited."""
    if isinstance(value, str | bytes | int | float | None):
        return value
    parts: Any = ()
    if isinstance(value, list | tuple | dict):
        parts = value.items() if isinstance(value, dict) else value
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif inspect.isfunction(value) and "<" in value.__qualname__:  # its name says little
        code, held = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        parts = code.co_names, code.co_consts, value.__defaults__, held
    name = getattr(value, "__name__", type(value).__name__)
    return [name, *(_outline(part, depth - 1) for part in parts if depth)]
