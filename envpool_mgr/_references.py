"""Finds the function that `module:name` stands for."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from envpool_mgr._errors import ConfigError


def resolve(option: str, reference: str) -> Callable[..., Any]:
    """Imports `module:name`. Raises a `ConfigError` that names the option."""
    module_name, _, name = reference.partition(":")
    if not name or not all(part.isidentifier() for part in module_name.split(".")):
        raise ConfigError(f"{option} must look like 'module:function'; got {reference!r}.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"Cannot import {module_name!r} for {option}: {error}.") from None
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise ConfigError(f"{option} names {name!r}, but {module_name} has no such function.")
    return found
