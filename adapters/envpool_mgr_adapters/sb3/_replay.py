"""Keeps invented transitions out of replay buffers.

A buffer cannot leave a gap, so the real transition before an invented one is stored a second time,
and n-step returns stop there. With `optimize_memory_usage` that row is never sampled. In a
`HerReplayBuffer` the episode ends one step earlier, so the invented step is never taken for a goal.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.her import HerReplayBuffer

from envpool_mgr_adapters._patching import patch_method
from envpool_mgr_adapters.sb3._vec_env import is_invented

_COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def install() -> None:
    patch_method(OffPolicyAlgorithm, "_store_transition", _store)
    patch_method(ReplayBuffer, "_get_samples", _get_real_samples)


def _store(
    own: Callable[..., None],
    model: OffPolicyAlgorithm,
    replay_buffer: Any,
    buffer_action: Any,
    new_obs: Any,
    reward: Any,
    dones: Any,
    infos: list[dict[str, Any]],
) -> None:
    """The buffer is clean after every step, even if `learn` raises."""
    buffer = replay_buffer
    row = getattr(buffer, "pos", 0)
    own(model, buffer, buffer_action, new_obs, reward, dones, infos)
    # The rows that have had a fault. A set, so that a saved buffer loads without this package.
    faulted: set[int] = getattr(buffer, "faulted_rows", set())
    if row in faulted:
        faulted.remove(row)
        if not buffer.handle_timeout_termination:  # nobody else clears what `_cut_off` has set
            buffer.timeouts[row] = 0
    if not (cells := [(row, env) for env, info in enumerate(infos) if is_invented(info)]):
        return
    if isinstance(buffer, HerReplayBuffer):
        _shorten_episodes(buffer, cells)
    elif buffer.optimize_memory_usage:
        buffer.faulted_rows = faulted | {row}
    else:
        _overwrite(buffer, cells)
        buffer.faulted_rows = faulted | {row, (row - 1) % buffer.buffer_size}


def _get_real_samples(
    own: Callable[..., Any], buffer: Any, batch_inds: Any, *args: Any, **kwargs: Any
) -> Any:
    """With `optimize_memory_usage` neighbours share an observation, so none can be overwritten."""
    faulted = list(getattr(buffer, "faulted_rows", ())) if buffer.optimize_memory_usage else []
    if faulted and (redrawn := np.isin(batch_inds, faulted)).any():
        real = np.setdiff1d(np.arange(buffer.size()), [*faulted, buffer.pos], assume_unique=True)
        if len(real):
            batch_inds[redrawn] = np.random.choice(real, redrawn.sum())
    return own(buffer, batch_inds, *args, **kwargs)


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
