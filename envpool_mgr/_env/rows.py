"""Splits, joins and mends what a vector env gives, which has a row for each of its envs.

Nothing is changed in place, and each array keeps its library and its device.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envpool_mgr._env.faults import FAULT_KEY

Mask = np.ndarray[Any, np.dtype[np.bool_]]
Info = dict[str, Any]

# By these keys of an info, monitors and trainers know the end of a whole episode.
_OF_ENDINGS = ("episode", "final_obs", "final_info")


def map_arrays(space: Space[Any], function: Callable[..., Any], *batches: Any) -> Any:
    """Calls `function` with each array of the batches. `space` is that of one row."""
    if isinstance(space, spaces.Dict):
        parts = space.items()
        return {key: map_arrays(part, function, *(b[key] for b in batches)) for key, part in parts}
    if isinstance(space, spaces.Tuple):
        zipped = zip(space, *batches, strict=True)
        return tuple(map_arrays(part, function, *items) for part, *items in zipped)
    return function(*batches)


def as_numpy(array: Any) -> np.ndarray[Any, Any]:
    if type(array) is np.ndarray:
        return array
    if isinstance(array, tuple):  # as for a space of text
        return np.fromiter(array, object, len(array))
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def like(example: Any, array: np.ndarray[Any, Any]) -> Any:
    """`array` as one of the same library as `example`."""
    if type(example) is np.ndarray:
        return array
    if isinstance(example, tuple | list):
        return type(example)(array)
    if hasattr(example, "detach"):
        return sys.modules["torch"].as_tensor(array, device=example.device)
    return example.__array_namespace__().asarray(array, device=example.device)


def copy_of(array: Any) -> Any:
    if type(array) is np.ndarray:
        return array.copy("K")
    return array.detach().clone() if hasattr(array, "detach") else copy.deepcopy(array)


def blank(example: Any, size: int) -> Any:
    """So many rows of zeros, or of None."""
    array = as_numpy(example)
    filler = None if array.dtype == object else 0
    return like(example, np.full((size, *array.shape[1:]), filler, array.dtype))


def filled(mask: Mask, array: Any, value: Any) -> Any:
    mended = as_numpy(array).copy()
    mended[mask] = value
    return like(array, mended)


def join(*arrays: Any) -> Any:
    return like(arrays[0], np.concatenate(_alike(arrays)))


def with_rows(mask: Mask, array: Any, other: Any) -> Any:
    """`array` with those rows from `other`, which has either all rows or just those."""
    mended, rows = _alike([array, other])
    mended = mended.copy()
    mended[mask] = rows[mask] if len(rows) == len(mask) else rows
    return like(array, mended)


def pick(space: Space[Any], batch: Any, index: Any) -> Any:
    return map_arrays(space, operator.itemgetter(index), batch)


def first_array(space: Space[Any], batch: Any) -> Any:
    arrays: list[Any] = []
    map_arrays(space, arrays.append, batch)
    return arrays[0]


def count(space: Space[Any], batch: Any) -> int:
    return len(first_array(space, batch))


def has_rows(value: Any, *sizes: int) -> bool:
    """An info may also hold what concerns the whole batch."""
    shape: Sequence[int] = getattr(value, "shape", ())
    return len(shape) > 0 and shape[0] in sizes


def join_infos(infos: Sequence[Info], sizes: Sequence[int]) -> Info:
    """Of a value that has no rows, the first counts."""
    joined = {}
    for key in dict.fromkeys(itertools.chain(*infos)):
        first, size = next((i[key], n) for i, n in zip(infos, sizes, strict=True) if key in i)
        if isinstance(first, Mapping):
            first = join_infos([info.get(key, {}) for info in infos], sizes)
        elif has_rows(first, size):
            pairs = zip(infos, sizes, strict=True)
            parts = [info[key] if key in info else blank(first, n) for info, n in pairs]
            if key == "env_id":  # EnvPool and ale-py number their rows
                starts = itertools.accumulate(sizes, initial=0)
                parts = [part + start for part, start in zip(parts, starts, strict=False)]
            first = join(*parts)
        joined[key] = first
    return joined


def with_info_rows(mask: Mask, info: Info, other: Info) -> Info:
    """As `with_rows`. A key that is then left with no row is gone."""
    mended = {}
    for key, value in {**other, **info}.items():
        if isinstance(value, Mapping):
            value = with_info_rows(mask, info.get(key, {}), other.get(key, {}))
        elif has_rows(value, len(mask), int(mask.sum())):
            nothing = blank(value, len(mask))
            value = with_rows(mask, info.get(key, nothing), other.get(key, nothing))
        mended[key] = value
    empty = [key for key in mended if f"_{key}" in mended and not mended[f"_{key}"].any()]
    gone = {*empty, *(f"_{key}" for key in empty)}
    return {key: value for key, value in mended.items() if key not in gone}


def without_endings(mask: Mask, info: Info) -> Info:
    endings = {key: info[key] for key in info if str(key).removeprefix("_") in _OF_ENDINGS}
    rest = {key: info[key] for key in info if key not in endings}
    return rest if mask.all() else rest | with_info_rows(mask, endings, {})


def marks(mask: Mask, kind: str) -> Info:
    """What tells of the rows whose step is invented."""
    return {FAULT_KEY: filled(mask, np.full(len(mask), None), kind), f"_{FAULT_KEY}": mask.copy()}


def with_final_marks(mask: Mask, info: Info, kind: str, space: Space[Any], last: Any) -> Info:
    """Likewise for `SameStep` autoreset, with the `last` good observations."""
    finals = np.full(len(mask), None)
    for row in np.flatnonzero(mask):
        finals[row] = pick(space, last, row)
    ours: Info = {"final_obs": finals, "final_info": marks(mask, kind)}
    ours |= {"_final_obs": mask, "_final_info": mask}
    return info | with_info_rows(mask, {key: info[key] for key in ours if key in info}, ours)


def is_stacked(space: Space[Any], finals: Any, observations: Any) -> bool:
    """Whether `final_obs` is a batch, as ale-py has it. Gymnasium has an object for each row."""
    shapes = functools.partial(map_arrays, space, lambda array: tuple(array.shape))
    try:
        is_numeric = bool(first_array(space, finals).dtype != object)
        return is_numeric and bool(shapes(finals) == shapes(observations))
    except (AttributeError, LookupError, TypeError, ValueError):
        return False


def with_finals_by_row(space: Space[Any], info: Info, observations: Any) -> Info:
    if not is_stacked(space, finals := info.get("final_obs"), observations):
        return info
    each = [pick(space, finals, row) for row in range(count(space, finals))]
    return info | {"final_obs": np.fromiter(each, object, len(each))}


def stacked(space: Space[Any], finals: Any, observations: Any) -> Any:
    """The other way. A row that has no final observation gets its present one."""
    each = [pick(space, observations, n) if row is None else row for n, row in enumerate(finals)]

    def stack(example: Any, *parts: Any) -> Any:
        return like(example, np.stack(list(map(as_numpy, parts))))

    return map_arrays(space, stack, observations, *each)


def _alike(values: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
    """One of them may have an object for each row, where the others have more dimensions."""
    arrays = list(map(as_numpy, values))
    if len({array.ndim for array in arrays}) > 1:
        return [np.fromiter(array, object, len(array)) for array in arrays]
    return arrays
