"""One call across its attempts."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from envpool_mgr._clock import now
from envpool_mgr._core.events import InstanceId
from envpool_mgr._core.rules import LONGEST_REST
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.calls import Call
from envpool_mgr._services.lease_cache import CachedLease
from envpool_mgr._services.pins import Pin
from envpool_mgr._services.room import Share


class Failure(NamedTuple):
    attempt: Attempt
    ended: float
    detail: str


class Refusal(NamedTuple):
    """An instance has said "not now" at this time, and perhaps for how long."""

    at: float
    retry_after: float | None

    @property
    def due(self) -> float:
        return self.at + min(self.retry_after or 0.0, LONGEST_REST)


class Request:
    """Most meet no trouble, and so never have more than these defaults.

    Attributes:
        avoid: The instances that it is not to go to again.
        failures: Its attempts that may have run. If it works in the end, they were to blame.
        wrong: The last of those that had a reply.
        trial: The lease of an instance that gets a copy of it, if it works.
        hedge: A copy that runs elsewhere, since its own instance has gone silent.
    """

    avoid: tuple[InstanceId, ...] = ()
    failures: tuple[Failure, ...] = ()
    refusals: dict[InstanceId, Refusal] | None = None
    first_refused_at = 0.0
    wrong: Attempt | None = None
    trial: CachedLease | None = None
    hedge: asyncio.Task[Attempt] | None = None
    may_hedge = may_be_trial = True
    pin: Pin | None = None
    # Its caller takes a wrong reply as it is, and finds the second opinion.
    judges_itself = False
    # Time that was not spent in waiting for an instance.
    worked_seconds = 0.0

    def __init__(
        self, call: Call, sticky: CachedLease | None, may_stream: bool, share: Share | None
    ) -> None:
        self.call, self.sticky, self.may_stream, self.share = call, sticky, may_stream, share
        self.began = now()

    @property
    def is_repeatable(self) -> bool:
        return self.call.idempotent and self.sticky is None

    def failed(self, attempt: Attempt, detail: str) -> None:
        self.avoid += (attempt.lease.claim.instance,)
        self.failures += (Failure(attempt, now(), detail),)
        self.worked_seconds += now() - attempt.began

    def refused(self, instance: InstanceId, retry_after: float | None) -> None:
        self.first_refused_at = self.first_refused_at or now()
        self.refusals = (self.refusals or {}) | {instance: Refusal(now(), retry_after)}

    def is_refused_by(self, instance: InstanceId) -> bool:
        """Whether the instance has asked it to stay away for now."""
        refusal = (self.refusals or {}).get(instance)
        return refusal is not None and refusal.due > now()
