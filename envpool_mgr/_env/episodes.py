"""What a wrapper remembers across episodes: their seeds, and how many of them faulted."""

from __future__ import annotations

import random
from collections import deque

import numpy as np

from envpool_mgr._env.faults import Fault
from envpool_mgr._errors import FaultBudgetExceeded


class Seeds:
    """Seeds for replacement envs, which follow from the last seed that the caller gave."""

    def __init__(self) -> None:
        self._root: int | None = None
        self._resets = 0

    def next_reset(self, seed: int | None) -> None:
        if seed is None:
            self._resets += 1
        else:
            self._root, self._resets = seed, 0

    def derive(self, attempt: int) -> int | None:
        """A seed for this reset, or None if the run is unseeded."""
        if self._root is None:
            return None
        sequence = np.random.SeedSequence(self._root, spawn_key=(self._resets, attempt))
        return int(sequence.generate_state(1)[0]) >> 1  # simulators take 31 bits

    def rng(self) -> random.Random:
        """For choices of our own that show in a run, such as when an env is recycled."""
        return random.Random(self.derive(0))


class FaultBudget:
    """How many of the recent episodes, or resets, may fault."""

    def __init__(self, things: str, share: float | None, window: int) -> None:
        self._things = things
        self._share = share
        self._window = window
        self._recent: deque[bool] = deque()
        self._faulted = 0

    def record(self, *, faulted: bool) -> None:
        self._recent.append(faulted)
        self._faulted += faulted
        if len(self._recent) > self._window:
            self._faulted -= self._recent.popleft()

    def check(self, name: str, last: Fault | None) -> None:
        if self._share is not None and self._faulted > self._share * self._window + 1e-9:
            raise FaultBudgetExceeded(
                f"{self._faulted} of the last {len(self._recent)} {self._things} of {name!r} "
                f"faulted, more than fault_budget={self._share:g} of fault_window={self._window}. "
                f"Last fault: {last}."
            )
