"""Finds the instances that fail what their peers answer, route by route, and tells the pool."""

from __future__ import annotations

from dataclasses import dataclass

from envpool_mgr._clock import now
from envpool_mgr._core.events import Accused, Charge, InstanceId
from envpool_mgr._pool import client
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.lease_cache import LeaseCache
from envpool_mgr._services.request import Request

# An outlier has failed so many requests that a peer then answered. A good answer of its own takes
# a part of one away, so it has to fail over a fifth.
_PROVEN_FAILURES, _FORGIVEN = 5.0, 0.25
# Or, where no request can be repeated: so often in a row it has failed, and a peer then answered.
_ROUNDS = 8
_MEMORY_SECONDS = 600.0
_MOST_ROUTES = 256


@dataclass
class _Case:
    generation: int
    # When its last failure that counted was seen. Calls that began earlier met the same trouble.
    failed_at: float = 0.0
    proven: float = 0.0
    rounds: int = 0
    awaits_peer: bool = False


class Outliers:
    """A reply counts against an instance only beside a better one from a peer."""

    def __init__(self, leases: LeaseCache) -> None:
        self._leases = leases
        self._cases: dict[str, dict[int, _Case]] = {}

    def answered_at_last(self, request: Request, answer: Attempt) -> None:
        """So the request is sound, and the instances that failed or refused it are not."""
        call, refusals, better = request.call, request.refusals or {}, answer.lease.claim.instance
        for instance, refusal in refusals.items() if better not in refusals else ():
            rest = refusal.retry_after and max(0.0, refusal.due - now())
            client.accuse(self._leases.info, Accused(instance, "busy", rest=rest))
        for failure in request.failures if answer.response.status < 400 else ():
            instance, detail = failure.lease.claim.instance, f"{call}: {failure.detail}"
            if failure.wrong is not None:
                self._leases.report(failure.lease, failure.wrong.kind, detail)
            case = self._case(call.route, instance)
            if (
                instance == better
                or instance[1] < case.generation
                or failure.began < case.failed_at
            ):
                continue
            case.failed_at, case.proven = failure.ended, case.proven + 1
            if case.proven >= _PROVEN_FAILURES:
                self._accuse(instance, "outlier", detail)
            elif failure.wrong is not None:  # or it is suspect already
                self._accuse(instance, "wrong", detail)

    def unopposed(self, attempt: Attempt, *, is_bound: bool) -> None:
        """For a wrong reply on which there is no second opinion.

        A call that `is_bound` to its instance proves nothing: a peer never gets its like.
        """
        call, claim = attempt.call, attempt.lease.claim
        if is_bound:
            return
        if claim.is_trial:
            self._accuse(claim.instance, "outlier", f"{call}, in its trial")
            return
        case = self._case(call.route, claim.instance)
        if not (case.rounds or case.awaits_peer):  # so one that was working can fail this too
            for other in self._cases[call.route].values():
                other.rounds = 0
        if not case.awaits_peer:
            case.awaits_peer, case.failed_at = True, now()
        if case.rounds > 1:
            self._accuse(claim.instance, "busy", "")  # or it would draw every call

    def timed_out(self, attempt: Attempt) -> None:
        """Its trial is then to be on this route."""
        case = self._case(attempt.call.route, attempt.lease.claim.instance)
        case.failed_at = case.failed_at or now()

    def answered(self, route: str, attempt: Attempt) -> None:
        """An instance has answered well, which may show others to be outliers."""
        if (cases := self._cases.get(route)) is None:
            return
        slot = attempt.lease.claim.slot
        for index, case in list(cases.items()):
            if index == slot:
                case.proven, case.rounds, case.awaits_peer = case.proven - _FORGIVEN, 0, False
            elif case.awaits_peer and attempt.began > case.failed_at:
                case.rounds, case.awaits_peer = case.rounds + 1, False
                if case.rounds >= _ROUNDS:
                    detail = f"{attempt.call}, again and again"
                    self._accuse((index, case.generation), "outlier", detail)
            if (index == slot and case.proven <= 0) or not _is_recent(case):
                del cases[index]
        if not cases:
            del self._cases[route]

    def is_fair_trial(self, route: str, slot: int) -> bool:
        """To list its models is no proof that it can generate again."""
        failed = [at for at, cases in self._cases.items() if _is_recent(cases.get(slot))]
        return not failed or route in failed

    def _accuse(self, instance: InstanceId, charge: Charge, detail: str) -> None:
        client.accuse(self._leases.info, Accused(instance, charge, detail))

    def _case(self, route: str, instance: InstanceId) -> _Case:
        cases = self._cases[route] = self._cases.pop(route, {})
        if len(self._cases) > _MOST_ROUTES:
            del self._cases[next(iter(self._cases))]
        slot, generation = instance
        if slot not in cases or cases[slot].generation < generation:
            cases[slot] = _Case(generation)
        return cases[slot]


def _is_recent(case: _Case | None) -> bool:
    return case is not None and case.failed_at > now() - _MEMORY_SECONDS
