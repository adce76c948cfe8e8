"""Counts kept as plain numbers, cheap enough for the step path."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Literal, get_args

from envpool_mgr._observe.stalls import Caller, StallReport, Stalls

FaultKind = Literal["timeout", "crash", "disconnect", "stalled", "bad_data"]
FAULT_KINDS: tuple[FaultKind, ...] = get_args(FaultKind)
OUTCOMES = ("terminated", "truncated", "fault")
ResumeOutcome = Literal["resumed", "reproduced", "differed", "timeout", "failed", "skipped"]
OPERATIONS = ("step", "reset", "request")
BUCKETS = (1e-4, 5e-4, 0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


@dataclass(slots=True)
class Histogram:
    """`buckets[i]` counts durations up to `BUCKETS[i]` and over the bound before it."""

    buckets: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        self.buckets[bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds

    @property
    def median(self) -> float | None:
        """The bound of the bucket that it lies in, if anything has been observed."""
        so_far = list(itertools.accumulate(self.buckets))
        return (*BUCKETS, math.inf)[bisect_left(so_far, so_far[-1] / 2)] if so_far[-1] else None

    def add(self, other: Histogram, sign: int = 1) -> None:
        self.buckets = [a + sign * b for a, b in zip(self.buckets, other.buckets, strict=True)]
        self.seconds += sign * other.seconds


@dataclass(slots=True)
class Counts:
    """What holders have done. One thread writes; any thread may add it to another."""

    steps: int = 0
    episodes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OUTCOMES, 0))
    faults: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FAULT_KINDS, 0))
    calls: dict[str, Histogram] = field(
        default_factory=lambda: {operation: Histogram() for operation in OPERATIONS}
    )
    resumes: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(get_args(ResumeOutcome), 0)
    )
    # Seconds: of the slowest step that has worked, and the deadline that a holder has told of last.
    slowest_step: float = 0.0
    step_deadline: float = 0.0

    def add(self, other: Counts, sign: int = 1) -> None:
        self.steps += sign * other.steps
        for name in ("episodes", "faults", "resumes"):
            for key, number in getattr(other, name).items():
                getattr(self, name)[key] += sign * number
        if sign > 0:
            self.slowest_step = max(self.slowest_step, other.slowest_step)
            self.step_deadline = other.step_deadline or self.step_deadline
        for operation, histogram in other.calls.items():
            self.calls[operation].add(histogram, sign)

    @property
    def usual_step(self) -> float:
        """Seconds within which half of the steps have ended."""
        return min(self.calls["step"].median or 0.0, self.slowest_step)

    def copy(self) -> Counts:
        copy = Counts()
        copy.add(self)
        return copy


class Tally:
    """A holder's counts and stalls, and how much of them has been handed on."""

    def __init__(self, caller: Caller | None = None, *, is_env: bool = False) -> None:
        self.counts, self.stalls, self.is_env = Counts(), Stalls(caller), is_env
        self._active_at = monotonic()
        self._handed_on = Counts()
        # How many calls are under way. It is sampled, which costs the step path nothing.
        self.in_flight: Callable[[], int] = lambda: 0

    def collect_into(self, total: Counts) -> bool:
        """Adds what is new to `total`, and says whether there was anything."""
        if self.counts == self._handed_on:
            return False
        now = self.counts.copy()
        total.add(now)
        total.add(self._handed_on, -1)
        self._handed_on, self._active_at = now, monotonic()
        return True

    def report_into(self, report: StallReport) -> None:
        report.stalls += self.stalls.standing()  # first, or one that ends meanwhile is in neither
        while self.stalls.unsent:
            report.spans.append(self.stalls.unsent.popleft())
        if self.is_env:
            report.active_at[self.stalls.holder] = self._active_at
