"""Leases for asyncio callers."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

from envpool_mgr._core.events import InstanceId, Outcome, Wish
from envpool_mgr._errors import PoolUnavailable
from envpool_mgr._observe.counts import Tally
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._observe.status import PoolStatus
from envpool_mgr._pool import lease as leases
from envpool_mgr._pool import messages
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._pool.lease import SLACK_SECONDS, Lease
from envpool_mgr._pool.link import ANSWER_SECONDS, RETRY_SECONDS, Unreachable, link_to
from envpool_mgr._services.alarms import Alarms

logger = logging.getLogger("envpool_mgr.services")

_SWEEP_SECONDS = 0.002
_VOUCH_SECONDS = 0.1


class Seat:
    """A lease, and the attempts that must hear if it is lost."""

    __slots__ = ("instance", "is_plain", "lease", "listeners", "vouched_at")

    def __init__(self, lease: Lease, *, is_plain: bool) -> None:
        self.lease = lease
        self.instance: InstanceId = (lease.slot, lease.generation)
        self.is_plain = is_plain
        self.listeners: set[Callable[[], None]] = set()
        self.vouched_at = 0.0

    def lose(self) -> None:
        for listener in list(self.listeners):
            listener()


class Seats:
    """Takes and returns leases without blocking the loop.

    Asking the pool costs about as much as a call. So under load a call that ends passes its lease
    to the next one, until the pool says that others wait or that its instances have changed.
    """

    def __init__(self, info: PoolInfo) -> None:
        self._info = info
        self._loop = asyncio.get_running_loop()
        self._reuses = not (info.recycles or info.single_use)  # both count leases
        self._in_use: set[Seat] = set()
        self._idle: list[Seat] = []
        self._idle_since_last_sweep = 0
        self._sweeper: asyncio.TimerHandle | None = None
        self._is_closed = False
        self._waiting: set[Callable[[None], None]] = set()
        self.tally = Tally()
        self.alarms = Alarms()

    def take_idle(self) -> Seat | None:
        while self._idle:
            seat = self._idle.pop()
            self._idle_since_last_sweep = min(self._idle_since_last_sweep, len(self._idle))
            if leases.is_reusable(seat.lease):
                self._in_use.add(seat)
                return seat
            seat.lease.release()
        return None

    async def take(self, timeout: float, wish: Wish | None = None) -> Seat:
        """Raises `PoolUnavailable`, or `InstanceLost` if the wish rules out every instance."""
        deadline = self._loop.time() + timeout
        while True:
            try:
                return await self._take(timeout, wish)
            except Unreachable:
                timeout = deadline - self._loop.time() - RETRY_SECONDS
                if timeout <= 0 or not self._info.may_come_back:
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def _take(self, timeout: float, wish: Wish | None) -> Seat:
        self.refuse_if_closed()
        self._release_idle(len(self._idle))  # or we might wait for our own
        link = link_to(self._info)
        link.track(self.tally)
        lease = Lease(link, "a service call")
        try:
            request = leases.begin_request(lease, timeout, wish, reuses=self._reuses)
            leases.grant(lease, await self._ask(request, timeout + SLACK_SECONDS))
            self.refuse_if_closed()
        except BaseException:
            leases.hand_back(lease, "unused")
            raise
        seat = Seat(lease, is_plain=wish is None)
        lease.on_lost(lambda: self._from_thread(seat.lose))
        self._in_use.add(seat)
        return seat

    def give_back(
        self, seat: Seat, outcome: Outcome, detail: str = "", rest: float | None = None
    ) -> None:
        """Never waits, so that cancellation cannot come between. A second call does nothing."""
        if seat not in self._in_use:
            return
        self._in_use.remove(seat)
        if (
            outcome == "worked"
            and self._reuses
            and seat.is_plain
            and leases.is_reusable(seat.lease)
        ):
            self._idle.append(seat)
            self._sweeper = self._sweeper or self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        else:
            is_spent = self._info.single_use and outcome == "unused"
            leases.hand_back(seat.lease, "worked" if is_spent else outcome, detail, rest)
        if not self._in_use:
            self._release_idle(len(self._idle))

    def vouch(self, seat: Seat) -> None:
        """Tells the pool that a lease which is not yet going back has had an answer."""
        if (now := time.monotonic()) > seat.vouched_at + _VOUCH_SECONDS:
            seat.vouched_at = now
            leases.vouch(seat.lease)

    def refuse_if_closed(self) -> None:
        if self._is_closed:
            raise PoolUnavailable(f"This client of pool {self._info.name!r} has been closed.")

    def holds(self, seat: Seat) -> bool:
        return seat in self._in_use

    async def check(self, seat: Seat) -> bool:
        """Whether the instance passes a probe now."""
        timeout = 2 * self._info.timeouts["probe_timeout"] + SLACK_SECONDS
        try:
            return bool((await self._ask(leases.check_request(seat.lease), timeout)).value)
        except PoolUnavailable:
            return False

    async def status(self) -> PoolStatus:
        request = messages.GetStatus(link_to(self._info).next_number())
        status: PoolStatus = (await self._ask(request, ANSWER_SECONDS)).value
        return status

    def report(self, seat: Seat, kind: str, detail: str) -> None:
        """Logs, counts and journals a fault."""
        where = (self._info.name, kind, seat.lease.slot, detail)
        logger.warning("Fault in %r: %s on slot %d: %s.", *where)
        self.tally.counts.faults[kind] += 1
        incident = Incident(
            time=time.time(),
            pool=self._info.name,
            event="fault",
            kind=kind,
            detail=detail,
            slot=seat.lease.slot,
            generation=seat.lease.generation,
            holder=seat.lease.holder,
            operation="request",
        )
        with contextlib.suppress(PoolUnavailable):
            link = link_to(self._info)
            link.send_counts()
            link.tell(messages.Record(0, incident))

    async def close(self) -> None:
        """Ends every wait, hands back every lease, and waits briefly until the pool has heard."""
        self._is_closed = True
        for settle in list(self._waiting):
            settle(None)
        for seat in list(self._in_use):
            seat.lose()
            self.give_back(seat, "unused")
        await asyncio.sleep(0)  # for the waiters to withdraw
        with contextlib.suppress(PoolUnavailable):
            link = link_to(self._info)
            link.send_counts()
            await self._ask(messages.Recall(link.next_number(), ""), 2.0)

    async def _ask(self, message: messages.Request, timeout: float) -> Any:
        link, future = link_to(self._info), self._loop.create_future()

        def settle(reply: messages.Reply | None) -> None:
            if not future.done():
                future.set_result(reply)

        timer = self._loop.call_later(timeout, settle, None)
        self._waiting.add(settle)
        try:
            link.submit(message, lambda reply: self._from_thread(lambda: settle(reply)))
            if (reply := await future) is None:
                self.refuse_if_closed()
                raise link.silence(timeout)
            return link.accept(reply)
        finally:
            timer.cancel()
            self._waiting.discard(settle)
            link.withdraw(message)

    def _from_thread(self, call: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(call)

    def _sweep(self) -> None:
        self._release_idle(self._idle_since_last_sweep)
        self._idle_since_last_sweep = len(self._idle)
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._sweep) if self._idle else None

    def _release_idle(self, oldest: int) -> None:
        for seat in self._idle[:oldest]:
            seat.lease.release()
        del self._idle[:oldest]
        self._idle_since_last_sweep = 0
