"""The time that a trainer has lost to its envs, for its own log."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from envpool_mgr._for_adapters import LostTime, Span

# When an env's caller began and ended to stand still, in Unix time.
Period = tuple[float, float]


class TimeLost:
    """A second counts once, however many envs or workers stood still in it."""

    def __init__(self) -> None:
        self._lost, self._asked_at = LostTime(), time.time()

    @property
    def seconds(self) -> float:
        return self._lost.seconds

    def news(self, ask: Callable[[float], Iterable[Iterable[Period]]]) -> list[Period]:
        """What is new since the last call. `ask` gives each env's periods after a moment."""
        after, self._asked_at = self._asked_at, time.time()
        return [(max(began, after), ended) for periods in ask(after) for began, ended in periods]

    def add(self, periods: Iterable[Period]) -> None:
        for began, ended in periods:
            self._lost.add(Span("wait", began, ended))  # a log has no use for the kind
