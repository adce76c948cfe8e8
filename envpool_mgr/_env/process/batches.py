"""Batches observations as Gymnasium's `concatenate` does, but one by one, as they arrive."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from envpool_mgr._errors import ConfigError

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


def batcher_for(space: Space[Any], size: int, where: str = "The observation") -> Batcher:
    if type(space) in _ARRAYS:
        begin = functools.partial(np.empty, (size, *(space.shape or ())), space.dtype)
        is_float = np.issubdtype(space.dtype, np.floating)
        put = operator.setitem if is_float else functools.partial(_put_exactly, where)
        return Batcher(begin, put, lambda draft: draft)
    if type(space) is spaces.Dict:
        return _of_parts(space.items(), size, where, dict)
    if type(space) is spaces.Tuple:
        return _of_parts(enumerate(space.spaces), size, where, lambda ended: tuple(ended.values()))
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


def _of_parts(items: Iterable[Any], size: int, where: str, join: Callable[[Any], Any]) -> Batcher:
    parts = {key: batcher_for(part, size, f"{where}[{key!r}]") for key, part in items}

    def put(draft: dict[Any, Any], index: int, value: Any) -> None:
        for key, part in parts.items():
            part.put(draft[key], index, value[key])

    return Batcher(
        lambda: {key: part.begin() for key, part in parts.items()},
        put,
        lambda draft: join({key: part.end(draft[key]) for key, part in parts.items()}),
    )
