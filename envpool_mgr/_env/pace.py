"""Deadlines that are learned from the calls so far."""

from __future__ import annotations

from typing import NamedTuple

_MARGIN = 3.0
# The first watch of a late env on a pool. Each that ends with no answer makes the next longer.
WATCH_SECONDS = 3.0
_SLOWEST_HALF_LIFE, _DOUBT_HALF_LIFE = 3600.0, 600.0
# For each kind of call: its shortest deadline, and how many are seen before any is cut early.
_KINDS = {"step": (0.5, 50), "reset": (2.0, 3), "first reset": (5.0, 1), "build": (5.0, 1)}


class _Fading(NamedTuple):
    seconds: float
    since: float
    half_life: float

    def at(self, now: float) -> float:
        return float(self.seconds * 0.5 ** (max(now - self.since, 0.0) / self.half_life))


class Pace:
    """Of one kind of call, for all envs of one factory in a process. Any thread may use it."""

    def __init__(self, kind: str, most: float, *, is_learned: bool) -> None:
        least, self._samples = _KINDS[kind]
        self._least, self.most = least if is_learned else most, most
        self._slowest = _Fading(0.0, 0.0, _SLOWEST_HALF_LIFE)
        # How long an honest pause might be, for all that the watches so far have shown.
        self._doubt = _Fading(0.0, 0.0, _DOUBT_HALF_LIFE)
        self._could_not_watch = False

    def deadline(self, now: float, seen: int) -> float:
        if seen < self._samples:
            return self.most
        # Where nobody can watch in the background, the caller has to.
        grace = self.watch_seconds(now) if self._could_not_watch else 0.0
        return min(max(self._least, _MARGIN * self._slowest.at(now)) + grace, self.most)

    def took(self, seconds: float, now: float) -> None:
        if seconds > self._slowest.at(now):
            self._slowest = self._slowest._replace(seconds=seconds, since=now)

    def watch_seconds(self, now: float) -> float:
        return WATCH_SECONDS + self._doubt.at(now)

    def answered_late(self, seconds: float, now: float) -> None:
        self.took(seconds, now)
        self._doubt = self._doubt._replace(seconds=0.0)

    def stayed_silent(self, now: float, *, was_cut_short: bool) -> None:
        doubt = 1.5 * self._doubt.at(now) + 1
        self._doubt = self._doubt._replace(seconds=min(doubt, self.most), since=now)
        self._could_not_watch = was_cut_short
