"""The time, the timers and the commands to hand out, which all parts of the machine share."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Hashable

from envpool_mgr._core.commands import Command


class Agenda:
    """Timers have keys: setting a key again replaces its timer."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.commands: list[Command] = []
        self._heap: list[tuple[float, int, Hashable]] = []
        self._live: dict[Hashable, tuple[int, Callable[[], object]]] = {}
        self._serials = itertools.count()

    def emit(self, command: Command) -> None:
        self.commands.append(command)

    def after(self, key: Hashable, delay: float, action: Callable[[], object]) -> None:
        serial = next(self._serials)
        self._live[key] = (serial, action)
        heapq.heappush(self._heap, (self.now + delay, serial, key))
        # Cancelled timers stay in the heap, and most are cancelled long before they are due.
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = [entry for entry in self._heap if self._is_live(entry)]
            heapq.heapify(self._heap)

    def cancel(self, key: Hashable) -> None:
        self._live.pop(key, None)

    def is_set(self, key: Hashable) -> bool:
        return key in self._live

    def next_due(self) -> float | None:
        while self._heap and not self._is_live(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def run_due(self) -> None:
        while (due := self.next_due()) is not None and due <= self.now:
            _, action = self._live.pop(heapq.heappop(self._heap)[2])
            action()

    def _is_live(self, entry: tuple[float, int, Hashable]) -> bool:
        live = self._live.get(entry[2])
        return live is not None and live[0] == entry[1]
