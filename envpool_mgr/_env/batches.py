"""Batches observations as Gymnasium's `concatenate` does, but one by one, as they arrive."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


@dataclass(frozen=True, slots=True)
class Batcher:
    """`begin` gives a draft, `put(draft, index, observation)` copies to it, `end` finishes."""

    begin: Callable[[], Any]
    put: Callable[[Any, int, Any], None]
    end: Callable[[Any], Any]

    def stack(self, observations: Sequence[Any]) -> Any:
        draft = self.begin()
        for index, observation in enumerate(observations):
            self.put(draft, index, observation)
        return self.end(draft)


def batcher_for(space: Space[Any], size: int) -> Batcher:
    if type(space) in _ARRAYS:
        begin = functools.partial(np.empty, (size, *(space.shape or ())), space.dtype)
        return Batcher(begin, operator.setitem, lambda draft: draft)
    if type(space) is spaces.Dict:
        return _of_parts({key: batcher_for(part, size) for key, part in space.items()}, dict)
    if type(space) is spaces.Tuple:
        parts = {at: batcher_for(part, size) for at, part in enumerate(space.spaces)}
        return _of_parts(parts, lambda ended: tuple(ended.values()))
    return Batcher(
        lambda: [None] * size,
        lambda draft, index, value: operator.setitem(draft, index, copy.deepcopy(value)),
        lambda draft: concatenate(space, draft, create_empty_array(space, size)),
    )


def _of_parts(parts: dict[Any, Batcher], join: Callable[[dict[Any, Any]], Any]) -> Batcher:
    def put(draft: dict[Any, Any], index: int, value: Any) -> None:
        for key, part in parts.items():
            part.put(draft[key], index, value[key])

    return Batcher(
        lambda: {key: part.begin() for key, part in parts.items()},
        put,
        lambda draft: join({key: part.end(draft[key]) for key, part in parts.items()}),
    )
