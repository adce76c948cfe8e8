"""Turns a fault into its line of the incident journal."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from envpool_mgr._env.faults import Fault, Symptom
from envpool_mgr._errors import printable
from envpool_mgr._observe.incidents import Incident

_MAX_ITEMS = 32
_MAX_STACK_CHARS = 16384


def incident_of(
    fault: Fault, cause: Symptom, *, pool: str, holder: str | None, stack: str
) -> Incident:
    return Incident(
        time=fault.time,
        pool=pool,
        event="fault",
        kind=fault.kind,
        detail=fault.detail,
        slot=fault.slot,
        generation=fault.generation,
        exit_code=cause.exit.code if cause.exit else None,
        exit_signal=cause.exit.signal if cause.exit else None,
        holder=holder,
        operation=fault.operation,
        seed=fault.seed if fault.seed is None or fault.seed < 2**64 else None,
        episode=fault.episode,
        step=fault.step,
        recent_actions=[_plain(action) for action in fault.recent_actions],
        stack=printable((cause.stack or stack)[-_MAX_STACK_CHARS:]),
    )


def _plain(value: Any, depth: int = 3) -> Any:
    """`value` as JSON can hold it, or as short text if it is large or of another kind."""
    if isinstance(value, np.ndarray | np.generic):
        if value.size > _MAX_ITEMS:
            return f"{value.dtype} array of shape {value.shape}"
        value = value.tolist()
    if value is None or type(value) is bool or (type(value) in (int, float) and abs(value) < 2**63):
        return value
    if depth and isinstance(value, dict | list | tuple) and len(value) <= _MAX_ITEMS:
        if isinstance(value, dict):
            return {printable(str(key)): _plain(item, depth - 1) for key, item in value.items()}
        return [_plain(item, depth - 1) for item in value]
    return printable(value[:200] if type(value) is str else reprlib.repr(value))
