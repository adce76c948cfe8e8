"""Stacks observations as Gymnasium's `concatenate` does, with one copy into new arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

Stack = Callable[[Sequence[Any]], Any]


def compile_stack(space: Space[Any]) -> Stack:
    if type(space) in (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete):
        dtype = space.dtype
        return lambda items: np.array(items, dtype)
    if type(space) is spaces.Dict:
        keyed = [(key, compile_stack(part)) for key, part in space.items()]
        return lambda items: {key: stack([item[key] for item in items]) for key, stack in keyed}
    if type(space) is spaces.Tuple:
        parts = list(enumerate(map(compile_stack, space.spaces)))
        return lambda items: tuple(stack([item[at] for item in items]) for at, stack in parts)
    return lambda items: concatenate(
        space, copy.deepcopy(items), create_empty_array(space, len(items))
    )
