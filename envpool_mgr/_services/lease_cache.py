"""The leases of one asyncio client, which its calls pass on to each other under load."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from envpool_mgr._clock import now
from envpool_mgr._core.events import Accused, InstanceId, Outcome, Preference
from envpool_mgr._errors import PoolUnavailable
from envpool_mgr._loop_thread import call_from_thread, on_loop
from envpool_mgr._observe import summary
from envpool_mgr._observe.counts import Tally
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._pool import client
from envpool_mgr._pool.client import Claim
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._services.call_times import CallTimes
from envpool_mgr._waiting import Signal, Work

T = TypeVar("T")

_SWEEP_SECONDS = 0.002
_VOUCH_SECONDS = 0.1
_MOST_WATCH_SECONDS = 0.25

logger = logging.getLogger("envpool_mgr.services")


class CachedLease:
    """A lease, and the attempts on the loop that must hear if it is lost.

    One that `is_spent` has its instance restarted when it goes back.
    """

    __slots__ = (
        "claim",
        "is_awaited",
        "is_spent",
        "listeners",
        "may_pass_on",
        "times",
        "vouched_at",
    )

    def __init__(self, claim: Claim, times: CallTimes, *, may_pass_on: bool) -> None:
        self.claim, self.times = claim, times
        self.may_pass_on = may_pass_on
        self.listeners: set[Callable[[], None]] = set()
        self.vouched_at, self.is_spent = 0.0, False
        # What the pool has last been told.
        self.is_awaited = False

    def interrupt(self) -> None:
        for listener in list(self.listeners):
            listener()

    def vouch(self) -> None:
        """Tells the pool that a lease which is not yet going back has had an answer."""
        if now() > self.vouched_at + _VOUCH_SECONDS:
            self.vouched_at = now()
            self.claim.vouch()


class LeaseCache:
    """Asking the pool costs about as much as a call. So a call that ends passes its lease to the
    next one, until the pool says that others wait or that its instances have changed.

    Args:
        on_awaited: Hears from time to time of the leases on which a call waits.
    """

    def __init__(self, info: PoolInfo, on_awaited: Callable[[list[CachedLease]], None]) -> None:
        self.info, self._on_awaited = info, on_awaited
        self._watcher: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._reuses = not (info.recycles or info.single_use)  # both count leases
        # Each instance is one holder's alone, and the pool can restart it.
        self.is_disposable = info.capacity == 1 and not info.attached
        self._in_use: set[CachedLease] = set()
        self._idle: list[CachedLease] = []
        self._idle_since_last_sweep = 0
        self._sweeper: asyncio.TimerHandle | None = None
        self._closed = Signal[Callable[[], Exception]]()
        self.tally = Tally()
        self._times = CallTimes(self.tally.stalls)

    async def run(self, work: Work[T]) -> T:
        """Runs a coroutine of the lease client. Raises `PoolUnavailable` once this is closed."""
        return await on_loop(work, unless=self._closed)

    def take_idle(self) -> CachedLease | None:
        while self._idle:
            lease = self._idle.pop()
            self._idle_since_last_sweep = min(self._idle_since_last_sweep, len(self._idle))
            if lease.claim.is_reusable:
                self._in_use.add(lease)
                return lease
            lease.claim.hand_back("worked")
        return None

    async def take(self, timeout: float, preference: Preference | None = None) -> CachedLease:
        """Raises as `client.acquire` does."""
        self._release_idle(len(self._idle))  # or we might wait for our own
        asking = client.acquire(
            self.info, timeout, "a service call", preference, reuses=self._reuses, tally=self.tally
        )
        # The pool counts waits too, but this client's summary needs those that follow a fault.
        with self.tally.stalls.during("wait", only_if=self.tally.stalls.is_broken):
            claim = await on_loop(asking, unless=self._closed)
        is_plain = preference is None and not claim.is_trial
        lease = CachedLease(claim, self._times, may_pass_on=self._reuses and is_plain)
        self._watch_soon()
        claim.revoked.listeners.add(lambda: call_from_thread(self._loop, lease.interrupt))
        self._in_use.add(lease)
        return lease

    def give_back(self, lease: CachedLease, outcome: Outcome, detail: str = "") -> None:
        """Never waits, so that cancellation cannot come between. A second call does nothing."""
        if lease not in self._in_use:
            return
        self._in_use.remove(lease)
        if lease.is_spent:
            outcome = "worn" if outcome in ("worked", "unused") else "broken"
        if outcome == "worked" and lease.may_pass_on and lease.claim.is_reusable:
            self._idle.append(lease)
            self._sweeper = self._sweeper or self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        else:
            is_spent = self.info.single_use and outcome == "unused"
            lease.claim.hand_back("worked" if is_spent else outcome, detail)
        if not self._in_use:
            self._release_idle(len(self._idle))

    def report(self, lease: CachedLease, kind: str, detail: str) -> None:
        """Logs, counts and journals a fault."""
        name, claim = self.info.name, lease.claim
        logger.warning("Fault in %r: %s on slot %d: %s.", name, kind, claim.slot, detail)
        self.tally.counts.faults[kind] += 1
        incident = Incident(
            time=time.time(),
            pool=name,
            event="fault",
            kind=kind,
            detail=detail,
            slot=claim.slot,
            generation=claim.generation,
            holder=claim.holder,
            operation="request",
        )
        client.report(self.info, self.tally, incident)

    def replace(self, instance: InstanceId, why: str) -> None:
        """Has an instance restarted at once, if the pool has launched it."""
        if not self.info.attached:
            client.accuse(self.info, Accused(instance, "stale", why))

    def holds(self, lease: CachedLease) -> bool:
        return lease in self._in_use

    def refuse_if_closed(self) -> None:
        if self._closed.value is not None:
            raise self._closed.value()

    async def close(self) -> None:
        """Ends every wait, hands back every lease, and waits briefly until the pool has heard."""
        message = f"This client of pool {self.info.name!r} has been closed."
        self._closed.set(lambda: PoolUnavailable(message))
        for lease in list(self._in_use):
            lease.interrupt()
            self.give_back(lease, "unused")
        for _ in range(3):  # in so many turns of the loop, each waiter wakes and withdraws
            await asyncio.sleep(0)
        await on_loop(client.flush(self.info))
        summary.closed(self.tally)

    def _watch_soon(self) -> None:
        delay = min(_MOST_WATCH_SECONDS, self.info.timeouts["probe_timeout"] / 2)
        self._watcher = self._watcher or self._loop.call_later(delay, self._watch)

    def _watch(self) -> None:
        """Tells the pool on which leases a call waits. To do so for each call would cost more."""
        self._watcher = None
        for lease in self._in_use:
            if lease.is_awaited != bool(lease.listeners):
                lease.is_awaited = not lease.is_awaited
                lease.claim.set_awaited(lease.is_awaited)
        self._on_awaited([lease for lease in self._in_use if lease.is_awaited])
        if self._in_use:
            self._watch_soon()

    def _sweep(self) -> None:
        self._release_idle(self._idle_since_last_sweep)
        self._idle_since_last_sweep = len(self._idle)
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._sweep) if self._idle else None

    def _release_idle(self, oldest: int) -> None:
        for lease in self._idle[:oldest]:
            lease.claim.hand_back("worked")
        del self._idle[:oldest]
        self._idle_since_last_sweep = 0
