"""The time that a client's attempts lose."""

from __future__ import annotations

from envpool_mgr._clock import now
from envpool_mgr._observe.stalls import Stalls, is_overdue

# Fewer answers than this say nothing of how long one takes.
_LEAST_ANSWERS = 3


class CallTimes:
    """The client's loop writes it, and any thread may ask for `overdue_seconds`.

    Attributes:
        under_way: When each attempt began, oldest first.
    """

    def __init__(self, stalls: Stalls) -> None:
        self.under_way: dict[object, float] = {}
        self._stalls, self._answers, self._slowest = stalls, 0, 0.0
        stalls.overdue_seconds = self.overdue_seconds

    def answered(self, attempt: object) -> None:
        self._answers, self._stalls.is_broken = self._answers + 1, False
        if (seconds := now() - self.under_way.pop(attempt)) > self._slowest:
            self._slowest = seconds

    def ended_in_vain(self, attempt: object, *, has_failed: bool) -> None:
        """One that has not failed was refused or given up. It counts if it had seemed to hang."""
        seconds = now() - self.under_way.pop(attempt)
        self._stalls.is_broken |= has_failed
        if has_failed or self._seems_hung(seconds):
            self._stalls.add_last("hang", seconds)

    def overdue_seconds(self) -> float:
        seconds = now() - min(self.under_way.copy().values(), default=now())
        return seconds if self._seems_hung(seconds) else 0.0

    def _seems_hung(self, seconds: float) -> bool:
        return self._answers >= _LEAST_ANSWERS and is_overdue(seconds, self._slowest)
