"""A holder's account of when its caller stands still. Times are on the monotonic clock."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic, time

from envpool_mgr._observe.lost_time import LostKind, LostTime, Span, Stall

# To be handed a free instance can take this long on a busy machine, and is no wait.
_PROMPT_SECONDS = 0.1
_MOST_UNSENT = 4096


def is_overdue(seconds: float, usual: float) -> bool:
    """Whether a call that has had no answer for so long is shown as hung, until it answers."""
    return seconds > max(2.0, 3 * usual)


class Caller:
    """Whoever calls one wrapper, all envs of a vector env, or one client of a service.

    Attributes:
        held_from: Only time after this is lost. It is infinite while envs work on their own.
    """

    def __init__(self) -> None:
        self.lost, self.began = LostTime(), monotonic()
        self.held_from = -math.inf
        self._members: list[weakref.ref[Stalls]] = []

    def join(self, member: Stalls) -> int:
        """Returns its number, which is its env's in a vector env."""
        self._members.append(weakref.ref(member))
        return len(self._members) - 1

    def standing(self) -> list[Stall]:
        return [stall for member in self._alive() for stall in member.standing()]

    def unix_periods(self, after: float) -> list[tuple[float, float]]:
        """When it has stood still, from that moment on, in Unix time."""
        offset = time() - monotonic()
        periods = self.lost.periods_after(after - offset)
        return [(began + offset, ended + offset) for began, ended in periods]

    def wait(self, usual_seconds: float = 0.0) -> None:
        """It waits for its envs from now on, and would for so long without a fault too."""
        self.held_from = monotonic() + usual_seconds

    def go_on(self) -> bool:
        """It no longer waits for its envs, of which some may be in trouble. Says if it is late."""
        if is_late := monotonic() > self.held_from:
            for member in self._alive():
                for stall in member.standing():
                    if stall.kind != "hang":
                        member.add(stall.kind, stall.since)
        self.held_from = math.inf
        return is_late

    def _alive(self) -> list[Stalls]:
        return [member for each in tuple(self._members) if (member := each()) is not None]


@dataclass(eq=False)
class _Open:
    kind: LostKind
    since: float
    # It counts only if it lasts until then.
    counts_at: float


class Stalls:
    """Those of one env or client. One thread writes, and any may read.

    Attributes:
        holder: Its name in the pool's status.
        overdue_seconds: How long its call has been under way, if that seems to hang; or else 0.
            It is sampled, which costs a healthy call nothing.
        is_broken: A fault has been met, and no episode has begun or resumed since. For a
            service: and no call has been answered since.
    """

    def __init__(self, caller: Caller | None = None) -> None:
        self.caller, self.is_broken = caller or Caller(), False
        self.holder = f"env {self.caller.join(self)}"
        self.overdue_seconds: Callable[[], float] = lambda: 0.0
        self.unsent = deque[Span](maxlen=_MOST_UNSENT)
        self._open: list[_Open] = []
        self._calls = 0
        self._replacing: _Open | None = None

    @property
    def is_waiting(self) -> bool:
        return any(each.kind == "wait" for each in tuple(self._open))

    def add(self, kind: LostKind, began: float) -> None:
        """The time from then until now was lost."""
        span = Span(kind, max(began, self.caller.held_from), monotonic())
        if span.began < span.ended:
            self.caller.lost.add(span)
            self.unsent.append(span)

    def add_last(self, kind: LostKind, seconds: float) -> None:
        self.add(kind, monotonic() - seconds)

    def failed(self, seconds: float) -> None:
        """An env's call has met a fault after so long."""
        self.add_last("hang", seconds)
        self.is_broken = True
        self._begin_replacing()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Around a call on an env. It is lost for as long as the env is broken."""
        self._calls += 1
        self._begin_replacing()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls and (replacing := self._replacing) is not None:
                self._replacing = None
                self._end(replacing)

    @contextlib.contextmanager
    def during(self, kind: LostKind, *, only_if: bool = True) -> Iterator[None]:
        opened = self._begin(kind) if only_if else None
        try:
            yield
        finally:
            if opened is not None:
                self._end(opened)

    def standing(self) -> list[Stall]:
        now, held_from = monotonic(), self.caller.held_from
        found = [(each.kind, each.since) for each in tuple(self._open) if now >= each.counts_at]
        if seconds := self.overdue_seconds():
            found.append(("hang", now - seconds))
        return [
            Stall(self.holder, kind, max(since, held_from))
            for kind, since in found
            if held_from < now
        ]

    def _begin_replacing(self) -> None:
        if self.is_broken and self._calls and self._replacing is None:
            self._replacing = self._begin("replacement")

    def _begin(self, kind: LostKind) -> _Open:
        now = monotonic()
        self._open.append(opened := _Open(kind, now, now + _PROMPT_SECONDS * (kind == "wait")))
        return opened

    def _end(self, opened: _Open) -> None:
        if monotonic() >= opened.counts_at:
            self.add(opened.kind, opened.since)
        self._open.remove(opened)


@dataclass
class StallReport:
    """What a process tells its pool, with times on its own clock, which read `sent_at`."""

    sent_at: float = field(default_factory=monotonic, compare=False)
    # Since its last report.
    spans: list[Span] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)
    # When each of its envs last did anything, by its name as a holder.
    active_at: dict[str, float] = field(default_factory=dict)
