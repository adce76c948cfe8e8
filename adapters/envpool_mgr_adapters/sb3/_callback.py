"""Keeps invented transitions from being learned."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.her import HerReplayBuffer

from envpool_mgr import FAULT_KEY, ConfigError
from envpool_mgr_adapters.sb3._vec_env import ResilientVecEnv, is_invented

_COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


class FaultCallback(BaseCallback):
    """Pass it to `learn`. It logs `envpool/faults`, and keeps cut episodes out of `ep_rew_mean`.

    On-policy, an invented step is in no minibatch, and the step before it ends as if truncated.
    Off-policy, its place in the replay buffer goes to a copy of a real transition.

    Attributes:
        faults: How many steps have met a fault.
    """

    def __init__(self) -> None:
        super().__init__()
        self.faults = 0
        # The row and the env of each invented step of this rollout.
        self._cells: list[tuple[int, int]] = []

    def _on_training_start(self) -> None:
        model: Any = self.model
        self._is_off_policy = isinstance(model, OffPolicyAlgorithm)
        self._buffer = buffer = model.replay_buffer if self._is_off_policy else model.rollout_buffer
        if self._is_off_policy and (
            isinstance(buffer, HerReplayBuffer) or not buffer.handle_timeout_termination
        ):
            raise ConfigError(
                "FaultCallback cannot mend a HerReplayBuffer, or one without "
                "handle_timeout_termination."
            )
        if self._is_off_policy:
            buffer.add = _MendingAdd(buffer)
        self._tell_env(True)

    def _on_rollout_start(self) -> None:
        self._cells.clear()

    def _on_step(self) -> bool:
        for env, info in enumerate(self.locals["infos"]):
            self.faults += FAULT_KEY in info
            if not is_invented(info):
                continue
            info.pop("episode", None)
            if not self._is_off_policy:
                self._cells.append((self._buffer.pos, env))
                # Its error is then zero, so nothing leaks back into earlier advantages.
                del info["terminal_observation"]
                self.locals["rewards"][env] = self.locals["values"][env].item()
        return True

    def _on_rollout_end(self) -> None:
        self.logger.record("envpool/faults", self.faults)
        if type(self._buffer) in (RolloutBuffer, DictRolloutBuffer):  # others need sequences
            _leave_out(self._buffer, self._cells)

    def _on_training_end(self) -> None:
        self._tell_env(False)

    def _tell_env(self, is_there: bool) -> None:
        if isinstance(env := self.training_env.unwrapped, ResilientVecEnv):
            env.has_fault_callback = is_there


def _leave_out(buffer: Any, cells: list[tuple[int, int]]) -> None:
    invented = [env * buffer.buffer_size + row for row, env in cells]

    def get_samples(indices: Any) -> Any:
        real = indices[~np.isin(indices, invented)]
        return type(buffer)._get_samples(buffer, real) if len(real) else None

    def get(batch_size: int | None = None) -> Iterator[Any]:
        return (batch for batch in type(buffer).get(buffer, batch_size) if batch is not None)

    buffer._get_samples, buffer.get = get_samples, get


class _MendingAdd:
    """A replay buffer's `add`, after which it is clean even if it is saved, or `learn` raises."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def __call__(self, *transition: Any) -> None:
        buffer, row, infos = self._buffer, self._buffer.pos, transition[-1]
        type(buffer).add(buffer, *transition)
        _overwrite(buffer, [(row, env) for env, info in enumerate(infos) if is_invented(info)])

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved buffer loads without this package."""
        return functools.partial, (type(self._buffer).add, self._buffer)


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
