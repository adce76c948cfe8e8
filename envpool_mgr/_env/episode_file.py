"""The episode that has led to a fault, as JSON for `envpool-mgr reproduce`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from envpool_mgr._env.setup import Call
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._errors import ConfigError
from envpool_mgr._pickling import dumps, loads

# Version 2 has added `write`, `edit`, `random_state`, and names with dots.
FORMAT_VERSION = 2
_MOST_BYTES = 8 * 2**20
_ARGUMENTS = {
    "set_attr": 3,
    "write": 3,
    "edit": 2,
    "random_state": 1,
    "call_method": 3,
    "reset": 2,
    "step": 1,
}


class EpisodeFile(msgspec.Struct, kw_only=True):
    """The last of its `calls`, each an operation and its arguments, has met the fault."""

    version: int = FORMAT_VERSION
    step_timeout: float
    reset_timeout: float
    tick: str | None
    is_multi_agent: bool
    calls: list[tuple[str, Any]]

    @classmethod
    def of(cls, plan: EnvPlan, calls: list[Call]) -> EpisodeFile:
        return cls(
            step_timeout=plan.step_timeout,
            reset_timeout=plan.reset_timeout,
            tick=plan.tick_key,
            is_multi_agent=plan.multi_agent,
            calls=list(calls),
        )

    def encoded(self) -> bytes | None:
        """None if it is too large, or has a value that JSON cannot hold."""
        try:
            plain = [(op, (*a[:2], loads(a[2])) if op == "write" else a) for op, a in self.calls]
            calls = [(operation, list(map(_tagged, args))) for operation, args in plain]
        except Exception:  # a pickle's own code may raise anything
            return None
        text = json.dumps(msgspec.structs.asdict(self) | {"calls": calls}, separators=(",", ":"))
        return text.encode() if len(text) <= _MOST_BYTES else None

    @classmethod
    def read(cls, path: Path) -> EpisodeFile:
        try:
            plain = json.loads(path.read_bytes())
            if plain["version"] > FORMAT_VERSION:
                raise ValueError("it is from a newer release. Upgrade envpool-mgr")
            episode = msgspec.convert(plain, cls)
            episode.calls = [_call(op, tuple(map(_value, args))) for op, args in episode.calls]
        except (OSError, ValueError, TypeError, LookupError, RecursionError) as error:
            raise ConfigError(f"Cannot read the episode in {path}: {error}.") from None
        return episode


def _call(operation: str, args: tuple[Any, ...]) -> Call:
    if _ARGUMENTS.get(operation) != len(args):
        raise ValueError(f"{operation!r} with {len(args)} arguments is no call")
    if operation != "write":
        return Call(operation, args)
    depth, name, value = args
    if depth not in range(1000) or not all(map(str.isidentifier, str(name).split("."))):
        raise ValueError(f"{name!r} at depth {depth!r} is no attribute")
    return Call(operation, (int(depth), name, dumps(value)))


def _tagged(value: Any) -> Any:
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {"numpy": [value.dtype.str, shape, value.ravel().tolist()]}
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = list(map(_tagged, value))
        return items if isinstance(value, list) else {"tuple": items}
    raise TypeError


def _value(tagged: Any) -> Any:
    match tagged:
        case {"numpy": [dtype, shape, items]} if np.dtype(dtype).kind in "biufU":
            array = np.array(items, dtype)
            return array[0] if shape is None else array.reshape(shape)
        case {"dict": pairs}:
            return {_value(key): _value(item) for key, item in pairs}
        case {"tuple": items}:
            return tuple(map(_value, items))
        case list():
            return list(map(_value, tagged))
        case dict():
            raise ValueError("it has a value of an unknown kind")
    return tagged
