"""What makes two evaluations the same, so that one may go on where the other stopped."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import operator
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from envpool_mgr._errors import ConfigError
from envpool_mgr._options import count

MAX_EPISODES = 1_000_000


def checked_seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(count("seeds", seeds, most=MAX_EPISODES)))
    listed = [count("seeds", s, least=0, most=2**63 - 1) for s in islice(seeds, MAX_EPISODES + 1)]
    if not 0 < len(set(listed)) == len(listed) <= MAX_EPISODES:
        raise ConfigError(f"seeds must be from 1 to {MAX_EPISODES} different numbers.")
    return listed


def checked_scenarios(scenarios: Iterable[Mapping[str, Any]] | None) -> list[Any]:
    """As they will read from the file."""
    if scenarios is None:
        return [None]
    listed = list(islice(scenarios, MAX_EPISODES + 1))
    if not listed or not all(isinstance(each, Mapping) for each in listed):
        raise ConfigError("scenarios must be a list of dicts, each the options of a reset.")
    try:
        plain: list[Any] = json.loads(json.dumps(list(map(dict, listed)), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"scenarios must be fit for JSON: {error}.") from None
    return plain


def seeds_in_brief(seeds: list[int]) -> str | list[int]:
    is_range = all(map(operator.eq, seeds, range(seeds[0], seeds[0] + len(seeds))))
    return f"{seeds[0]} to {seeds[-1]}" if is_range else seeds


def name_of(code: Any) -> str:
    """The same in every process. It cannot see a model's weights, which is what a label is for."""
    if isinstance(code, str):
        return code
    if isinstance(code, functools.partial):
        given = [*map(_plain, code.args), *(f"{k}={_plain(v)}" for k, v in code.keywords.items())]
        return f"{name_of(code.func)}({', '.join(given)})"
    named = code if hasattr(code, "__qualname__") else type(code)
    name = f"{named.__module__}:{named.__qualname__}"
    if inspect.isfunction(code) and "<" in name:  # a lambda's name says nothing
        constants = [each for each in code.__code__.co_consts if not inspect.iscode(each)]
        cells = [cell.cell_contents for cell in code.__closure__ or ()]
        text = " ".join(map(_plain, [*code.__code__.co_names, *constants, *cells]))
        name += f" {hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return name


def _plain(value: Any) -> str:
    return repr(value) if isinstance(value, str | int | float | None) else type(value).__name__
