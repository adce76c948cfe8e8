"""A snapshot of a pool."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._core.commands import Reason
from envpool_mgr._core.slot import Slot, State
from envpool_mgr._observe.counts import Counts, Histogram
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._observe.lost_time import LOST_KINDS, LostKind, LostTime, Stall

RECENT_INCIDENTS = 50
LATELY_SECONDS = 600.0


@dataclass(frozen=True)
class Loss:
    """The seconds for which callers have stood still, those of the stalls that go on included."""

    by_kind: dict[LostKind, float]
    # In the last ten minutes.
    lately: float
    # One for each caller that stands still now, the longest first.
    stalls: tuple[Stall, ...]


def loss_of(lost: LostTime, stalls: Iterable[Stall], now: float) -> Loss:
    """`lost` has those stalls in it. `now` is the time on their clock."""
    offset, by_holder = time.time() - now, dict[str, Stall]()
    for stall in sorted(stalls, key=lambda each: LOST_KINDS.index(each.kind)):
        innermost = by_holder.get(stall.holder, stall)
        by_holder[stall.holder] = replace(innermost, since=min(innermost.since, stall.since))
    shown = (replace(stall, since=stall.since + offset) for stall in by_holder.values())
    lately = lost.seconds_after(now - LATELY_SECONDS)
    return Loss(lost.by_kind(), lately, tuple(sorted(shown, key=lambda stall: stall.since)))


@dataclass(frozen=True, kw_only=True)
class SlotStatus:
    """One slot. `endpoint`, `pid` and `started_at` (Unix time) are None while it is empty."""

    slot: int
    state: State
    generation: int
    holders: tuple[str, ...]
    restarts: dict[Reason, int]
    state_seconds: dict[State, float]
    last_failure: str | None
    endpoint: Endpoint | None
    pid: int | None
    started_at: float | None
    log_path: str | None
    # In a cluster: the instance's node, and what identifies the machine that `pid` belongs to.
    node: str | None = None
    machine: str | None = None
    # While it is starting or suspect: why its last probe failed.
    last_miss: str | None = None
    # It has been asked to stop, and does so once its leases are back; and to stay stopped.
    draining: bool = False
    drained: bool = False
    # The pool has shrunk without it. It is stopped, or will be once its leases are back.
    surplus: bool = False
    # It gets one call at a time until one works.
    on_trial: bool = False
    # The number of the last update that it has, of those that go to every instance; or 0.
    update: int = 0
    # How long an env that holds it has made no step or reset.
    idle_seconds: float = 0.0
    # Its latest fault, or restart for a failure: the Unix time, and a line of text.
    last_incident: tuple[float, str] | None = None
    # With `history=True`: the Unix time at which it entered each of its latest states.
    timeline: tuple[tuple[float, State], ...] = ()

    @property
    def uptime(self) -> float:
        """Ready seconds over the seconds in which it was meant to be up."""
        return _uptime([self])


def _uptime(slots: Iterable[SlotStatus]) -> float:
    spent = [each for slot in slots for each in slot.state_seconds.items() if each[0] != "stopped"]
    ready = sum(seconds for state, seconds in spent if state == "ready")
    return ready / (sum(seconds for _, seconds in spent) or 1.0)


def slot_status(
    slot: Slot,
    now: float,
    *,
    pid: int | None,
    started_at: float | None,
    endpoint: Endpoint | None = None,
    log_path: str | None = None,
    node: str | None = None,
    machine: str | None = None,
    last_incident: tuple[float, str] | None = None,
    idle_seconds: float = 0.0,
    is_vacant: bool = False,
    history: bool = False,
) -> SlotStatus:
    offset = time.time() - now
    return SlotStatus(
        slot=slot.index,
        state=slot.state,
        generation=slot.generation,
        holders=tuple(slot.leases.values()),
        restarts=dict(slot.restarts),
        state_seconds=slot.state_seconds(now),
        last_failure=slot.last_failure,
        endpoint=endpoint,
        pid=pid,
        started_at=started_at,
        log_path=log_path,
        node=node,
        machine=machine,
        last_miss=(slot.state in ("starting", "suspect") and slot.last_miss) or None,
        draining=slot.draining is not None or (slot.is_surplus and bool(slot.leases)),
        drained=slot.drained,
        surplus=slot.is_surplus or is_vacant,
        on_trial=slot.on_trial,
        update=slot.update or 0,
        idle_seconds=idle_seconds,
        last_incident=last_incident,
        timeline=tuple((at + offset, state) for at, state in tuple(slot.history))
        if history
        else (),
    )


@dataclass(frozen=True, kw_only=True)
class PoolStatus:
    """A pool at one moment, with the counts of every process that uses it."""

    name: str
    # Unix time. It is the pool's epoch: no lease is older.
    started_at: float
    slots: tuple[SlotStatus, ...]
    waiters: int
    counts: Counts
    loss: Loss
    acquire_durations: Histogram
    recovery_durations: Histogram
    last_failure: str | None
    # The slots' states, who holds what and the last failure, in words.
    summary: str = ""
    # Why it gives no more leases, once it is closed or has given up.
    ended: str | None = None
    calls_in_flight: int = 0
    # The most slots that the pool would use.
    max_size: int = 0
    # How many updates have gone to every instance.
    update: int = 0
    # The address of the status page that was served last.
    page: str | None = None
    # With `history=True`: the latest, oldest first.
    incidents: tuple[Incident, ...] = ()

    @property
    def seconds_lost(self) -> float:
        """For how long any caller has stood still. `loss.by_kind` says why."""
        return sum(self.loss.by_kind.values())

    @property
    def size(self) -> int:
        return sum(not (slot.surplus and slot.state == "stopped") for slot in self.slots)

    @property
    def desired(self) -> int:
        """How many slots should have an instance."""
        return sum(not (slot.drained or slot.surplus) for slot in self.slots)

    @property
    def cut_share(self) -> float:
        """The share of episodes that a fault has ended."""
        return self.counts.episodes["fault"] / (sum(self.counts.episodes.values()) or 1)

    @property
    def ready(self) -> int:
        """How many instances are healthy, leased or not."""
        return sum(slot.state == "ready" for slot in self.slots)

    @property
    def leases(self) -> int:
        return sum(len(slot.holders) for slot in self.slots)

    @property
    def restarts(self) -> int:
        return sum(sum(slot.restarts.values()) for slot in self.slots)

    @property
    def uptime(self) -> float:
        """Ready seconds over the seconds in which its slots were meant to be up."""
        return _uptime(self.slots)
