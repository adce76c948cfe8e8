"""Batches observations as Gymnasium's `concatenate` does, but one by one, as they arrive."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from envpool_mgr._env.process.frames import Frames
from envpool_mgr._env.process.shared_values import LARGE_BYTES, Path
from envpool_mgr._errors import ConfigError

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


@dataclass(frozen=True, slots=True)
class Batcher:
    """`begin` gives a draft, `put(draft, index, observation)` copies to it, `end` finishes."""

    begin: Callable[[], Any]
    put: Callable[[Any, int, Any], None]
    end: Callable[[Any], Any]
    # If a draft that is begun inside `frames.written_by` gets its large arrays from there.
    frames: Frames | None = None

    def stack(self, observations: Sequence[Any]) -> Any:
        draft = self.begin()
        for index, observation in enumerate(observations):
            self.put(draft, index, observation)
        return self.end(draft)


def batcher_for(space: Space[Any], size: int, *, shares_frames: bool = False) -> Batcher:
    frames = Frames(size) if shares_frames else None
    batcher = _batcher(space, size, (), frames)
    return replace(batcher, frames=frames) if frames and frames.layout else batcher


def _batcher(space: Space[Any], size: int, path: Path, frames: Frames | None) -> Batcher:
    if type(space) in _ARRAYS:
        shape, dtype = space.shape or (), np.dtype(space.dtype)
        where = "The observation" + "".join(f"[{key!r}]" for key in path)
        begin = functools.partial(np.empty, (size, *shape), dtype)
        is_float = np.issubdtype(dtype, np.floating)
        put = operator.setitem if is_float else functools.partial(_put_exactly, where)
        copying = Batcher(begin, put, lambda draft: draft)
        if frames is None or math.prod(shape) * dtype.itemsize < LARGE_BYTES:
            return copying
        frames.add(in_step := (0, *path), shape, dtype)
        return _of_frames(copying, frames, in_step)
    if type(space) is spaces.Dict:
        return _of_parts(space.items(), size, path, frames, dict)
    if type(space) is spaces.Tuple:
        return _of_parts(enumerate(space), size, path, frames, lambda ended: tuple(ended.values()))
    return Batcher(
        lambda: [None] * size,
        lambda draft, index, value: operator.setitem(draft, index, copy.deepcopy(value)),
        lambda draft: concatenate(space, draft, create_empty_array(space, size)),
    )


def _put_exactly(where: str, draft: np.ndarray[Any, Any], index: int, value: Any) -> None:
    draft[index] = value
    is_alike = type(value) is int or getattr(value, "dtype", None) == draft.dtype
    if not is_alike and not np.array_equal(draft[index], value):
        raise ConfigError(
            f"{where} of env {index} has dtype {np.asarray(value).dtype}, and would change in a "
            f"batch of its space's dtype, {draft.dtype}. Mend the space, or convert it in the env."
        )


def _of_frames(copying: Batcher, frames: Frames, path: Path) -> Batcher:
    """Its draft in a slot is that slot, with the rows that no env has written there."""

    def begin() -> Any:
        return copying.begin() if frames.slot is None else (frames.slot, {})

    def put(draft: Any, index: int, value: Any) -> None:
        if type(draft) is not tuple:
            copying.put(draft, index, value)
        elif value is not draft[0].rows[index].arrays[path]:
            draft[1][index] = value

    def end(draft: Any) -> Any:
        if type(draft) is not tuple:
            return draft
        batch = draft[0].lend(path)
        for index, value in draft[1].items():  # into private pages, which no late env can reach
            copying.put(batch, index, value)
        return batch

    return Batcher(begin, put, end)


def _of_parts(
    items: Iterable[Any], size: int, path: Path, frames: Frames | None, join: Callable[[Any], Any]
) -> Batcher:
    parts = {key: _batcher(part, size, (*path, key), frames) for key, part in items}

    def put(draft: dict[Any, Any], index: int, value: Any) -> None:
        for key, part in parts.items():
            part.put(draft[key], index, value[key])

    return Batcher(
        lambda: {key: part.begin() for key, part in parts.items()},
        put,
        lambda draft: join({key: part.end(draft[key]) for key, part in parts.items()}),
    )
