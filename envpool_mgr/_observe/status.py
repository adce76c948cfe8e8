"""A snapshot of a pool."""

from __future__ import annotations

from dataclasses import dataclass

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._core.commands import Reason
from envpool_mgr._core.slot import Slot, State
from envpool_mgr._observe.counts import Counts, Histogram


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
) -> SlotStatus:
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
    acquire_durations: Histogram
    recovery_durations: Histogram
    last_failure: str | None
    # The slots' states, who holds what and the last failure, in words.
    summary: str = ""
    # Why it gives no more leases, once it is closed or has given up.
    ended: str | None = None

    @property
    def size(self) -> int:
        return len(self.slots)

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
        """Ready seconds over all seconds, since the pool was made."""
        total = sum(sum(slot.state_seconds.values()) for slot in self.slots)
        return sum(slot.state_seconds["ready"] for slot in self.slots) / total if total else 0.0
