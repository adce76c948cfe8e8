"""Weighs what each instance has failed against what its peers have answered, route by route."""

from __future__ import annotations

from dataclasses import dataclass

from envpool_mgr._clock import now
from envpool_mgr._core.events import Charge, InstanceId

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


class Evidence:
    """It is false while nothing speaks against any instance."""

    def __init__(self) -> None:
        self._cases: dict[str, dict[int, _Case]] = {}

    def __bool__(self) -> bool:
        return bool(self._cases)

    def proven(self, route: str, instance: InstanceId, began: float, ended: float) -> Charge | None:
        """A peer has answered the very request that the instance failed."""
        case = self._case(route, instance)
        if instance[1] < case.generation or began < case.failed_at:
            return None
        case.failed_at, case.proven = ended, case.proven + 1
        return "outlier" if case.proven >= _PROVEN_FAILURES else "wrong"

    def unproven(self, route: str, instance: InstanceId) -> bool:
        """It has failed a request that any instance might have got. Returns whether to rest it."""
        case = self._case(route, instance)
        if not (case.rounds or case.awaits_peer):  # so one that was working can fail this too
            for other in self._cases[route].values():
                other.rounds = 0
        if not case.awaits_peer:
            case.awaits_peer, case.failed_at = True, now()
        return case.rounds > 1

    def timed_out(self, route: str, instance: InstanceId) -> None:
        """Its trial is then to be on this route."""
        case = self._case(route, instance)
        case.failed_at = case.failed_at or now()

    def answered(self, route: str, slot: int, began: float) -> list[InstanceId]:
        """An instance has answered well. Returns those that this shows to be outliers."""
        cases, outliers = self._cases.get(route, {}), []
        for index, case in list(cases.items()):
            if index == slot:
                case.proven, case.rounds, case.awaits_peer = case.proven - _FORGIVEN, 0, False
            elif case.awaits_peer and began > case.failed_at:
                case.rounds, case.awaits_peer = case.rounds + 1, False
                outliers += [(index, case.generation)] * (case.rounds >= _ROUNDS)
            if (index == slot and case.proven <= 0) or not _is_recent(case):
                del cases[index]
        if not cases:
            self._cases.pop(route, None)
        return outliers

    def is_credible(self, route: str, slot: int) -> bool:
        """Whether its failure says anything about a request."""
        case = self._cases.get(route, {}).get(slot)
        return case is None or case.proven < 1

    def is_fair_trial(self, route: str, slot: int) -> bool:
        """To list its models is no proof that it can generate again."""
        failed = [at for at, cases in self._cases.items() if _is_recent(cases.get(slot))]
        return not failed or route in failed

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
