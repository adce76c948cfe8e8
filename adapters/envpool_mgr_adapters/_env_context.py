"""Brings RLlib's `EnvContext` to an env's process.

It lies outside the `rllib` package, since importing RLlib would cost each env, and each of its
replacements, seconds and hundreds of megabytes.
"""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

_MODULE = "ray.rllib.env.env_context"


class EnvContext(dict[str, Any]):
    """Has the items and attributes of RLlib's, and passes for it once RLlib has been imported."""

    def __init__(self, items: dict[str, Any], attributes: dict[str, Any]) -> None:
        super().__init__(items)
        vars(self).update(attributes)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return getattr(sys.modules.get(_MODULE), "EnvContext", EnvContext)

    def __getattr__(self, name: str) -> Any:
        if name not in ("copy_with_overrides", "set_defaults"):
            raise AttributeError(f"'EnvContext' object has no attribute {name!r}")
        return types.MethodType(getattr(importlib.import_module(_MODULE).EnvContext, name), self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return context_of, (dict(self), vars(self))


def context_of(items: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """RLlib's own class, if this process has it anyway."""
    if (module := sys.modules.get(_MODULE)) is None:
        return EnvContext(items, attributes)
    context = module.EnvContext(items, worker_index=0)
    vars(context).update(attributes)
    return context


def build(factory: Callable[..., Any], keyword: str | None, *endpoint: Any, **given: Any) -> Any:
    """Calls `factory` with `given["context"]`, if there is one: by `keyword`, or else by place."""
    if not given:
        return factory(*endpoint)
    context = context_of(*given["context"])
    return factory(*endpoint, **{keyword: context}) if keyword else factory(*endpoint, context)
