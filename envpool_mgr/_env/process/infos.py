"""Batches infos as Gymnasium's vector envs do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

_PLAIN = frozenset([int, float, bool, np.float32, np.float64, np.int32, np.int64])


def batch_plain(infos: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """A short cut for the usual case, in which all have numbers under the same keys. Or None."""
    first, batched = infos[0], {}
    keys = first.keys()
    for info in infos:
        if info.keys() != keys:
            return None
    mask = np.array([True] * len(infos))
    for key, value in first.items():
        column = [info[key] for info in infos]
        if not _PLAIN.issuperset(map(type, column)) or key == "final_obs":
            return None
        batched[key], batched[f"_{key}"] = np.array(column, type(value)), mask.copy()
    return batched


def rows_of(batched: dict[str, Any], indices: Any) -> dict[str, Any]:
    return {
        key: rows_of(value, indices) if isinstance(value, dict) else value[indices]
        for key, value in batched.items()
    }
