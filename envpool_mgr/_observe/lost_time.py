"""Seconds for which callers have stood still. A second counts once, however many stood in it."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal, NamedTuple, get_args

# A second that is of several kinds, such as a wait in a replacement, goes to the first of them.
LostKind = Literal["wait", "hang", "replay", "replacement"]
LOST_KINDS: tuple[LostKind, ...] = get_args(LostKind)

_MOST_PERIODS = 16_384


class Span(NamedTuple):
    """Time that was lost."""

    kind: LostKind
    began: float
    ended: float


@dataclass(frozen=True)
class Stall:
    """A caller that stands still now. In a status, `since` is Unix time."""

    holder: str
    kind: LostKind
    since: float


class LostTime:
    """The union of spans, which may come in any order. One thread writes, and any may read."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(LOST_KINDS, 0.0)
        # In order, and apart. Those that ended by `_forgotten_until` have been dropped.
        self._periods: list[tuple[float, float]] = []
        self._forgotten_until = -math.inf

    def add(self, span: Span) -> None:
        periods, began, ended = self._periods, max(span.began, self._forgotten_until), span.ended
        if ended <= began:
            return
        first = bisect_left(periods, began, key=itemgetter(1))
        last = bisect_right(periods, ended, key=itemgetter(0))
        met = periods[first:last]
        known = sum(min(end, ended) - max(start, began) for start, end in met)
        whole = (min(began, met[0][0]), max(ended, met[-1][1])) if met else (began, ended)
        periods[first:last] = [whole]
        self._seconds[span.kind] += max(0.0, ended - began - known)
        if len(periods) > _MOST_PERIODS:
            self._forgotten_until = periods.pop(0)[1]

    def with_stalls(self, stalls: Iterable[Stall], now: float) -> LostTime:
        """As it would be if those ended now."""
        if not (stalls := sorted(stalls, key=lambda stall: LOST_KINDS.index(stall.kind))):
            return self
        copy = LostTime()
        copy._seconds = dict(self._seconds)  # first, so that an `add` meanwhile never counts twice
        copy._periods, copy._forgotten_until = list(self._periods), self._forgotten_until
        for stall in stalls:
            copy.add(Span(stall.kind, stall.since, now))
        return copy

    def by_kind(self) -> dict[LostKind, float]:
        return dict(self._seconds)

    @property
    def seconds(self) -> float:
        return sum(self._seconds.values())

    def periods_after(self, moment: float) -> list[tuple[float, float]]:
        """Those that have ended after it, whole."""
        return self._periods[bisect_right(self._periods, moment, key=itemgetter(1)) :]

    def seconds_after(self, moment: float) -> float:
        return sum(ended - max(began, moment) for began, ended in self.periods_after(moment))
