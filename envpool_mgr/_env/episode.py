"""The record of the running episode, and what a guard carries from one episode to the next."""

from __future__ import annotations

import copy
import random
from collections import deque
from typing import Any

import numpy as np

from envpool_mgr._env.faults import Fault
from envpool_mgr._env.recording import Recording, Start
from envpool_mgr._errors import FaultBudgetExceeded

_RECENT_ACTIONS = 10
_UNCHANGING = frozenset([int, float, bool, str, bytes, np.int64, np.int32, np.float32, np.float64])


def snapshot(value: Any) -> Any:
    """`value` as it is now, whatever the caller does to it later."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind in _UNCHANGING:
        return value
    try:
        if kind is dict:  # deepcopy would take as long as a quick env's whole step
            return {key: snapshot(item) for key, item in value.items()}
        return copy.deepcopy(value)
    except Exception:  # it cannot be copied, which must not cost the step
        return value


class Episode:
    """One record serves each episode in turn.

    Attributes:
        number: How many episodes have begun.
        steps: How many steps of this one have succeeded.
        seed: The last seed that the present env was given.
        cut_by: The fault that has cut it, and the last observation, until a step reports them.
        recording: What is needed to run it again.
        next_start: What the env has been told, for the recording of its next reset.
    """

    def __init__(self, fault_budget: float | None, fault_window: int, *, resumes: bool) -> None:
        self.number = self.steps = 0
        self.is_running = self._has_faulted = False
        self.seed: int | None = None
        self.seeds = Seeds(random.SystemRandom().getrandbits(63) if resumes else None)
        self.next_start = Start({}, [], None)
        self.recording = Recording(None, None, self.next_start)
        self.actions: deque[Any] = deque(maxlen=_RECENT_ACTIONS)
        self.cut_by: tuple[Fault, Any] | None = None
        self._budget = FaultBudget("episodes", fault_budget, fault_window)
        self._reset_budget = FaultBudget("resets", fault_budget, fault_window)

    @property
    def is_over_budget(self) -> bool:
        return self._budget.is_used_up

    def begin(self, *, after_fault: bool) -> None:
        self._reset_budget.record(faulted=after_fault)
        self.number += 1
        self.is_running = True

    def cut(self, fault: Fault, observation: Any) -> None:
        self._budget.record(faulted=True)
        self.is_running, self._has_faulted, self.cut_by = False, True, (fault, observation)

    def learn_outcome(self, fault: Fault) -> None:
        """After the attempt to resume it."""
        assert self.cut_by is not None
        self.is_running = fault.resumed
        self.cut_by = None if fault.resumed else (fault, self.cut_by[1])
        self.seed = self.recording.seed

    def end(self) -> bool:
        """Returns whether it has worked."""
        if (worked := self.is_running and self.steps > 0) and not self._has_faulted:
            self._budget.record(faulted=False)
        self.is_running, self._has_faulted, self.cut_by, self.steps = False, False, None, 0
        self.actions.clear()
        return worked

    def check_budgets(self, name: str, last: Fault | None) -> None:
        self._budget.check(name, last)
        self._reset_budget.check(name, last)


def derived_seed(root: int, key: tuple[int, ...]) -> int:
    sequence = np.random.SeedSequence(root, spawn_key=key)
    return int(sequence.generate_state(1)[0]) >> 1  # simulators take 31 bits


class Seeds:
    """Seeds for replacement envs, which follow from the last seed that the caller gave."""

    def __init__(self, root: int | None) -> None:
        self._root = root
        self._resets = 0

    def next_reset(self, seed: int | None) -> None:
        if seed is None:
            self._resets += 1
        else:
            self._root, self._resets = seed, 0

    def derive(self, attempt: int) -> int | None:
        """A seed for this reset, or None if the run is unseeded."""
        return None if self._root is None else derived_seed(self._root, (self._resets, attempt))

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

    @property
    def is_used_up(self) -> bool:
        return self._share is not None and self._faulted > self._share * self._window + 1e-9

    def check(self, name: str, last: Fault | None) -> None:
        if self.is_used_up:
            raise FaultBudgetExceeded(
                f"{self._faulted} of the last {len(self._recent)} {self._things} of {name!r} "
                f"faulted, more than fault_budget={self._share:g} of fault_window={self._window}. "
                f"Last fault: {last}."
            )
