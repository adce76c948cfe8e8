"""Sees a call through: finds it an instance, judges its failures, and fails over."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import random
import time
from collections import OrderedDict
from dataclasses import dataclass, field

import tenacity

from envpool_mgr._clock import now
from envpool_mgr._core.events import InstanceId, Preference
from envpool_mgr._errors import InstanceLost, PoolUnavailable
from envpool_mgr._loop_thread import on_loop
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._pool import client
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._services.alarms import Alarms
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.calls import Call, Missed
from envpool_mgr._services.connections import open_session
from envpool_mgr._services.lease_cache import CachedLease, LeaseCache
from envpool_mgr._services.poison import Poison

logger = logging.getLogger("envpool_mgr.services")

_ATTEMPTS = 3
_MAX_PINS = 100_000
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.01, max=2.0)


@dataclass(frozen=True)
class Limits:
    timeout: float
    acquire_timeout: float
    poison_timeout: float
    max_reply_bytes: int


@dataclass
class _Pin:
    instance: InstanceId | None = None
    choosing: asyncio.Lock = field(default_factory=asyncio.Lock)


class _Request:
    """One call across its attempts."""

    __slots__ = ("avoid", "call", "deadline", "may_stream", "sticky")

    def __init__(
        self, call: Call, deadline: float, sticky: CachedLease | None, may_stream: bool
    ) -> None:
        self.call, self.deadline, self.sticky, self.may_stream = call, deadline, sticky, may_stream
        self.avoid: tuple[InstanceId, ...] = ()


class Dispatcher:
    """Belongs to the event loop that it was made on."""

    def __init__(self, info: PoolInfo, limits: Limits, *, verbatim: bool) -> None:
        self.loop = asyncio.get_running_loop()
        self.leases = LeaseCache(info)
        self._info = info
        self._alarms = Alarms()
        self._limits = limits
        self._session = open_session(verbatim=verbatim)
        self._poison = Poison(limits.poison_timeout, info.timeouts["probe_timeout"])
        self._durations = self.leases.tally.counts.calls["request"]
        self._under_way: set[_Request] = set()
        self.leases.tally.in_flight = self._under_way.__len__
        self._answered_at: dict[int, float] = {}
        self._pins: OrderedDict[str, _Pin] = OrderedDict()

    async def close(self) -> None:
        try:
            await self.leases.close()
        finally:
            await self._session.close()

    async def send(
        self, call: Call, sticky: CachedLease | None = None, may_stream: bool = False
    ) -> Attempt:
        """Returns an attempt that has a reply. If that `has_more`, it must go to `finish`."""
        self._poison.refuse_if_known(call)
        started = now()
        request = _Request(call, started + self._limits.acquire_timeout, sticky, may_stream)
        self._under_way.add(request)
        try:
            try:
                return await self._attempt(request)
            except Missed as caught:
                missed = caught
            return await self._fail_over(request, missed)  # tenacity stays off the common path
        finally:
            self._under_way.discard(request)
            self._durations.observe(now() - started)

    async def read(self, attempt: Attempt, call: Call) -> bytes:
        """The next part of a stream. Raises `InstanceLost` if it is cut."""
        try:
            part = await attempt.read()
        except Missed as missed:
            self.leases.refuse_if_closed()
            await self._judge(attempt, call, missed)
            raise InstanceLost(
                self._explain(call, attempt.lease, missed, "in mid-stream")
            ) from None
        self._answered_at[attempt.lease.claim.slot] = now()
        attempt.lease.vouch()
        return part

    def finish(self, attempt: Attempt) -> None:
        attempt.close()
        self.leases.give_back(attempt.lease, "worked")

    def report(self, lease: CachedLease, kind: str, detail: str) -> None:
        """Logs, counts and journals a fault."""
        name, claim, tally = self._info.name, lease.claim, self.leases.tally
        logger.warning("Fault in %r: %s on slot %d: %s.", name, kind, claim.slot, detail)
        tally.counts.faults[kind] += 1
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
        client.report(self._info, tally, incident)

    async def _fail_over(self, request: _Request, first: Missed) -> Attempt:
        last = first

        def wait(state: tenacity.RetryCallState) -> float:
            # The pool rests a busy instance, but a sticky call does not go through the pool.
            asked = (last.retry_after or 0.0) if request.sticky else 0.0
            return max(asked, _BACKOFF(state) if last.how != "lost" else random.uniform(0, 0.01))

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Missed),
            stop=lambda state: now() + state.upcoming_sleep >= request.deadline,
            wait=wait,
            reraise=True,
        )
        with contextlib.suppress(Missed):
            async for trial in retrying:
                with trial:
                    if trial.retry_state.attempt_number == 1:
                        raise first
                    try:
                        return await self._attempt(request)
                    except Missed as missed:
                        last = missed
                        raise
        raise PoolUnavailable(
            f"No instance of {self._info.name!r} took {request.call} within acquire_timeout="
            f"{self._limits.acquire_timeout:g} s. The last attempt: {last.detail}."
        )

    async def _attempt(self, request: _Request) -> Attempt:
        """Raises `Missed` if the call may be tried again."""
        call, leases, limits = request.call, self.leases, self._limits
        is_plain = not (request.avoid or call.pin)
        lease = request.sticky or (is_plain and leases.take_idle()) or await self._take(request)
        attempt = Attempt(
            lease, self._alarms, call.timeout or limits.timeout, limits.max_reply_bytes
        )
        try:
            self._poison.refuse_if_known(call)  # a copy may have proved so while this one waited
            await attempt.send(self._session, call, may_stream=request.may_stream)
        except Missed as missed:
            await self._missed(request, attempt, missed)
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                self._abandoned(attempt, call)
            if request.sticky is None:
                leases.give_back(lease, "unused")
            raise
        self._answered_at[lease.claim.slot] = now()
        if request.sticky is None and not attempt.has_more:
            leases.give_back(lease, "worked")
        else:
            lease.vouch()
        self._poison.succeeded(call)
        return attempt

    async def _take(self, request: _Request) -> CachedLease:
        call = request.call

        async def take(prefer: InstanceId | None) -> CachedLease:
            preference = Preference(request.avoid, prefer) if request.avoid or prefer else None
            try:
                return await self.leases.take(max(0.0, request.deadline - now()), preference)
            except InstanceLost as error:
                raise InstanceLost(f"{call} failed, and may have run. {error}") from None

        if call.pin is None:
            return await take(None)
        pin = self._pins.setdefault(call.pin, _Pin())
        self._pins.move_to_end(call.pin)
        if len(self._pins) > _MAX_PINS:
            self._pins.popitem(last=False)
        async with pin.choosing:  # or its first calls would scatter
            lease = await take(pin.instance)
            if pin.instance not in request.avoid:  # or only this call has to go elsewhere
                pin.instance = lease.claim.instance
        return lease

    async def _missed(self, request: _Request, attempt: Attempt, missed: Missed) -> None:
        call, lease = request.call, attempt.lease
        self.leases.refuse_if_closed()
        if missed.how in ("busy", "stale", "starved"):
            if request.sticky is None:
                busy = missed.how == "busy"
                self.leases.give_back(lease, "busy" if busy else "unused", rest=missed.retry_after)
            return
        await self._judge(attempt, call, missed)
        if missed.how == "lost":
            await self._poison.failed(call, lease.claim.instance, attempt.began, self.leases)
        if request.sticky is not None:
            raise InstanceLost(
                self._explain(call, lease, missed, "which it was bound to")
            ) from None
        if missed.how == "refused":
            return
        request.avoid += (lease.claim.instance,)
        request.deadline += now() - attempt.began  # that was no waiting
        if not call.idempotent:
            why = "and may have run, so it is not repeated without idempotent=True"
            raise InstanceLost(self._explain(call, lease, missed, why)) from None
        if len(request.avoid) >= _ATTEMPTS:
            raise InstanceLost(self._explain(call, lease, missed, "its third instance")) from None

    async def _judge(self, attempt: Attempt, call: Call, missed: Missed) -> None:
        """Reports a fault, and hands the lease back."""
        lease, claim = attempt.lease, attempt.lease.claim
        try:
            if missed.kind == "disconnect":
                await on_loop(claim.just_died())
        finally:
            if claim.lost is not None:
                missed.kind, missed.detail = "crash", claim.lost
            detail = f"{call}: {missed.detail}"
            self.report(lease, missed.kind, detail)
            is_excused = missed.kind == "timeout" and self._has_answered_others(attempt)
            self.leases.give_back(lease, "unused" if is_excused else "suspect", detail)

    def _abandoned(self, attempt: Attempt, call: Call) -> None:
        """If callers always gave up just before the time-out, a hung instance would stay in."""
        waited = now() - attempt.began
        is_long = waited > (call.timeout or self._limits.timeout) / 2
        if is_long and self.leases.holds(attempt.lease) and not self._has_answered_others(attempt):
            detail = f"{call}: its caller gave up after {waited:.3g} s"
            self.report(attempt.lease, "timeout", detail)
            self.leases.give_back(attempt.lease, "suspect", detail)

    def _has_answered_others(self, attempt: Attempt) -> bool:
        """A slow request says nothing about a server that answered others late into its wait."""
        halfway = (attempt.began + now()) / 2
        return self._answered_at.get(attempt.lease.claim.slot, 0) > halfway

    def _explain(self, call: Call, lease: CachedLease, missed: Missed, why: str) -> str:
        where = f"slot {lease.claim.slot} of {self._info.name!r}"
        return f"{call} failed on {where}, {why}: {missed.detail}."
