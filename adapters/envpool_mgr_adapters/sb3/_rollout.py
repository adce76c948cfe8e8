"""Keeps invented steps out of what on-policy algorithms learn."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from envpool_mgr_adapters._patching import patch_method
from envpool_mgr_adapters.sb3._vec_env import is_invented

_METHODS = ("compute_returns_and_advantage", "_get_samples", "get", "reset")


def install() -> None:
    # Of all the methods that see a step's infos, sb3-contrib's algorithms inherit only this one.
    patch_method(OnPolicyAlgorithm, "_update_info_buffer", _note_step)


def _note_step(own: Callable[..., None], model: Any, infos: Any, dones: Any = None) -> None:
    own(model, infos, dones)
    if envs := [env for env, info in enumerate(infos) if is_invented(info)]:
        buffer = model.rollout_buffer
        if not isinstance(steps := buffer.get.__self__, _InventedSteps):
            steps = _InventedSteps(buffer)
        steps.mask[buffer.pos, envs] = True


class _InventedSteps:
    """Those of one rollout. Until the next, its methods take the place of the buffer's."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, self._own = buffer, type(buffer)
        self.mask = np.zeros((buffer.buffer_size, buffer.n_envs), bool)
        vars(buffer).update({name: getattr(self, name) for name in _METHODS})

    def compute_returns_and_advantage(self, *args: Any, **kwargs: Any) -> None:
        # Such a step's error is then zero, so nothing of it leaks into earlier advantages.
        self._buffer.rewards[self.mask] = self._buffer.values[self.mask]
        self._own.compute_returns_and_advantage(self._buffer, *args, **kwargs)

    def _get_samples(self, indices: Any, *args: Any, **kwargs: Any) -> Any:
        buffer, is_real = self._buffer, ~self.mask.T.ravel()[indices]
        if is_real.sum() < min(2, len(indices)):  # too few to normalise their advantages
            return None
        if not hasattr(buffer, "hidden_states_pi"):
            return self._own._get_samples(buffer, indices[is_real], *args, **kwargs)
        # A recurrent buffer needs whole sequences, and has a mask for their padding.
        batch = self._own._get_samples(buffer, indices, *args, **kwargs)
        return batch._replace(mask=buffer.pad_and_flatten(is_real.astype(np.float32)))

    def get(self, batch_size: int | None = None) -> Iterator[Any]:
        return (batch for batch in self._own.get(self._buffer, batch_size) if batch is not None)

    def reset(self) -> None:
        for name in _METHODS:
            delattr(self._buffer, name)
        self._buffer.reset()
