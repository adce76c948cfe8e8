"""What is known about one slot."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Literal, get_args

from envpool_mgr._core.commands import Reason, Work
from envpool_mgr._core.events import InstanceId, Ticket
from envpool_mgr._options import RecycleLimits

# A leased instance is "ready" too. "queued" waits for its turn to start.
State = Literal["queued", "starting", "ready", "suspect", "stopping", "backoff", "stopped"]
STATES: tuple[State, ...] = get_args(State)
# Every move that a pool's slot may make.
TRANSITIONS: dict[State, tuple[State, ...]] = {
    "queued": ("starting", "stopped"),
    "starting": ("ready", "stopping"),
    "ready": ("suspect", "stopping"),
    "suspect": ("ready", "stopping"),
    "stopping": ("queued", "backoff", "stopped"),
    "backoff": ("queued", "stopped"),
    "stopped": ("queued", "backoff"),
}
REASONS: tuple[Reason, ...] = get_args(Reason)
_HISTORY = 200


@dataclass(eq=False)
class Slot:
    index: int
    since: float
    state: State = "queued"
    generation: int = 0
    # The one command whose answer counts. Any other answer is late.
    pending: Work | None = None
    # Who holds each lease, in words.
    leases: dict[Ticket, str] = field(default_factory=dict)

    # The leases on which a call waits for an answer.
    awaited: dict[Ticket, None] = field(default_factory=dict)

    node: str | None = None
    is_prepared: bool = False
    # The number of the update that it has, if that is known.
    update: int | None = None
    launched_at: float = 0.0
    last_miss: str = ""
    misses_left: int = 0
    # Until then a late probe counts as passed, since a holder has seen it answer.
    excused_until: float = 0.0
    # A holder reported a fault, and nothing has worked on this instance since.
    doubted: bool = False
    # The leases from before that report. What they report is the same failure.
    witnesses: frozenset[Ticket] = frozenset()
    # It gets one call at a time until one works.
    on_trial: bool = False
    # It has been withdrawn for failing what its peers answer: so often of late, and is still out.
    withdrawals: int = 0
    is_outlier: bool = False
    # It has said "busy" so often in a row, and is not offered while it rests.
    busy_replies: int = 0
    resting: bool = False
    rests_until: float = 0.0
    # Failures in a row, which set the backoff.
    failures: int = 0
    last_reason: Reason | None = None
    misconfigured: bool = False
    failed_at: float | None = None
    last_failure: str | None = None

    limits: RecycleLimits = field(default_factory=RecycleLimits)
    episodes: int = 0
    memory: int = 0
    # Its holders keep their leases from one episode to the next.
    has_stayers: bool = False
    # Why it will be restarted as soon as its leases are back.
    draining: str | None = None
    drain_reason: Reason = "recycled"
    # It is to stay stopped, on request.
    drained: bool = False
    # The pool has shrunk without it. It gets no more leases, and stops once it has none.
    is_surplus: bool = False
    # When it entered each of its latest states.
    history: deque[tuple[float, State]] = field(default_factory=lambda: deque(maxlen=_HISTORY))

    restarts: dict[Reason, int] = field(default_factory=lambda: dict.fromkeys(REASONS, 0))
    _seconds: dict[State, float] = field(default_factory=lambda: dict.fromkeys(STATES, 0.0))

    @property
    def instance(self) -> InstanceId:
        return self.index, self.generation

    @property
    def is_up(self) -> bool:
        return self.state == "ready" and not self.draining and not self.is_surplus

    @property
    def in_service(self) -> bool:
        return self.is_up and not self.resting

    def runs(self, instance: InstanceId) -> bool:
        return self.instance == instance and self.state in ("starting", "ready", "suspect")

    def enter(self, state: State, now: float) -> None:
        self._seconds[self.state] += now - self.since
        self.state, self.since = state, now
        self.history.append((now, state))

    def state_seconds(self, now: float) -> dict[State, float]:
        return {**self._seconds, self.state: self._seconds[self.state] + now - self.since}
