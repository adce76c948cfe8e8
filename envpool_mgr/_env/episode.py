"""What a wrapper keeps from one episode to the next: their count, budget and seeds."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from envpool_mgr._env.faults import Fault
from envpool_mgr._env.giving_up import FaultBudget
from envpool_mgr._env.progress import Progress
from envpool_mgr._env.recording import Recording, copy_of
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._observe.counts import Counts

# By these keys of an info, monitors and trainers know a whole episode.
_OF_ENDINGS = ("episode", "terminal_observation", "TimeLimit.truncated")


class Episodes:
    """Those of one wrapper.

    Attributes:
        number: How many have begun.
        recording: Of the latest, until the next reset begins.
        last_cut: Its fault, with the last observation and info, if one has cut it.
        cut_by: The same, until a step reports them.
    """

    def __init__(self, plan: EnvPlan, counts: Counts) -> None:
        self._name, self._enough_steps, self._counts = plan.name, plan.enough_steps, counts
        self.number = self._steps_before = 0
        self.recording: Recording | None = None
        self.cut_by: tuple[Fault, Any, Any] | None = None
        self.last_cut: tuple[Fault, Any, Any] | None = None
        self._earlier_info: dict[str, Any] = {}
        self._budget = FaultBudget(plan.fault_budget, plan.fault_window)

    @property
    def steps(self) -> int:
        """How many of the latest one have succeeded."""
        return self._counts.steps - self._steps_before

    def begin(self, recording: Recording) -> None:
        self.number, self.recording = self.number + 1, recording

    def go_on_from(self, progress: Progress) -> None:
        self.number, self.recording, cut = progress.episodes, progress.recording, progress.cut
        self._steps_before = self._counts.steps - progress.steps
        self.last_cut = cut[:3] if cut else None
        self.cut_by = self.last_cut if cut and cut[3] else None

    def cut(self, fault: Fault, observation: Any, info: Any) -> None:
        """If no step of this episode has worked, the info gets the keys of an earlier one's too."""
        info = (
            {**(self._earlier_info if not self.steps else {}), **info} if type(info) is dict else {}
        )
        self._earlier_info = info = {key: info[key] for key in info if key not in _OF_ENDINGS}
        self.last_cut = self.cut_by = fault, observation, copy_of(info)

    def take_cut(self) -> tuple[Fault, Any, Any] | None:
        cut_by, self.cut_by = self.cut_by, None
        return cut_by

    def learn_outcome(self, fault: Fault) -> None:
        """After the attempt to resume the latest."""
        assert self.cut_by is not None
        self.last_cut = self.cut_by = None if fault.resumed else (fault, *self.cut_by[1:])

    def end(self, last_info: Callable[[], Any] | None) -> bool:
        """Returns whether the latest has worked. `last_info` is None unless it was running."""
        worked = last_info is not None and self.steps > 0
        if worked and last_info is not None and not self._earlier_info:
            self._earlier_info = info if type(info := last_info()) is dict else {}
        if worked or self.last_cut:
            self._budget.record(is_cut=bool(self.last_cut) and self.steps < self._enough_steps)
        self._steps_before = self._counts.steps
        self.last_cut = self.cut_by = self.recording = None
        return worked

    def check_budget(self, last: Fault | None) -> None:
        self._budget.check(self._name, last)


def derived_seed(root: int, key: tuple[int, ...]) -> int:
    sequence = np.random.SeedSequence(root, spawn_key=key)
    return int(sequence.generate_state(1)[0]) >> 1  # simulators take 31 bits


class Seeds:
    """Seeds of our own making. They follow from the last one that the caller gave, if any."""

    def __init__(self) -> None:
        self._root, self._resets, self.is_given = random.SystemRandom().getrandbits(63), 0, False

    @property
    def position(self) -> tuple[int, int, bool]:
        return self._root, self._resets, self.is_given

    def go_to(self, position: tuple[int, int, bool]) -> None:
        self._root, self._resets, self.is_given = position

    def next_reset(self, seed: int | None) -> None:
        if seed is None:
            self._resets += 1
        else:
            self._root, self._resets, self.is_given = seed, 0, True

    def derive(self, attempt: int) -> int:
        return derived_seed(self._root, (self._resets, attempt))

    def rng(self) -> random.Random:
        """For choices of our own that show in a run, such as when an env is recycled."""
        return random.Random(self.derive(0))
