"""The time that all of a pool's callers have lost, and which leases lie idle."""

from __future__ import annotations

import asyncio
import dataclasses
import math
from time import monotonic

from envpool_mgr._core.events import Ticket
from envpool_mgr._core.machine import Machine
from envpool_mgr._core.slot import Slot
from envpool_mgr._observe.lost_time import LostTime, Span, Stall
from envpool_mgr._observe.stalls import StallReport
from envpool_mgr._observe.status import Loss, loss_of
from envpool_mgr._pool.messages import Waiting

_SAMPLE_SECONDS = 0.05


class Losses:
    """All of it runs on the runtime's loop.

    Holders report what faults cost them. Whether any other wait is a loss depends on the state of
    the slots, so the pool samples those waits itself, and only while there are any.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, machine: Machine) -> None:
        self._loop, self._machine = loop, machine
        self._lost = LostTime()
        # Each holder's last report, and what to add to its times: it may be on another node.
        self._reports: dict[int, tuple[StallReport, float]] = {}
        self._waiting: dict[Waiting, dict[Ticket, None]] = {"blocked": {}, "queued": {}}
        self._is_sampling = False

    def heard(self, holder: int, report: StallReport) -> None:
        offset = monotonic() - report.sent_at
        self._reports[holder] = report, offset
        for kind, began, ended in report.spans:
            self._lost.add(Span(kind, began + offset, ended + offset))

    def holder_left(self, holder: int) -> None:
        self._lost = self._lost.with_stalls(self._stalls_of(holder), monotonic())
        self._reports.pop(holder, None)

    def asked(self, ticket: Ticket, waiting: Waiting) -> None:
        """After the core has heard of the request."""
        if ticket in self._machine.ledger.waiters and waiting in self._waiting:
            self._waiting[waiting][ticket] = None
            if not self._is_sampling:
                self._sample_soon()

    def loss(self) -> Loss:
        now, waiters = monotonic(), self._machine.ledger.waiters
        reported = [stall for holder in self._reports for stall in self._stalls_of(holder)]
        # The samples have counted these already. The longest waiter stands for all of its sort.
        sampled = [
            Stall(waiters[ticket][0], "wait", now - (self._loop.time() - waiters[ticket][1]))
            for waiting in self._waiting
            if (ticket := self._first(waiting)) is not None and self._share(waiting)
        ]
        return loss_of(self._lost.with_stalls(reported, now), [*reported, *sampled], now)

    def idle_seconds(self, slot: Slot) -> float:
        """How long the env that has been idle longest, of those that hold it, has made no call."""
        now = earliest = monotonic()
        for ticket, label in slot.leases.items():
            if ticket.holder in self._reports:
                report, offset = self._reports[ticket.holder]
                earliest = min(earliest, report.active_at.get(label, math.inf) + offset)
        return now - earliest

    def _stalls_of(self, holder: int) -> list[Stall]:
        report, offset = self._reports.get(holder, (StallReport(), 0.0))
        return [dataclasses.replace(each, since=each.since + offset) for each in report.stalls]

    def _first(self, waiting: Waiting) -> Ticket | None:
        waiters = self._machine.ledger.waiters
        return next((ticket for ticket in self._waiting[waiting] if ticket in waiters), None)

    def _share(self, waiting: Waiting) -> float:
        """How much of such a wait a run without faults, on a pool with room, would be spared."""
        slots = [slot for slot in self._machine.slots if slot.state != "stopped"]
        if waiting == "blocked":
            is_booting = (s.state in ("queued", "starting") and not _has_failed(s) for s in slots)
            return float(not any(is_booting))
        # A busy service always has a queue. It moves more slowly by the share that has failed.
        return sum(map(_has_failed, slots)) / len(slots) if slots else 1.0

    def _sample_soon(self) -> None:
        self._is_sampling = True
        self._loop.call_later(_SAMPLE_SECONDS, self._sample, self._loop.time())

    def _sample(self, last: float) -> None:
        waiters, now = self._machine.ledger.waiters, monotonic()
        for waiting, tickets in self._waiting.items():
            self._waiting[waiting] = still = {each: None for each in tickets if each in waiters}
            if still:
                seconds = self._loop.time() - max(last, waiters[next(iter(still))][1])
                self._lost.add(Span("wait", now - seconds * self._share(waiting), now))
        self._is_sampling = False
        if any(self._waiting.values()):
            self._sample_soon()


def _has_failed(slot: Slot) -> bool:
    return slot.state != "ready" and (slot.failed_at is not None or slot.failures > 0)
