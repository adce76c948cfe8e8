"""Finds observations that must not reach the caller."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium import Space, spaces

from envpool_mgr._env.faults import Faulted, Symptom

Check = Callable[[Any], None]


def compile_check(space: Space[Any], where: str = "the observation", rows: int = 0) -> Check:
    """A function that raises `Faulted` for NaN, or a missing or wrongly shaped part.

    It does not look at bounds or dtypes: `inf` and values out of range are ordinary. With
    `rows`, it checks a batch of so many.
    """
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete):
        return _array_check((rows,) * bool(rows) + tuple(space.shape or ()), where)
    if isinstance(space, spaces.Dict):
        return _dict_check(space, where, rows)
    if isinstance(space, spaces.Tuple):
        return _tuple_check(space, where, rows)
    may_be_none = not type(space).__module__.startswith("gymnasium.")

    def check(value: Any) -> None:
        if value is None and not may_be_none:
            _misfit(f"{where} is missing")
        if holds_nan(value):
            raise Faulted(Symptom("bad_data", f"{where} holds NaN"))

    return check


def compile_agents_check(space: Any) -> Check:
    """As `compile_check`, for those agents of a `Dict` that have an observation."""
    parts = {key: compile_check(part, f"the observation of {key!r}") for key, part in space.items()}

    def check(value: Any) -> None:
        if not isinstance(value, Mapping):
            _misfit(f"the observation is a {type(value).__name__}, and not one for each agent")
        for agent in parts.keys() & value.keys():
            parts[agent](value[agent])

    return check


def _misfit(detail: str) -> NoReturn:
    raise Faulted(Symptom("bad_data", detail, is_misfit=True))


def _array_check(shape: tuple[int, ...], where: str) -> Check:
    is_flattened = len(shape) > 1

    def check(value: Any) -> None:
        if type(value) is not np.ndarray:
            value = _as_array(value, where)
        if value.shape != shape:
            _misfit(f"{where} has shape {value.shape}, but its space has {shape}")
        kind = value.dtype.kind
        if kind == "f":
            if is_flattened:  # argmax would copy one that is transposed
                value = value.ravel("K")
            # argmax stops at the first NaN, and is several times faster than isnan and any.
            if value.size and (peak := value.item(value.argmax())) != peak:
                raise Faulted(Symptom("bad_data", f"{where} holds NaN"))
        elif kind == "O":
            check(_as_array(value.tolist(), where))
        elif kind not in "biu":
            _misfit(f"{where} has dtype {value.dtype}, but its space has numbers")

    return check


def _as_array(value: Any, where: str) -> np.ndarray[Any, Any]:
    if value is None:
        _misfit(f"{where} is missing")
    try:
        # A tensor may be on a GPU, or need a gradient.
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        return array.astype(float) if array.dtype.kind == "O" else array
    except (TypeError, ValueError):
        _misfit(f"{where} is a {type(value).__name__}, which is no array of numbers")


def _dict_check(space: spaces.Dict, where: str, rows: int) -> Check:
    parts = [(key, compile_check(part, f"{where}[{key!r}]", rows)) for key, part in space.items()]

    def check(value: Any) -> None:
        if type(value) is not dict and not isinstance(value, Mapping):
            _misfit(f"{where} is a {type(value).__name__}, but its space is a Dict")
        for key, check_part in parts:
            check_part(value.get(key))

    return check


def _tuple_check(space: spaces.Tuple, where: str, rows: int) -> Check:
    parts = [compile_check(part, f"{where}[{index}]", rows) for index, part in enumerate(space)]

    def check(value: Any) -> None:
        is_sequence = isinstance(value, tuple | list) or np.ndim(value) > 0
        if not is_sequence or len(value) != len(parts):
            _misfit(f"{where} is not a tuple of {len(parts)}, as its space is")
        for check_part, item in zip(parts, value, strict=True):
            check_part(item)

    return check


def holds_nan(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(holds_nan, value.values()))
    if isinstance(value, tuple | list):
        return any(map(holds_nan, value))
    if isinstance(value, float | np.floating | np.ndarray):
        array = np.asarray(value)
        return array.dtype.kind == "f" and bool(np.isnan(array).any())
    return False
