"""Many time-outs on few timers."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from envpool_mgr._clock import now


class Alarms:
    """Time-outs of one length fall due in the order in which they were set, so one timer serves.

    A timer for each call would be a tenth of the call's cost, and nearly all are cancelled.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._by_length: dict[float, OrderedDict[Callable[[], None], float]] = {}

    def set(self, seconds: float, ring: Callable[[], None]) -> None:
        alarms = self._by_length.get(seconds)
        if alarms is None:
            alarms = self._by_length[seconds] = OrderedDict()
            self._loop.call_later(seconds, self._ring_due, seconds)
        alarms[ring] = now() + seconds

    def cancel(self, seconds: float, ring: Callable[[], None]) -> None:
        if (alarms := self._by_length.get(seconds)) is not None:
            alarms.pop(ring, None)

    def _ring_due(self, seconds: float) -> None:
        alarms = self._by_length[seconds]
        while alarms:
            ring, due = next(iter(alarms.items()))
            if due > now():
                self._loop.call_later(due - now(), self._ring_due, seconds)
                return
            del alarms[ring]
            ring()
        del self._by_length[seconds]
