"""Decides whom a call's failure is held against, and tells the pool."""

from __future__ import annotations

import logging
import time

from envpool_mgr._clock import now
from envpool_mgr._core.events import Accused, Outcome
from envpool_mgr._loop_thread import on_loop
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._pool import client
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.calls import Call, Missed
from envpool_mgr._services.evidence import Evidence
from envpool_mgr._services.lease_cache import CachedLease, LeaseCache
from envpool_mgr._services.request import Request

logger = logging.getLogger("envpool_mgr.services")


class Judge:
    """Silence and broken connections speak for themselves. A reply counts against an instance
    only beside a better one from a peer.
    """

    def __init__(self, leases: LeaseCache) -> None:
        self._leases, self._info = leases, leases.info
        self.evidence = Evidence()
        self.answered_at: dict[int, float] = {}

    def report(self, lease: CachedLease, kind: str, detail: str) -> None:
        """Logs, counts and journals a fault."""
        name, claim, tally = self._info.name, lease.claim, self._leases.tally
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

    def answered(self, call: Call, attempt: Attempt) -> None:
        slot = attempt.lease.claim.slot
        self.answered_at[slot] = now()
        if self.evidence and attempt.response.status < 400:
            for outlier in self.evidence.answered(call.route, slot, attempt.began):
                client.accuse(self._info, Accused(outlier, "outlier", f"{call}, again and again"))

    def answered_at_last(self, request: Request, answer: Attempt) -> None:
        """So the request is sound, and the instances that failed or refused it are not."""
        call, refusals = request.call, request.refusals or {}
        if answer.lease.claim.instance not in refusals:
            for instance, refusal in refusals.items():
                rest = refusal.retry_after and max(0.0, refusal.due - now())
                client.accuse(self._info, Accused(instance, "busy", rest=rest))
        for attempt, ended, detail in request.failures if answer.response.status < 400 else ():
            instance, detail = attempt.lease.claim.instance, f"{call}: {detail}"
            charge = self.evidence.proven(call.route, instance, attempt.began, ended)
            if attempt.wrong is not None:
                self.report(attempt.lease, attempt.wrong.kind, detail)
            if charge == "outlier" or (charge and attempt.wrong):  # or it is suspect already
                client.accuse(self._info, Accused(instance, charge, detail))

    def wrong_unopposed(self, call: Call, attempt: Attempt, *, is_bound: bool) -> None:
        """For a wrong reply on which there is no second opinion.

        A call that `is_bound` to its instance proves nothing: a peer never gets its like.
        """
        instance = attempt.lease.claim.instance
        if attempt.lease.claim.is_trial and not is_bound:
            client.accuse(self._info, Accused(instance, "outlier", f"{call}, in its trial"))
        elif not is_bound and self.evidence.unproven(call.route, instance):
            client.accuse(self._info, Accused(instance, "busy"))  # or it would draw every call

    async def missed(self, call: Call, attempt: Attempt, missed: Missed) -> None:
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
            outcome = self._of_silence(call, attempt) if missed.kind == "timeout" else "suspect"
            self._leases.give_back(lease, outcome, detail)

    def abandoned(self, call: Call, attempt: Attempt) -> None:
        """If callers always gave up just before the time-out, a hung instance would stay in."""
        waited = attempt.deadline.elapsed
        if waited > attempt.deadline.timeout / 2 and self._leases.holds(attempt.lease):
            detail = f"{call}: its caller gave up after {waited:.3g} s"
            if (outcome := self._of_silence(call, attempt)) != "unused":
                self.report(attempt.lease, "timeout", detail)
                self._leases.give_back(attempt.lease, outcome, detail)

    def _of_silence(self, call: Call, attempt: Attempt) -> Outcome:
        """A slow request says nothing about a server that answered others late into its wait."""
        claim, halfway = attempt.lease.claim, (attempt.began + now()) / 2
        if self.answered_at.get(claim.slot, 0) > halfway or attempt.deadline.is_overtaken:
            return "unused"
        self.evidence.timed_out(call.route, claim.instance)
        return "broken" if claim.is_trial else "unanswered"
