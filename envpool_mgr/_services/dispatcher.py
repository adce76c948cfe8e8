"""Sees a call through: finds it an instance, and another for as long as that is safe."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

import tenacity

from envpool_mgr._clock import now
from envpool_mgr._core.events import Accused, InstanceId, Preference
from envpool_mgr._errors import EnvPoolError, InstanceLost, PoolUnavailable
from envpool_mgr._pool import client
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._services.alarms import Alarms
from envpool_mgr._services.attempt import Attempt, Sender
from envpool_mgr._services.calls import Call, Missed, NotSent, ReplyRule
from envpool_mgr._services.connections import open_session
from envpool_mgr._services.judge import Judge
from envpool_mgr._services.lease_cache import CachedLease, LeaseCache
from envpool_mgr._services.pins import BUSY_SECONDS, Pins
from envpool_mgr._services.poison import Poison
from envpool_mgr._services.request import Request
from envpool_mgr._services.room import Share

T = TypeVar("T")

_ATTEMPTS = 3
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.01, max=2.0)
# An instance that was offered the wrong kind of call for its trial is offered another so soon.
_TRIAL_REST = 0.25


@dataclass(frozen=True)
class Limits:
    timeout: float
    acquire_timeout: float
    poison_timeout: float
    max_reply_bytes: int


class Dispatcher:
    """Belongs to the event loop that it was made on."""

    def __init__(
        self, info: PoolInfo, limits: Limits, fault_on: ReplyRule | None, *, verbatim: bool
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.leases = LeaseCache(info, self._hedge)
        self.judge = Judge(self.leases)
        self._info, self._limits = info, limits
        session = open_session(verbatim=verbatim)
        self._sender = Sender(
            session, Alarms(), limits.timeout, limits.max_reply_bytes, fault_on, verbatim
        )
        self._poison = Poison(limits.poison_timeout, info.timeouts["probe_timeout"])
        self._durations = self.leases.tally.counts.calls["request"]
        self._under_way: dict[Request, Attempt | None] = {}
        self.leases.tally.in_flight = self._under_way.__len__
        self._pins = Pins()
        self._copies: set[asyncio.Task[Any]] = set()

    async def close(self) -> None:
        try:
            await self.leases.close()
            for copy in self._copies:
                copy.cancel()
        finally:
            await self._sender.session.close()

    async def send(
        self,
        call: Call,
        sticky: CachedLease | None = None,
        may_stream: bool = False,
        share: Share | None = None,
        *,
        judges_itself: bool = False,
    ) -> Attempt:
        """Returns an attempt that has a reply. If that `has_more`, it must go to `finish`."""
        self._poison.refuse_if_known(call)
        request = Request(call, sticky, may_stream, share)
        request.judges_itself, self._under_way[request] = judges_itself, None
        try:
            try:
                return await self._attempt(request)
            except Missed as caught:
                missed = caught
            return await self._fail_over(request, missed)  # tenacity stays off the common path
        finally:
            del self._under_way[request]
            self._durations.observe(now() - request.began)
            if request.trial is not None:
                self.leases.give_back(request.trial, "unused")
            if request.hedge is not None:
                request.hedge.add_done_callback(self._discard)

    async def read(self, attempt: Attempt, call: Call) -> bytes:
        """The next part of a stream. Raises `InstanceLost` if it is cut or aborted."""
        lease = attempt.lease
        try:
            part = await attempt.read()
        except Missed as missed:
            self.leases.refuse_if_closed()
            if missed.how == "wrong":
                self.judge.report(lease, missed.kind, f"{call}: {missed.detail}")
                self.judge.wrong_unopposed(call, attempt, is_bound=call.pin is not None)
                self.leases.give_back(lease, "unused")
            else:
                await self.judge.missed(call, attempt, missed)
            raise self._lost(call, lease, missed.detail, "in mid-stream") from None
        if part:
            self.judge.answered_at[lease.claim.slot] = now()
            lease.vouch()
        else:
            self.judge.answered(call, attempt)
        return part

    def finish(self, attempt: Attempt) -> None:
        attempt.close()
        self.leases.give_back(attempt.lease, "worked")

    async def _fail_over(self, request: Request, first: Missed) -> Attempt:
        last = first

        def wait(state: tenacity.RetryCallState) -> float:
            if last.how in ("lost", "wrong"):
                return random.uniform(0, 0.01)
            return max(_BACKOFF(state), (last.retry_after or 0.0) if request.sticky else 0.0)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Missed),
            stop=lambda state: state.upcoming_sleep >= self._time_left(request),
            wait=wait,
            reraise=True,
        )
        with contextlib.suppress(Missed):
            async for trial in retrying:
                with trial:
                    if trial.retry_state.attempt_number == 1:
                        raise first
                    try:
                        return await self._hedged(request) or await self._attempt(request)
                    except Missed as missed:
                        last = missed
                        raise
        if request.wrong is not None:
            return self._unopposed(request, request.wrong)
        raise PoolUnavailable(
            f"No instance of {self._info.name!r} took {request.call} within acquire_timeout="
            f"{self._limits.acquire_timeout:g} s. The last attempt: {last.detail}."
        )

    def _time_left(self, request: Request) -> float:
        excused = request.worked_seconds + client.holds(self._info).seconds_since(request.began)
        return self._limits.acquire_timeout - (now() - request.began - excused)

    async def _attempt(self, request: Request) -> Attempt:
        """Raises `Missed` if the call may be tried again."""
        call, leases = request.call, self.leases
        is_plain = not (request.avoid or request.refusals or call.pin)
        try:
            lease = request.sticky or (is_plain and leases.take_idle()) or await self._take(request)
        except (InstanceLost, PoolUnavailable):
            if request.wrong is None:
                raise
            return self._unopposed(request, request.wrong)
        self._under_way[request] = attempt = Attempt(self._sender, call, lease, request.share)
        try:
            self._poison.refuse_if_known(call)  # a copy may have proved so while this one waited
            await attempt.send(may_stream=request.may_stream)
        except Missed as missed:
            await self._missed(request, attempt, missed)
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                self.judge.abandoned(call, attempt)
            if request.sticky is None:
                leases.give_back(lease, "unused")
            raise
        self._poison.succeeded(call)
        if attempt.wrong is not None:
            return attempt if request.judges_itself else self._wrong(request, attempt)
        if request.sticky is None and not attempt.has_more:
            leases.give_back(lease, "worked")
        else:
            lease.vouch()
        if not attempt.has_more:
            self.judge.answered(call, attempt)
        if not is_plain or request.trial is not None:
            self._worked_at_last(request, attempt)
        return attempt

    # Finding an instance

    async def _take(self, request: Request) -> CachedLease:
        if request.call.pin is None:
            lease = await self._take_any(request, None)
        else:
            pin = request.pin = self._pins[request.call.pin]
            async with pin.choosing:  # or its first calls would scatter
                refusal = (request.refusals or {}).get(pin.instance)  # type: ignore[arg-type]
                patience = request.first_refused_at + BUSY_SECONDS * pin.has_worked
                stays = refusal is None or max(now(), refusal.due) < patience
                lease = await self._take_any(request, pin.instance if stays else None)
                if stays and pin.instance not in (*request.avoid, lease.claim.instance):
                    pin.instance, pin.has_worked = lease.claim.instance, False
        if request.is_refused_by(lease.claim.instance):  # so all others have refused it too
            self.leases.give_back(lease, "unused")
            raise Missed("busy", "its instances have asked it to wait")
        return lease

    async def _take_any(self, request: Request, prefer: InstanceId | None) -> CachedLease:
        lease = await self._await_lease(request, prefer)
        claim = lease.claim
        if not claim.is_trial:
            return lease
        if not self.judge.evidence.is_fair_trial(request.call.route, claim.slot):
            client.accuse(self._info, Accused(claim.instance, "busy", rest=_TRIAL_REST))
            self.leases.give_back(lease, "unused")
        elif request.is_repeatable:
            request.trial = lease
        else:
            return lease
        request.may_be_trial = False
        return await self._await_lease(request, prefer)

    async def _await_lease(self, request: Request, prefer: InstanceId | None) -> CachedLease:
        skip = tuple(sorted(request.refusals or ()))
        preference: Preference | None = Preference(request.avoid, prefer, skip, bool(request.wrong))
        if preference == Preference() and request.may_be_trial:
            preference = None
        while True:
            left, asked_at = self._time_left(request), now()
            try:
                return await self.leases.take(max(0.0, left), preference)
            except InstanceLost as error:
                raise InstanceLost(f"{request.call} failed, and may have run. {error}") from None
            except PoolUnavailable:
                if now() - asked_at < left or self._time_left(request) <= 0:
                    raise  # and otherwise the trainer has held the instances meanwhile

    # Judging an attempt

    def _worked_at_last(self, request: Request, answer: Attempt) -> None:
        instance, pin = answer.lease.claim.instance, request.pin
        self.judge.answered_at_last(request, answer)
        if pin is not None and (
            pin.instance == instance or pin.instance in (request.refusals or ())
        ):
            pin.instance, pin.has_worked = instance, True
        if request.trial is not None and answer.response.status < 400:
            self._in_background(self._run_trial(request.call, request.trial))
            request.trial = None

    def _wrong(self, request: Request, attempt: Attempt) -> Attempt:
        """Raises `Missed` to ask another instance, for as long as the call has attempts left.

        Two that fail alike prove nothing against the request, since both may be sick.
        """
        assert attempt.wrong is not None
        if request.sticky is None:
            self.leases.give_back(attempt.lease, "unused")
        request.failed(attempt, attempt.wrong.detail)
        request.wrong = attempt
        if request.is_repeatable and len(request.avoid) < _ATTEMPTS:
            raise Missed("wrong", attempt.wrong.detail)
        return self._unopposed(request, attempt)

    def _unopposed(self, request: Request, attempt: Attempt) -> Attempt:
        """A wrong reply on which no better opinion is to be had. It may raise `InstanceLost`."""
        call, lease, wrong = request.call, attempt.lease, attempt.wrong
        assert wrong is not None
        if sum(failure.attempt.wrong is not None for failure in request.failures) > 1:
            return attempt
        self.judge.wrong_unopposed(call, attempt, is_bound=bool(request.sticky or call.pin))
        if wrong.may_be_answer:
            return attempt
        self.judge.report(lease, wrong.kind, f"{call}: {wrong.detail}")
        self.leases.give_back(lease, "unused")
        why = "and no other instance could be asked" if request.is_repeatable else _why_not(request)
        raise self._lost(call, lease, wrong.detail, why)

    async def _missed(self, request: Request, attempt: Attempt, missed: Missed) -> None:
        call, lease = request.call, attempt.lease
        self.leases.refuse_if_closed()
        if missed.how in ("busy", "stale", "starved"):
            if missed.how == "busy":
                request.refused(lease.claim.instance, missed.retry_after)
            if request.sticky is None:
                self.leases.give_back(lease, "unused")
            return
        await self.judge.missed(call, attempt, missed)
        if missed.how == "lost" and not request.judges_itself:
            await self._poison.failed(call, lease.claim.instance, attempt.began, self.leases)
        if missed.how == "refused" and request.sticky is None:
            return
        if missed.how == "refused" and request.judges_itself:
            raise NotSent(missed.detail) from None
        request.failed(attempt, missed.detail)
        if not request.is_repeatable:
            raise self._lost(call, lease, missed.detail, _why_not(request)) from None
        if len(request.avoid) >= _ATTEMPTS and request.hedge is None:
            raise self._lost(call, lease, missed.detail, "its third instance") from None

    def _lost(self, call: Call, lease: CachedLease, detail: str, why: str) -> InstanceLost:
        where = f"slot {lease.claim.slot} of {self._info.name!r}"
        return InstanceLost(f"{call} failed on {where}, {why}: {detail}.")

    # Copies of a repeatable call

    def _hedge(self, overdue: set[CachedLease]) -> None:
        """Their instances may be frozen, or busy with these very calls. So each runs twice."""
        for request, attempt in list(self._under_way.items()):
            if attempt and attempt.lease in overdue and request.is_repeatable and request.may_hedge:
                request.may_hedge = False
                if len(request.avoid) < _ATTEMPTS - 1:
                    request.hedge = self._in_background(self._run_hedge(request, attempt))

    async def _run_hedge(self, request: Request, overdue: Attempt) -> Attempt:
        """If it loses, it runs on: a server that is busy with it would seem hung otherwise."""
        copy = Request(request.call, None, request.may_stream, request.share)
        copy.avoid, copy.may_hedge = (*request.avoid, overdue.lease.claim.instance), False
        try:
            answer = await self._fail_over(copy, Missed("lost", "its instance is silent"))
        finally:
            self._under_way.pop(copy, None)
        overdue.deadline.overtake()
        return answer

    async def _hedged(self, request: Request) -> Attempt | None:
        """What its copy has come to, if it has one. That has made its further attempts."""
        if request.hedge is None:
            return None
        answer = await asyncio.shield(request.hedge)
        request.hedge = None
        return answer

    def _discard(self, hedge: asyncio.Task[Attempt]) -> None:
        if not hedge.cancelled() and hedge.exception() is None and hedge.result().has_more:
            self.finish(hedge.result())

    async def _run_trial(self, call: Call, lease: CachedLease) -> None:
        """The call has worked elsewhere, so nobody waits for this copy, and it has no excuse."""
        attempt = Attempt(self._sender, call, lease, None)
        try:
            await attempt.send(may_stream=False)
            if attempt.wrong is None:
                self.leases.give_back(lease, "worked")
                self.judge.answered(call, attempt)
            else:
                self.judge.wrong_unopposed(call, attempt, is_bound=False)
        except Missed as missed:
            if missed.how == "busy":
                busy = Accused(lease.claim.instance, "busy", rest=missed.retry_after)
                client.accuse(self._info, busy)
            elif missed.how in ("lost", "refused") and self.leases.holds(lease):
                await self.judge.missed(call, attempt, missed)
        except EnvPoolError:  # its reply is too large, which says nothing
            pass
        finally:
            self.leases.give_back(lease, "unused")

    def _in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(work)
        self._copies.add(task)
        task.add_done_callback(self._copies.discard)
        return task


def _why_not(request: Request) -> str:
    if request.sticky is not None:
        return "which it was bound to"
    return "and may have run, so it is not repeated without idempotent=True"
