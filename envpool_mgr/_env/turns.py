"""Factories run one after the other, as in `SyncVectorEnv`.

Side by side, two of them could take the same "next free" folder or port.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from envpool_mgr._waiting import Signal

# A slow factory holds up the next for no longer than this.
_TURN_SECONDS = 5.0


class Turn(NamedTuple):
    began: Signal[None]
    ended: Signal[None]

    def end(self) -> None:
        self.began.set()
        self.ended.set()

    async def wait_out(self, patience: float, now: Callable[[], float]) -> None:
        """`patience` is for its env to get as far as its factory."""
        if await self.began.within(max(patience, _TURN_SECONDS), now):
            await self.ended.within(_TURN_SECONDS, now)


class Turns:
    def __init__(self) -> None:
        self._last = Turn(Signal(), Signal())
        self._last.end()

    def next(self) -> tuple[Turn, Turn]:
        """The turn before, and a new one."""
        before, self._last = self._last, (new := Turn(Signal(), Signal()))
        return before, new
