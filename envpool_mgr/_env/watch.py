"""Finds out whether an env that a learned deadline has cut was hung, or only slow.

The replacement starts meanwhile, and the watch lasts up to the full time. Where two servers cannot
share a slot, the watch keeps a server from the pool. There it is brief, and ends as soon as
somebody waits for a server. The next deadline is then longer by the time of a watch.
"""

from __future__ import annotations

from typing import Literal

from envpool_mgr._core.events import Outcome
from envpool_mgr._env.deadlines import WATCH_SECONDS, Pace
from envpool_mgr._env.faults import Symptom
from envpool_mgr._env.host import Host
from envpool_mgr._env.process.worker import Ending, Worker
from envpool_mgr._pool.client import Claim
from envpool_mgr._waiting import Signal

_LOOK_SECONDS = 0.02


async def watch(
    host: Host, worker: Worker, claim: Claim | None, pace: Pace, sent_at: float, stop: Signal[None]
) -> tuple[Ending, Outcome]:
    """How to end the env, and what to tell its pool. Meanwhile any lease is on offer."""
    now, began, until = host.now, host.now(), sent_at + pace.most
    if claim is not None:  # a server that is watched is no spare, so this is brief
        until = min(until, began + pace.watch_seconds(began))
        claim.offer(True)
    verdict: Literal["hung", "unknown"] | None = None
    while verdict is None:
        if stop.is_set or (claim and claim.revoked.is_set) or host.is_exiting():
            return "dump", "suspect"
        if (answer := worker.receive()) is not None:
            if isinstance(answer, Symptom) and not answer.doubted_ending:
                return "dump", "suspect"
            pace.answered_late()
            host.hangs.note(honest_pause=now() - sent_at)
            return "close", "worked"
        if now() >= until:
            verdict = "hung"
        elif claim is not None and claim.reclaimed.is_set:
            verdict = "unknown" if now() - began < WATCH_SECONDS else "hung"
        else:
            await stop.within(_LOOK_SECONDS, now)
    host.hangs.note(are_proved=now() >= sent_at + pace.most)
    if claim is not None:
        pace.stayed_silent(now(), was_cut_short=verdict == "unknown")
    # Its probe may well pass, and then its next holder would hang too.
    has_hung = now() - sent_at >= WATCH_SECONDS or verdict == "hung"
    return "dump", "broken" if has_hung and claim and claim.info.capacity == 1 else "suspect"
