"""What the caller gets of a call that has not worked: a proof, or a loss."""

from __future__ import annotations

from envpool_mgr._errors import InstanceLost, PoisonInput
from envpool_mgr._observe.counts import ResumeOutcome
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.lease_cache import LeaseCache
from envpool_mgr._services.outliers import Outliers
from envpool_mgr._services.request import Request
from envpool_mgr._services.session import Session
from envpool_mgr._services.traffic import Traffic


class Endings:
    def __init__(self, leases: LeaseCache, traffic: Traffic, outliers: Outliers) -> None:
        self._leases, self._info = leases, leases.info
        self._traffic, self._outliers = traffic, outliers

    def blame(self, request: Request) -> Attempt:
        call, session, last = request.call, request.session, request.failures[-1]
        if session is not None:
            self._leases.tally.counts.resumes["reproduced"] += 1
        if last.wrong is not None and not last.has_broken_it:
            answer = request.reply() or last
            answer.is_proved = True
            if session is not None:
                session.record(call, session.aliases.for_caller(answer.reply()))
            return answer
        if not (request.needs_proof or last.has_broken_it):
            raise self.lost(last, "its third instance")
        for failure in request.failures if last.wrong is not None else ():
            self._leases.replace(failure.lease.claim.instance, f"fails all work after {call}")
        if session is None:
            self._traffic.refuse(call)
        else:
            session.accept_difference()
            if last.wrong is not None and session.lease is not None:
                self._leases.give_back(session.lease, "unused")
        raise PoisonInput(
            f"{call} with a body of {len(call.body or b'')} bytes brings down, breaks or hangs its "
            f"server, also when it runs alone on one that works. The last time: {last.detail}."
        )

    def give_up(self, request: Request) -> Attempt:
        """Nothing is proved. Returns the server's own reply if there is one that it may get."""
        call, session, answer = request.call, request.session, request.reply()
        if answer is not None and answer.wrong is not None:
            is_only = sum(failure.wrong is not None for failure in request.failures) == 1
            if is_only:
                self._outliers.unopposed(answer, is_bound=bool(session or call.pin))
            if answer.wrong.may_be_answer or call.is_tool or not is_only:
                if session is not None:
                    session.record(call, session.aliases.for_caller(answer.reply()))
                return answer
            self._leases.report(answer.lease, answer.wrong.kind, f"{call}: {answer.detail}")
        if session is not None and session.lease is None and session.unprepared:
            raise InstanceLost(f"No instance of {self._info.name!r} is clean: {session.unprepared}")
        if session is not None:
            outcome, why = session.why_not_resumed()
            last = request.failures[-1].detail if request.failures else None
            cause = last or (session.lease and session.lease.claim.lost) or "it was given up"
            self.end_block(session, outcome, f"{cause}, and {why}")
            raise InstanceLost(
                f"{call} has lost its instance of {self._info.name!r}: {session.end}."
            )
        if not request.failures:
            raise InstanceLost(f"{call} has found no instance of {self._info.name!r} that works.")
        if not call.idempotent:
            why = "and may have run, so it is not repeated without idempotent=True"
            if request.findings[-1].symptom == "cut":
                self._traffic.remember(call, request.findings)
        elif not request.may_repeat:
            why = "which does other work, so it is not repeated"
        elif request.outcomes[-1] == "no instance":
            why = "and there is no other instance"
        else:
            why = f"its last of {len(request.failures)} attempts"
        raise self.lost(request.failures[-1], why)

    def end_block(self, session: Session, outcome: ResumeOutcome, why: str) -> None:
        if session.end is None and session.lease is not None:
            session.end = why
            self._leases.tally.counts.resumes[outcome] += session.resumes
            self._leases.give_back(session.lease, "unused")

    def lost(self, attempt: Attempt, why: str) -> InstanceLost:
        where = f"slot {attempt.lease.claim.slot} of {self._info.name!r}"
        return InstanceLost(f"{attempt.call} failed on {where}, {why}: {attempt.detail}.")
