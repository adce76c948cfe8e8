"""Sends a call to one instance, and keeps account of how that went."""

from __future__ import annotations

import asyncio
import copy

from envpool_mgr._clock import now
from envpool_mgr._loop_thread import on_loop
from envpool_mgr._services.attempt import Attempt, Sender
from envpool_mgr._services.calls import Call, Missed
from envpool_mgr._services.lease_cache import CachedLease, LeaseCache
from envpool_mgr._services.outliers import Outliers
from envpool_mgr._services.request import Request
from envpool_mgr._services.session import Aliases, Entry, Session
from envpool_mgr._services.traffic import Control, Traffic

# A control may take so many times as long as it once took, or as a probe may take.
_CONTROL_SLACK = 5


class Exchanges:
    def __init__(
        self, sender: Sender, leases: LeaseCache, traffic: Traffic, outliers: Outliers
    ) -> None:
        self.sender, self.leases, self.traffic, self.outliers = sender, leases, traffic, outliers

    async def send(self, call: Call, lease: CachedLease, request: Request | None = None) -> Attempt:
        """However it ends, the attempt tells. One that `has_more` still counts as running."""
        load = self.traffic.load(lease.claim.instance)
        if load.examiner is not None:
            await load.await_examination()
        attempt = Attempt(self.sender, call, lease, request.share if request else None)
        attempt.load = load
        if request is not None:
            request.last = attempt
        if load.running:
            load.crowded_at = attempt.began
        load.running += 1
        try:
            await attempt.send(may_stream=request is not None and request.may_stream)
        except Missed as missed:
            attempt.missed = missed
            load.may_have_backlog |= missed.kind == "timeout"
            self.leases.refuse_if_closed()
        except asyncio.CancelledError:
            load.may_have_backlog = True
            self._abandoned(attempt)
            raise
        finally:
            load.running -= not attempt.has_more
        attempt.ended, attempt.was_alone = now(), load.crowded_at < attempt.began
        return attempt

    async def repeat(
        self, entry: Entry, lease: CachedLease, aliases: Aliases, patience: float
    ) -> Attempt:
        """Sends a recorded call, and again for so long while it is put off."""
        deadline, delay = now() + patience, 0.01
        while True:
            attempt = await self.send(aliases.for_server(entry.call), lease)
            if attempt.missed is None:
                aliases.learn(entry, attempt.reply())
                is_put_off = attempt.symptom == "busy" and attempt.response.status != entry.status
            else:
                is_put_off = attempt.missed.how in ("stale", "starved")
            delay = max(min(2 * delay, 2.0), (attempt.wrong and attempt.wrong.retry_after) or 0.0)
            if not is_put_off or now() + delay > deadline:
                return attempt
            await asyncio.sleep(delay)

    async def run_control(self, control: Control, lease: CachedLease) -> Attempt:
        """Returns the attempt at which it has failed, or else its last."""
        aliases, usual = Aliases(), self.leases.info.timeouts["probe_timeout"]
        for entry in control.entries:
            call = copy.copy(entry.call)
            if entry is control.entries[-1]:
                limit = _CONTROL_SLACK * max(control.seconds, usual)
                call.timeout = min(call.timeout or self.sender.timeout, limit)
            attempt = await self.repeat(entry._replace(call=call), lease, aliases, 0.1)
            if fails(attempt, entry):
                break
        return attempt

    def note_answer(self, attempt: Attempt, session: Session | None) -> None:
        call, status, time = attempt.call, attempt.response.status, attempt.ended
        attempt.load.answered_at = time
        if status < 400:
            name = call.route
            route = self.traffic.worked(name, attempt.load)
            if session is not None or (call.idempotent and time > route.full_until):
                route.keep(call, status, time - attempt.sent_at, session)
            self.outliers.answered(name, attempt)

    async def hand_back(self, attempt: Attempt) -> None:
        """Reports an attempt that has had no reply, and gives up its lease."""
        claim, missed = attempt.lease.claim, attempt.missed
        assert missed is not None
        try:
            if missed.kind == "disconnect":
                await on_loop(claim.just_died())
        finally:
            if claim.lost is not None:
                missed.kind, missed.detail = "crash", claim.lost
            self._hand_back(attempt, missed)

    def _hand_back(self, attempt: Attempt, missed: Missed) -> None:
        lease, detail = attempt.lease, f"{attempt.call}: {missed.detail}"
        if not self.leases.holds(lease):
            return
        self.leases.report(lease, missed.kind, detail)
        if attempt.is_excused:
            self.leases.give_back(lease, "unused")
        elif missed.kind == "timeout":
            self.outliers.timed_out(attempt)
            self.leases.give_back(lease, "broken" if lease.claim.is_trial else "unanswered", detail)
        else:
            self.leases.give_back(lease, "suspect", detail)

    def _abandoned(self, attempt: Attempt) -> None:
        """If callers always gave up just before the time-out, a hung instance would stay in."""
        waited = attempt.deadline.elapsed
        if waited > attempt.deadline.timeout / 2 and not attempt.has_served_others:
            why = f"its caller gave up after {waited:.3g} s"
            self._hand_back(attempt, Missed("lost", why, "timeout"))


def fails(attempt: Attempt, entry: Entry) -> bool:
    """Whether a recorded call has done worse this time."""
    was_as_bad = attempt.wrong is not None and attempt.response.status == entry.status >= 400
    return attempt.symptom is not None and not was_as_bad
