"""Finds out whether an env that a learned deadline has cut was hung, or only slow."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from envpool_mgr._env.faults import Symptom
from envpool_mgr._env.pace import WATCH_SECONDS
from envpool_mgr._waiting import Signal

if TYPE_CHECKING:
    from envpool_mgr._core.events import Outcome
    from envpool_mgr._env.host import Host
    from envpool_mgr._env.pace import Pace
    from envpool_mgr._env.tenure import Tenure

_LOOK_SECONDS = 0.02


class Watch:
    """Its lease is on offer meanwhile, so it is in nobody's way."""

    def __init__(self, host: Host, tenure: Tenure, pace: Pace, sent_at: float) -> None:
        self._host, self.tenure, self._pace, self._sent_at = host, tenure, pace, sent_at
        self.stop = Signal[None]()

    async def run(self, detail: str, journal: Callable[[str], None]) -> None:
        how: Literal["dump", "close"] = "dump"
        outcome: Outcome = "suspect"
        claim, now = self.tenure.claim, self._host.now
        try:
            verdict = await self._verdict()
            if verdict == "slow":
                how, outcome = "close", "worked"
                self._pace.answered_late(now() - self._sent_at, now())
            elif verdict is not None:
                self._pace.stayed_silent(now(), was_cut_short=verdict == "unknown")
                # Its probe may well pass, and then its next holder would hang too.
                has_hung = now() - self._sent_at >= WATCH_SECONDS or verdict == "hung"
                if has_hung and claim is not None and claim.info.capacity == 1:
                    outcome = "broken"
        finally:
            await self.tenure.end(how, outcome, detail, journal)

    async def _verdict(self) -> Literal["slow", "hung", "unknown"] | None:
        """None if the question has lapsed."""
        tenure, claim, now = self.tenure, self.tenure.claim, self._host.now
        began, until = now(), self._sent_at + self._pace.most
        if claim is not None:  # a server that is watched is no spare, so this is brief
            until = min(until, now() + self._pace.watch_seconds(now()))
            claim.offer(True)
        while not (self.stop.is_set or tenure.revoked.is_set or self._host.is_exiting()):
            if (answer := tenure.worker.receive()) is not None:
                is_step = not isinstance(answer, Symptom) or answer.doubted_ending
                return "slow" if is_step else None
            if now() >= until:
                return "hung"
            if claim is not None and claim.reclaimed.is_set:
                return "unknown" if now() - began < WATCH_SECONDS else "hung"
            await self.stop.within(_LOOK_SECONDS, now)
        return None
