"""Deadlines that are learned from the calls so far.

A slow call counts half as much after each hour, so that one bad minute does not loosen a deadline
for good. A reset that a learned deadline has cut is tried again with all of its time, so it costs
no episode. Without isolation no call can be cut, so nothing is learned, and a client that takes its
time-outs from the wrapper is given the full time.
"""

from __future__ import annotations

from collections import Counter
from typing import Literal, NamedTuple

from envpool_mgr._env.hangs import Hangs
from envpool_mgr._observe.counts import Counts

Learning = Literal["never", "after a hang", "always"]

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

    def __init__(self, kind: str, most: float, learning: Learning) -> None:
        least, self._samples = _KINDS[kind]
        self._least, self.most, self.learning = (
            most if learning == "never" else least,
            most,
            learning,
        )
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

    def answered_late(self) -> None:
        self._doubt = self._doubt._replace(seconds=0.0)

    def stayed_silent(self, now: float, *, was_cut_short: bool) -> None:
        doubt = 1.5 * self._doubt.at(now) + 1
        self._doubt = self._doubt._replace(seconds=min(doubt, self.most), since=now)
        self._could_not_watch = was_cut_short


class Deadline(NamedTuple):
    """Of one call. `kind` is None unless it may be a learned one."""

    sent_at: float
    seconds: float
    kind: str | None = None

    @property
    def at(self) -> float:
        return self.sent_at + self.seconds


class Timing:
    """What one wrapper has seen of its factory's paces."""

    def __init__(self, paces: dict[str, Pace], counts: Counts) -> None:
        self._paces, self._counts, self._seen = paces, counts, Counter[str]()
        # The kind of reset or build that a learned deadline has cut. None is cut until one works.
        self._cut_early: str | None = None
        self._is_learning = True

    def deadline(self, kind: str, now: float) -> Deadline:
        seen = self._counts.steps if kind == "step" else self._seen[kind] * (not self._cut_early)
        return Deadline(now, self._paces[kind].deadline(now, seen), kind)

    def settled(self, deadline: Deadline, hangs: Hangs) -> Deadline:
        """A learned deadline in the light of all that is known of hangs. It may be longer."""
        kind = deadline.kind
        assert kind is not None
        pace, least = self._paces[kind], _MARGIN * hangs.honest_pause * (kind == "step")
        is_learned = pace.learning == "always" or hangs.are_proved
        seconds = min(max(deadline.seconds, least), pace.most) if is_learned else pace.most
        return deadline._replace(seconds=seconds)

    def is_early(self, deadline: Deadline) -> bool:
        return deadline.kind is not None and deadline.seconds < self._paces[deadline.kind].most

    def set_learning(self, is_learning: bool) -> None:
        """An answer that has lain waiting for the caller says nothing of its env's pace."""
        self._is_learning = is_learning

    def met(self, deadline: Deadline, now: float) -> None:
        if (kind := deadline.kind) is not None and self._is_learning:
            self._seen[kind] += 1
            self._paces[kind].took(now - deadline.sent_at, now)
            if self._cut_early and kind != "build":  # a replacement has done what was cut
                self._paces[self._cut_early].took(now - deadline.sent_at, now)
                self._cut_early = None

    def missed(self, deadline: Deadline) -> bool:
        """Returns whether it was a learned one, so that the env may only be slow."""
        if (is_hasty := self.is_early(deadline)) and deadline.kind != "step":
            self._cut_early = deadline.kind
        return is_hasty
