"""When work that recurs beside an env is due."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from time import monotonic


class Cadence:
    """After so many asks or so long, if the work adds no more than its share to the time."""

    def __init__(self, *, asks: int, seconds: float, share: float) -> None:
        self._asks, self._seconds, self._share, self._cost = asks, seconds, share, 0.0
        self.restart()

    def restart(self) -> None:
        self._asked, self._since = 0, monotonic()

    def is_due(self) -> bool:
        self._asked, waited = self._asked + 1, monotonic() - self._since
        is_time = self._asked >= self._asks or waited >= self._seconds
        return is_time and self._cost <= self._share * waited

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        began = monotonic()
        yield
        self.restart()
        self._cost = self._since - began
