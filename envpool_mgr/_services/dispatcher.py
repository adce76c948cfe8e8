"""Sees a call through: finds it an instance, judges its failures, and fails over."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections import OrderedDict
from dataclasses import dataclass, field
from time import monotonic

import tenacity

from envpool_mgr._core.events import InstanceId, Wish
from envpool_mgr._errors import InstanceLost, PoolUnavailable
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.calls import Call, Missed
from envpool_mgr._services.connections import open_session
from envpool_mgr._services.poison import Poison
from envpool_mgr._services.seats import Seat, Seats

_ATTEMPTS = 3
_MAX_PINS = 100_000
_EXIT_NOTICE_SECONDS = 0.05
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


class _Journey:
    """One call across its attempts."""

    __slots__ = ("avoid", "call", "deadline", "may_stream", "sticky")

    def __init__(self, call: Call, deadline: float, sticky: Seat | None, may_stream: bool) -> None:
        self.call, self.deadline, self.sticky, self.may_stream = call, deadline, sticky, may_stream
        self.avoid: tuple[InstanceId, ...] = ()


class Dispatcher:
    """Belongs to the event loop that it was made on."""

    def __init__(self, info: PoolInfo, limits: Limits, *, verbatim: bool) -> None:
        self.loop = asyncio.get_running_loop()
        self.seats = Seats(info)
        self._info = info
        self._limits = limits
        self._session = open_session(verbatim=verbatim)
        self._poison = Poison(limits.poison_timeout, info.timeouts["probe_timeout"])
        self._durations = self.seats.tally.counts.calls["request"]
        self._under_way: set[_Journey] = set()
        self.seats.tally.in_flight = self._under_way.__len__
        self._answered_at: dict[int, float] = {}
        self._pins: OrderedDict[str, _Pin] = OrderedDict()

    async def close(self) -> None:
        try:
            await self.seats.close()
        finally:
            await self._session.close()

    async def send(
        self, call: Call, sticky: Seat | None = None, may_stream: bool = False
    ) -> Attempt:
        """Returns an attempt that has a reply. If that `has_more`, it must go to `finish`."""
        self._poison.refuse_if_known(call)
        started = monotonic()
        journey = _Journey(call, started + self._limits.acquire_timeout, sticky, may_stream)
        self._under_way.add(journey)
        try:
            try:
                return await self._attempt(journey)
            except Missed as caught:
                missed = caught
            return await self._fail_over(journey, missed)  # tenacity stays off the common path
        finally:
            self._under_way.discard(journey)
            self._durations.observe(monotonic() - started)

    async def read(self, attempt: Attempt, call: Call) -> bytes:
        """The next part of a stream. Raises `InstanceLost` if it is cut."""
        try:
            part = await attempt.read()
        except Missed as missed:
            self.seats.refuse_if_closed()
            await self._judge(attempt, call, missed)
            raise InstanceLost(self._explain(call, attempt.seat, missed, "in mid-stream")) from None
        self._answered_at[attempt.seat.lease.slot] = monotonic()
        self.seats.vouch(attempt.seat)
        return part

    def finish(self, attempt: Attempt) -> None:
        attempt.close()
        self.seats.give_back(attempt.seat, "worked")

    async def _fail_over(self, journey: _Journey, first: Missed) -> Attempt:
        last = first

        def wait(state: tenacity.RetryCallState) -> float:
            # The pool rests a busy instance, but a sticky call does not go through the pool.
            asked = (last.retry_after or 0.0) if journey.sticky else 0.0
            return max(asked, _BACKOFF(state) if last.how != "lost" else random.uniform(0, 0.01))

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Missed),
            stop=lambda state: monotonic() + state.upcoming_sleep >= journey.deadline,
            wait=wait,
            reraise=True,
        )
        with contextlib.suppress(Missed):
            async for trial in retrying:
                with trial:
                    if trial.retry_state.attempt_number == 1:
                        raise first
                    try:
                        return await self._attempt(journey)
                    except Missed as missed:
                        last = missed
                        raise
        raise PoolUnavailable(
            f"No instance of {self._info.name!r} took {journey.call} within acquire_timeout="
            f"{self._limits.acquire_timeout:g} s. The last attempt: {last.detail}."
        )

    async def _attempt(self, journey: _Journey) -> Attempt:
        """Raises `Missed` if the call may be tried again."""
        call, seats, limits = journey.call, self.seats, self._limits
        is_plain = not (journey.avoid or call.pin)
        seat = journey.sticky or (is_plain and seats.take_idle()) or await self._take(journey)
        attempt = Attempt(seats, seat, call.timeout or limits.timeout, limits.max_reply_bytes)
        try:
            self._poison.refuse_if_known(call)  # a copy may have proved so while this one waited
            await attempt.send(self._session, call, may_stream=journey.may_stream)
        except Missed as missed:
            await self._missed(journey, attempt, missed)
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                self._abandoned(attempt, call)
            if journey.sticky is None:
                seats.give_back(seat, "unused")
            raise
        self._answered_at[seat.lease.slot] = monotonic()
        if journey.sticky is None and not attempt.has_more:
            seats.give_back(seat, "worked")
        else:
            seats.vouch(seat)
        self._poison.succeeded(call)
        return attempt

    async def _take(self, journey: _Journey) -> Seat:
        call = journey.call

        async def take(prefer: InstanceId | None) -> Seat:
            wish = Wish(journey.avoid, prefer) if journey.avoid or prefer else None
            try:
                return await self.seats.take(max(0.0, journey.deadline - monotonic()), wish)
            except InstanceLost as error:
                raise InstanceLost(f"{call} failed, and may have run. {error}") from None

        if call.pin is None:
            return await take(None)
        pin = self._pins.setdefault(call.pin, _Pin())
        self._pins.move_to_end(call.pin)
        if len(self._pins) > _MAX_PINS:
            self._pins.popitem(last=False)
        async with pin.choosing:  # or its first calls would scatter
            seat = await take(pin.instance)
            if pin.instance not in journey.avoid:  # or only this call has to go elsewhere
                pin.instance = seat.instance
        return seat

    async def _missed(self, journey: _Journey, attempt: Attempt, missed: Missed) -> None:
        call, seat = journey.call, attempt.seat
        self.seats.refuse_if_closed()
        if missed.how in ("busy", "stale", "starved"):
            if journey.sticky is None:
                busy = missed.how == "busy"
                self.seats.give_back(seat, "busy" if busy else "unused", rest=missed.retry_after)
            return
        await self._judge(attempt, call, missed)
        if missed.how == "lost":
            await self._poison.failed(call, seat.instance, attempt.began, self.seats)
        if journey.sticky is not None:
            raise InstanceLost(self._explain(call, seat, missed, "which it was bound to")) from None
        if missed.how == "refused":
            return
        journey.avoid += (seat.instance,)
        journey.deadline += monotonic() - attempt.began  # that was no waiting
        if not call.idempotent:
            why = "and may have run, so it is not repeated without idempotent=True"
            raise InstanceLost(self._explain(call, seat, missed, why)) from None
        if len(journey.avoid) >= _ATTEMPTS:
            raise InstanceLost(self._explain(call, seat, missed, "its third instance")) from None

    async def _judge(self, attempt: Attempt, call: Call, missed: Missed) -> None:
        """Reports a fault, and hands the lease back."""
        seat, lease = attempt.seat, attempt.seat.lease
        try:
            if missed.kind == "disconnect" and not self._info.attached:
                await _until_lost(seat, _EXIT_NOTICE_SECONDS)
        finally:
            if lease.lost is not None:
                missed.kind, missed.detail = "crash", lease.lost
            detail = f"{call}: {missed.detail}"
            self.seats.report(seat, missed.kind, detail)
            is_excused = missed.kind == "timeout" and self._has_answered_others(attempt)
            self.seats.give_back(seat, "unused" if is_excused else "suspect", detail)

    def _abandoned(self, attempt: Attempt, call: Call) -> None:
        """If callers always gave up just before the time-out, a hung instance would stay in."""
        waited = monotonic() - attempt.began
        is_long = waited > (call.timeout or self._limits.timeout) / 2
        if is_long and self.seats.holds(attempt.seat) and not self._has_answered_others(attempt):
            detail = f"{call}: its caller gave up after {waited:.3g} s"
            self.seats.report(attempt.seat, "timeout", detail)
            self.seats.give_back(attempt.seat, "suspect", detail)

    def _has_answered_others(self, attempt: Attempt) -> bool:
        """A slow request says nothing about a server that answered others late into its wait."""
        halfway = (attempt.began + monotonic()) / 2
        return self._answered_at.get(attempt.seat.lease.slot, 0) > halfway

    def _explain(self, call: Call, seat: Seat, missed: Missed, why: str) -> str:
        where = f"slot {seat.lease.slot} of {self._info.name!r}"
        return f"{call} failed on {where}, {why}: {missed.detail}."


async def _until_lost(seat: Seat, timeout: float) -> None:
    """A connection breaks a moment before the pool sees the server exit."""
    if seat.lease.lost is None:
        lost = asyncio.Event()
        timer = asyncio.get_running_loop().call_later(timeout, lost.set)
        seat.listeners.add(lost.set)
        try:
            await lost.wait()
        finally:
            timer.cancel()
            seat.listeners.discard(lost.set)
