"""Keeps invented transitions from being learned."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from envpool_mgr import FAULT_KEY
from envpool_mgr_adapters.sb3._replay import guard_buffer
from envpool_mgr_adapters.sb3._vec_env import in_charge_of, is_invented


class FaultCallback(BaseCallback):
    """Pass it to `learn`. It logs `envpool/faults`, and keeps cut episodes out of `ep_rew_mean`.

    On-policy, an invented step is in no minibatch, and the step before it ends as if truncated.
    Off-policy, its place in the replay buffer goes to a copy of a real transition; with HER, it is
    never sampled, nor taken for a goal. It works on a `ResilientVecEnv`, and on `ResilientEnv`s.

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
        self._buffer = model.replay_buffer if self._is_off_policy else model.rollout_buffer
        if self._is_off_policy:
            guard_buffer(self._buffer)
        self._charge = contextlib.ExitStack()
        self._charge.enter_context(in_charge_of(self.training_env))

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
        self._charge.close()


def _leave_out(buffer: Any, cells: list[tuple[int, int]]) -> None:
    invented = [env * buffer.buffer_size + row for row, env in cells]

    def get_samples(indices: Any) -> Any:
        real = indices[~np.isin(indices, invented)]
        return type(buffer)._get_samples(buffer, real) if len(real) else None

    def get(batch_size: int | None = None) -> Iterator[Any]:
        return (batch for batch in type(buffer).get(buffer, batch_size) if batch is not None)

    buffer._get_samples, buffer.get = get_samples, get
