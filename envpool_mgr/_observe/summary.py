"""The one summary of a run that had faults: what failed, what it cost, and what to change."""

from __future__ import annotations

import atexit
import logging
import math
import os
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping

from envpool_mgr._core.commands import PLANNED
from envpool_mgr._observe import words
from envpool_mgr._observe.counts import Counts, Tally
from envpool_mgr._observe.lost_time import LOST_KINDS, LostKind, LostTime, Span
from envpool_mgr._observe.stalls import Caller
from envpool_mgr._observe.status import PoolStatus

logger = logging.getLogger("envpool_mgr.summary")

_LEAST_WORTH_SAVING_SECONDS = 1.0


class _Run:
    """This process's envs and clients of one name that have met faults."""

    def __init__(self) -> None:
        self.open = weakref.WeakSet[Tally]()
        # All that a summary needs of each, since that may be collected before it is closed.
        self.parts: dict[int, tuple[Counts, Caller]] = {}


# By the name, and the address of the pool if there is one.
_runs: dict[tuple[str, str | None], _Run] = {}
# By a pool's address: the faults that have been summed up here, and that it need not repeat.
_told = Counter[str | None]()


def met_fault(name: str, address: str | None, tally: Tally) -> None:
    """Its run gets a summary when the last such tally is `closed`, or else at exit."""
    run = _runs.setdefault((name, address), _Run())
    run.open.add(tally)
    run.parts[id(tally.counts)] = tally.counts, tally.stalls.caller


def closed(tally: Tally) -> None:
    for key, run in list(_runs.items()):
        if tally in run.open:
            run.open.discard(tally)
            if not run.open:
                _sum_up(key)


def pool_closed(status: PoolStatus, address: str) -> None:
    """Covers all of its holders. It says nothing if their summaries have told of every fault."""
    _runs.pop((status.name, address), None)
    told, slots = _told.pop(address, 0), status.slots
    failures = sum(n for slot in slots for why, n in slot.restarts.items() if why not in PLANNED)
    # An instance may fail between two calls, so that callers meet no fault and only have to wait.
    has_held_up = failures and status.seconds_lost >= _LEAST_WORTH_SAVING_SECONDS
    if sum(status.counts.faults.values()) > told or (has_held_up and not told):
        seconds = time.time() - status.started_at
        _log(status.name, status.counts, status.loss.by_kind, seconds, failures)


def _log(
    name: str, counts: Counts, lost: Mapping[LostKind, float], seconds: float, failures: int = 0
) -> None:
    faults = ", ".join(f"{n} {kind}" for kind, n in Counter(counts.faults).most_common() if n)
    facts = {
        "Faults": faults,
        "Instances that failed": failures,
        "Episodes cut": counts.episodes["fault"],
        "Resumed": counts.resumes["resumed"],
    }
    what = " ".join(f"{fact}: {value}." for fact, value in facts.items() if value)
    cost = words.time_lost(lost, seconds)
    logger.warning("Summary of %r. %s\n%s\n%s", name, what, cost, _advice(counts, lost))


def _advice(counts: Counts, lost: Mapping[LostKind, float]) -> str:
    kind = max(LOST_KINDS, key=lost.__getitem__)
    is_service = not counts.steps and any(counts.calls["request"].buckets)
    if kind == "wait":
        change = "give the pool a spare instance: raise its size, or its spares and max_size, by 1"
    elif kind == "replay" and not is_service:
        change = "give the env envpool_snapshot and envpool_restore, so that a replay is short"
    elif kind == "replacement":
        change = "give the pool a spare instance, and " * bool(lost["wait"]) + (
            "make the env quicker to build"  # an episode is never resumed on a standby
            if counts.resumes["resumed"]
            else "raise standby by 1, so that another env stands built and reset"
        )
    elif kind == "hang" and counts.faults["timeout"] and is_service:
        change = "give the calls a shorter timeout"
    elif kind == "hang" and counts.faults["timeout"]:
        change = (
            "shorten step_timeout, or reset_timeout if resets hang. The slowest step that worked "
            f"took {words.duration(counts.slowest_step)}"
        )
    else:
        change = "remove the cause of the faults, which their warnings name"
    small = " It would save under a second." * (lost[kind] < _LEAST_WORTH_SAVING_SECONDS)
    return f"To save most, {change}.{small}"


def _sum_up(key: tuple[str, str | None]) -> None:
    (name, address), counts, parts = key, Counts(), _runs.pop(key, _Run()).parts.values()
    if not parts:  # another thread was quicker
        return
    for part, _ in parts:
        counts.add(part)
    _told[address] += sum(counts.faults.values())
    callers = {caller for _, caller in parts}
    seconds = time.monotonic() - min(caller.began for caller in callers)
    _log(name, counts, _united(callers), seconds)


def _united(callers: Iterable[Caller]) -> dict[LostKind, float]:
    """Several threads may have stood still at once. Each kind then gives up the same share."""
    union, seconds = LostTime(), dict.fromkeys(LOST_KINDS, 0.0)
    apart = 0.0
    for caller in callers:
        for began, ended in caller.lost.periods_after(-math.inf):
            union.add(Span("wait", began, ended))
            apart += ended - began
        for kind, own in caller.lost.by_kind().items():
            seconds[kind] += own
    share = union.seconds / apart if apart else 1.0
    return {kind: each * share for kind, each in seconds.items()}


@atexit.register
def _sum_up_the_rest() -> None:
    for key in list(_runs):
        _sum_up(key)


def _forget() -> None:
    _runs.clear()
    _told.clear()


os.register_at_fork(after_in_child=_forget)
