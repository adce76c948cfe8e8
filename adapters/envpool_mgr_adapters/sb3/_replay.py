"""Keeps invented transitions out of replay buffers."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
from stable_baselines3.her import HerReplayBuffer

from envpool_mgr import ConfigError, InstanceLost
from envpool_mgr_adapters.sb3._vec_env import is_invented

_COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
_SAMPLE_TRIES = 3


def guard_buffer(buffer: Any) -> None:
    """From now on the buffer is clean after every `add`, even if `learn` raises."""
    if isinstance(buffer, HerReplayBuffer):
        vars(buffer).update(add=_Add(buffer), sample=_Sample(buffer))
    elif buffer.handle_timeout_termination:
        buffer.add = _Add(buffer)
    else:
        raise ConfigError("FaultCallback cannot mend a buffer without handle_timeout_termination.")


class _Method:
    """Stands in for the buffer's method of that `name`."""

    name: str

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self._own = functools.partial(getattr(type(buffer), self.name), buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved buffer loads without this package."""
        return functools.partial, (self._own.func, self._buffer)


class _Add(_Method):
    name = "add"

    def __call__(self, *transition: Any) -> None:
        buffer, row, infos = self._buffer, self._buffer.pos, transition[-1]
        self._own(*transition)
        mend = _shorten_episodes if isinstance(buffer, HerReplayBuffer) else _overwrite
        mend(buffer, [(row, env) for env, info in enumerate(infos) if is_invented(info)])


class _Sample(_Method):
    """HER calls the env's `compute_reward`, which may meet a fault, and is safe to call again."""

    name = "sample"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for _ in range(_SAMPLE_TRIES - 1):
            with contextlib.suppress(InstanceLost):
                return self._own(*args, **kwargs)
        return self._own(*args, **kwargs)


def _shorten_episodes(buffer: Any, cells: list[tuple[int, int]]) -> None:
    """HER takes transitions and goals only from within an episode's length."""
    for row, env in cells:
        length = buffer.ep_length[row, env] - 1
        rows = (buffer.ep_start[row, env] + np.arange(length)) % buffer.buffer_size
        buffer.ep_length[rows, env], buffer.ep_length[row, env] = length, 0
        if length > 0 and buffer.handle_timeout_termination:
            _cut_off(buffer, (rows[-1], env))


def _overwrite(buffer: Any, cells: list[tuple[int, int]]) -> None:
    """A buffer has a place for every env at every step, so none can be left empty."""
    left = set(cells)
    for row, env in cells:
        if row or buffer.full:
            source = ((row - 1) % buffer.buffer_size, env)
            _cut_off(buffer, source)
        else:  # the very first row: it has no step before it
            real = ((r, e) for r in range(buffer.pos) for e in range(buffer.n_envs))
            if (found := next((cell for cell in real if cell not in left), None)) is None:
                buffer.pos = 0
                return
            source = found
        for name in _COLUMNS:
            column = getattr(buffer, name)
            for array in column.values() if isinstance(column, dict) else [column]:
                array[row, env] = array[source]
        _cut_off(buffer, (row, env))
        left.remove((row, env))


def _cut_off(buffer: Any, cell: tuple[int, int]) -> None:
    """Marks it as truncated, so that an n-step return goes no further."""
    if not buffer.dones[cell]:
        buffer.dones[cell] = buffer.timeouts[cell] = 1
