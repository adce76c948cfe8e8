"""Sees a call through: one loop that does what the policy says, for plain and sticky calls."""

from __future__ import annotations

import asyncio
import contextlib
import random
from dataclasses import dataclass
from typing import Any

from envpool_mgr._clock import now
from envpool_mgr._core.events import Preference
from envpool_mgr._core.experiment import Finding
from envpool_mgr._errors import InstanceLost, PoolUnavailable
from envpool_mgr._loop_thread import on_loop
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._services.alarms import Alarms
from envpool_mgr._services.attempt import Attempt, Sender
from envpool_mgr._services.calls import Call, Missed, ReplyRule
from envpool_mgr._services.choosing import Chooser
from envpool_mgr._services.connections import open_session
from envpool_mgr._services.endings import Endings
from envpool_mgr._services.exchanges import Exchanges
from envpool_mgr._services.lease_cache import CachedLease, LeaseCache
from envpool_mgr._services.outliers import Outliers
from envpool_mgr._services.policy import SEND, Step, next_step
from envpool_mgr._services.remedies import Remedies
from envpool_mgr._services.request import Request
from envpool_mgr._services.room import Share
from envpool_mgr._services.session import Aliases, Session
from envpool_mgr._services.side_calls import SideCalls
from envpool_mgr._services.traffic import Traffic
from envpool_mgr._services.visit import Visit

# Stands for the call of a block that only needs an instance with its state.
_NO_CALL = Call("REPLAY", "/")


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
        self.leases = LeaseCache(info, lambda leases: self._side_calls.look_at_silent(leases))
        self._info, self._limits = info, limits
        session = open_session(verbatim=verbatim)
        self._sender = Sender(
            session, Alarms(), limits.timeout, limits.max_reply_bytes, fault_on, verbatim
        )
        self._traffic, self._outliers = Traffic(limits.poison_timeout), Outliers(self.leases)
        self._exchanges = Exchanges(self._sender, self.leases, self._traffic, self._outliers)
        self._chooser = Chooser(self.leases, self._outliers, limits.acquire_timeout)
        self._durations = self.leases.tally.counts.calls["request"]
        self._under_way: set[Request] = set()
        self.leases.tally.in_flight = self._under_way.__len__
        self._remedies = Remedies(self.leases, self._traffic, self._chooser)
        self._endings = Endings(self.leases, self._traffic, self._outliers)
        self._side_calls: SideCalls = SideCalls(self._exchanges, self._under_way, self._see_through)

    async def close(self) -> None:
        try:
            await self.leases.close()
            self._side_calls.cancel()
        finally:
            await self._sender.session.close()

    async def send(
        self,
        call: Call,
        session: Session | None = None,
        may_stream: bool = False,
        share: Share | None = None,
    ) -> Attempt:
        """Returns an attempt that has a reply. If that `has_more`, it must go to `finish`."""
        request = Request(call, session, may_stream, share)
        if session is None and (earlier := self._traffic.earlier_findings(call)):
            request.findings = earlier
        self._under_way.add(request)
        try:
            answer: Attempt = await self._see_through(request)
            return answer
        finally:
            self._under_way.remove(request)
            self._durations.observe(now() - request.began)

    async def settle(self, session: Session) -> None:
        """Makes sure that the block has an instance with its state."""
        await self._see_through(Request(_NO_CALL, session, False, None))

    async def rehearse(self, session: Session) -> list[float]:
        """Ends the block, and replays it on a fresh instance to learn how long its calls take.

        It gives 0 for a call that was not alone there, and stops at the first that fails.
        """
        seconds, aliases, old = list[float](), Aliases(), session.lease
        if old is None or session.gap or session.end:
            return seconds
        session.end, old.is_spent = "its block has ended", old.is_spent or self.leases.is_disposable
        self.leases.give_back(old, "unused")
        others = Preference((old.claim.instance,))
        with contextlib.suppress(InstanceLost, PoolUnavailable), contextlib.ExitStack() as held:
            lease = await self.leases.take(self._limits.acquire_timeout, others)
            lease.is_spent = self.leases.is_disposable
            held.callback(self.leases.give_back, lease, "unused")
            if session.prepare is not None:
                await session.prepare(lease)
            for entry in session.entries:
                attempt = await self._exchanges.repeat(entry, lease, aliases, 0.0)
                if attempt.missed is not None or attempt.response.status != entry.status:
                    break
                seconds.append((attempt.ended - attempt.began) * attempt.was_alone)
        return seconds

    async def read(self, attempt: Attempt) -> bytes:
        """The next part of a stream. Raises `InstanceLost` if it is cut or aborted."""
        try:
            part = await attempt.read()
        except Missed as missed:
            self.leases.refuse_if_closed()
            attempt.missed = missed
            if missed.how == "wrong":
                self.leases.report(attempt.lease, missed.kind, f"{attempt.call}: {missed.detail}")
                self._outliers.unopposed(attempt, is_bound=attempt.call.pin is not None)
                self.leases.give_back(attempt.lease, "unused")
            else:
                await self._exchanges.hand_back(attempt)
            raise self._endings.lost(attempt, "in mid-stream") from None
        if part:
            attempt.load.answered_at = now()
            attempt.lease.vouch()
        else:
            attempt.ended = now()
            self._exchanges.note_answer(attempt, None)
        return part

    def finish(self, attempt: Attempt) -> None:
        attempt.close()
        attempt.load.running -= 1
        self.leases.give_back(attempt.lease, "worked")

    async def _see_through(self, request: Request) -> Any:
        """Returns the attempt with the answer, or for `_NO_CALL` the lease."""
        step = Step("send", 0.0, True, True) if len(request.findings) > 1 else SEND
        try:
            while True:
                if step.action == "blame input":
                    return self._endings.blame(request)
                if step.action == "give up":
                    return self._endings.give_up(request)
                if step.action != "send":
                    await self._remedies.restart(request, step)
                elif (answer := await self._send(request, step)) is not None:
                    return answer
                if request.hedge is not None:  # that copy has made its further attempts
                    answer, request.hedge = await asyncio.shield(request.hedge), None
                    return answer
                step = next_step(request.history(), await self._remedies.options(request))
                await self._pause(request, step)
        except PoolUnavailable:
            self.leases.refuse_if_closed()
            if request.reply() is not None:
                return self._endings.give_up(request)
            if request.session and not self._chooser.own_lease(request):
                self._endings.end_block(
                    request.session, "timeout", "no other instance could be had"
                )
            raise
        finally:
            if request.has_turn:
                request.session.turn.release()  # type: ignore[union-attr]
            if request.trial is not None:
                self.leases.give_back(request.trial, "unused")
            if request.hedge is not None:
                request.hedge.add_done_callback(self._discard)

    async def _pause(self, request: Request, step: Step) -> None:
        delay, last = step.delay * random.uniform(0.75, 1.0), request.last
        if request.outcomes[-1] == "busy" and request.session and last and last.wrong:
            delay = max(delay, last.wrong.retry_after or 0.0)
        if step.action not in ("blame input", "give up") and delay > 0:
            if delay >= self._chooser.time_left(request):
                raise PoolUnavailable(
                    f"No instance of {self._info.name!r} took {request.call} within "
                    f"acquire_timeout={self._limits.acquire_timeout:g} s. The last attempt: "
                    f"{last.detail if last else 'it found no instance'}."
                )
            await asyncio.sleep(delay)

    async def _send(self, request: Request, step: Step) -> Attempt | CachedLease | None:
        """None if the call has no answer yet."""
        call, session, leases = request.call, request.session, self.leases
        if session is not None:
            if session.turn.locked() or step is not SEND or not self._chooser.own_lease(request):
                await request.take_turn()
            if (old := session.lease) and old.claim.lost and leases.holds(old):
                leases.report(old, "crash", old.claim.lost)  # between two calls
                leases.give_back(old, "unused")
            if session.end is not None:
                raise InstanceLost(f"{call} was not sent, as its instance was lost: {session.end}.")
        is_plain = step is SEND and not (session or request.outcomes or call.pin)
        lease = (is_plain and leases.take_idle()) or await self._chooser.lease_for(request, step)
        request.may_reuse |= step.reuses
        if lease is None:
            request.note("no instance")
            request.sick = ()
            return None
        is_own = session is not None and lease is session.lease
        try:
            if request.refusals and not session and request.is_refused_by(lease.claim.instance):
                request.note("busy")  # so all others have refused it too
                return None
            if step.is_controlled or (session and not is_own):
                return await self._visit(request, lease, step)
            if call is _NO_CALL:
                return lease
            sent = session.aliases.for_server(call) if session else call
            attempt = await self._exchanges.send(sent, lease, request)
            if session is not None and (session.turn.locked() or attempt.symptom):
                await request.take_turn()
            if attempt.symptom is not None:
                await self._failed(request, attempt, None)
            elif session is None or lease is session.lease:
                return self._answered(request, attempt)
            else:
                request.note("unreached")  # another call has moved the block meanwhile
            return None
        finally:
            is_stream = request.last is not None and request.last.has_more
            if not (is_stream or (session and lease is session.lease)):
                leases.give_back(lease, "unused")

    async def _visit(
        self, request: Request, lease: CachedLease, step: Step
    ) -> Attempt | CachedLease | None:
        session, visit = request.session, Visit(self._exchanges, request, lease)
        if session is not None and session.lease not in (None, lease):
            lease.is_spent = self.leases.is_disposable
        began, sends_call = now(), request.call is not _NO_CALL
        is_replay = sends_call and session is not None
        with self.leases.tally.stalls.during("replay") if is_replay else contextlib.nullcontext():
            await visit.run(step, sends_call=sends_call)
        if visit.obstacle is not None:
            request.worked_seconds += now() - began
            await self._obstructed(request, lease, *visit.obstacle)
            return None
        attempt = visit.attempt
        if attempt is not None and attempt.symptom is not None:
            if session and attempt.symptom == "busy" and visit.is_faithful and not request.findings:
                self._move(session, lease, visit.aliases)
            await self._failed(request, attempt, visit.finding(attempt))
            if visit.has_broken_it:
                attempt.has_broken_it = True
                self.leases.replace(lease.claim.instance, f"fails all work after {request.call}")
            return None
        if session is not None:
            if not visit.is_faithful:
                request.passed(lease.claim.instance, has_run=attempt is not None)
                return None
            self._move(session, lease, visit.aliases)
        return lease if attempt is None else self._answered(request, attempt)

    async def _obstructed(
        self, request: Request, lease: CachedLease, outcome: Any, attempt: Attempt | None
    ) -> None:
        if outcome == "control failed":
            request.control_failed(lease.claim.instance)
        else:
            request.note(outcome)
        if attempt is not None and attempt.missed is not None:
            await self._exchanges.hand_back(attempt)
            if outcome == "control failed" and attempt.symptom == "silence" and attempt.was_alone:
                self.leases.replace(lease.claim.instance, f"hangs over a good {attempt.call}")
        elif attempt is not None and attempt.symptom == "error":
            self._traffic.failed(attempt.call, attempt.load, was_alone=False)

    def _move(self, session: Session, lease: CachedLease, aliases: Aliases) -> None:
        """The replay has been verified, so the old lease can go."""
        if (old := session.lease) is not lease:
            session.lease, session.aliases, lease.may_pass_on = lease, aliases, False
            session.on_move(lease)
            if old is not None:
                old.is_spent |= self.leases.is_disposable
                self.leases.give_back(old, "unused")
                lease.vouch()
                session.moves += 1
                self.leases.tally.counts.resumes["resumed"] += 1

    def _answered(self, request: Request, attempt: Attempt) -> Attempt:
        session, lease = request.session, attempt.lease
        if session is not None:
            session.record(request.call, session.aliases.for_caller(attempt.reply()))
        if session is None and not attempt.has_more:
            self.leases.give_back(lease, "worked")
        else:
            lease.vouch()
        if not attempt.has_more:
            self._exchanges.note_answer(attempt, session)
        if request.outcomes:
            self._outliers.answered_at_last(request, attempt)
        if (pin := request.pin) and pin.instance in (
            lease.claim.instance,
            *(request.refusals or ()),
        ):
            pin.instance, pin.has_worked = lease.claim.instance, True
        if request.trial is not None and attempt.response.status < 400:
            self._side_calls.start_trial(request.call, request.trial)
            request.trial = None
        return attempt

    async def _failed(self, request: Request, attempt: Attempt, finding: Finding | None) -> None:
        lease, missed, symptom = attempt.lease, attempt.missed, attempt.symptom
        instance = lease.claim.instance
        if symptom != "unreached":
            self._traffic.route(request.call.route).note_unanswered(request.call)
        if attempt.wrong is not None and symptom == "busy" and not request.doubts(attempt.wrong):
            request.refused(instance, attempt.wrong.retry_after)
            return
        if (
            symptom == "silence"
            and attempt.is_generation
            and await self._side_calls.is_healthy(attempt)
        ):
            request.may_repeat = False  # it would take as long anywhere
        if missed is not None and missed.how not in ("stale", "starved"):
            if finding is not None and finding.worked_before and not request.needs_proof:
                attempt.has_broken_it = not await on_loop(lease.claim.passes_probe())
            lease.is_spent |= self.leases.is_disposable and bool(
                request.session and request.is_repeatable
            )
            await self._exchanges.hand_back(attempt)
        if symptom == "unreached":
            request.note("unreached")
            return
        finding = finding or Finding(instance, symptom, attempt.was_alone and missed is not None)
        request.failed(attempt, finding)
        if not (symptom == "refusal" or finding.worked_after):
            self._traffic.failed(request.call, attempt.load, was_alone=finding.was_alone)
        if symptom == "error" and not request.is_repeatable and self._info.max_size == 1:
            self._remedies.replace_if_wedged(request, [instance])

    def _discard(self, hedge: asyncio.Task[Attempt]) -> None:
        if not hedge.cancelled() and hedge.exception() is None and hedge.result().has_more:
            self.finish(hedge.result())
