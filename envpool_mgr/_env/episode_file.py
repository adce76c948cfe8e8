"""The episode that has led to a fault, as JSON for `envpool-mgr reproduce`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from envpool_mgr._env.recording import Call
from envpool_mgr._errors import ConfigError

FORMAT_VERSION = 1
_MOST_BYTES = 8 * 2**20
_ARGUMENTS = {"set_attr": 3, "call_method": 3, "reset": 2, "step": 1}


class EpisodeFile(msgspec.Struct, kw_only=True):
    """The last of its `calls`, each an operation and its arguments, has met the fault."""

    version: int = FORMAT_VERSION
    step_timeout: float
    reset_timeout: float
    tick: str | None
    is_multi_agent: bool
    calls: list[tuple[str, Any]]

    def encoded(self) -> bytes | None:
        """None if it is too large, or has a value that JSON cannot hold."""
        try:
            calls = [(operation, list(map(_tagged, args))) for operation, args in self.calls]
        except (TypeError, RecursionError):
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
            episode.calls = [Call(op, tuple(map(_value, args))) for op, args in episode.calls]
            for operation, args in episode.calls:
                if _ARGUMENTS.get(operation) != len(args):
                    raise ValueError(f"{operation!r} with {len(args)} arguments is no call")
        except (OSError, ValueError, TypeError, LookupError, RecursionError) as error:
            raise ConfigError(f"Cannot read the episode in {path}: {error}.") from None
        return episode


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
