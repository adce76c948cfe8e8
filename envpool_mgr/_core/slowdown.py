"""Finds the instances whose steps have become slow, as long as a restart cures that."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median

# Each figure is the median of so many episodes.
_EPISODES = 5
# A trial with no result is dropped when each instance has run about so many more.
_TRIAL_EPISODES = 4 * _EPISODES


@dataclass
class _Record:
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_EPISODES))
    # Seconds for a step, at first and of late. They are 0 until they are known.
    usual: float = 0.0
    latest: float = 0.0
    may_restart: bool = False


class Slowdown:
    """Servers that all leak slow down together, as do servers on a machine that has become busy.

    So one is restarted as a trial, and the next fresh instance shows which of the two it is.
    """

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._records: dict[int, _Record] = {}
        self._trial: _Record | None = None
        self._trial_left = 0

    def forget(self, slot: int) -> None:
        self._records.pop(slot, None)

    def observe(self, slot: int, step_seconds: float) -> None:
        record = self._records.setdefault(slot, _Record())
        record.recent.append(step_seconds)
        if len(record.recent) == _EPISODES and record.usual:
            record.latest = median(record.recent)
        elif len(record.recent) == _EPISODES:
            record.usual = median(record.recent)
            record.recent.clear()
            self._end_trial(record.usual)
        self._trial_left -= 1
        if self._trial_left <= 0:
            self._trial = None

    def due(self, slot: int) -> str | None:
        """Why its instance should be restarted now, if it should."""
        record = self._records.get(slot)
        if record is None or not self._is_slow(record):
            return None
        if not record.may_restart and self._trial is None:
            self._trial, self._trial_left = record, _TRIAL_EPISODES * len(self._records)
            record.may_restart = True
        took = f"took {1000 * record.latest:.3g} ms for a step, against {1000 * record.usual:.3g}"
        return f"{took} at first" if record.may_restart else None

    def _is_slow(self, record: _Record) -> bool:
        return record.latest > self._factor * record.usual

    def _end_trial(self, fresh: float) -> None:
        trial, self._trial = self._trial, None
        if trial is None:
            return
        has_cured = fresh < trial.latest / math.sqrt(self._factor)
        for record in self._records.values():
            record.may_restart = has_cured and self._is_slow(record)
            if not has_cured:
                record.usual = max(record.usual, min(record.latest, fresh))
