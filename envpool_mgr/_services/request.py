"""One call across its attempts."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from envpool_mgr._clock import now
from envpool_mgr._core.events import InstanceId
from envpool_mgr._core.experiment import Finding
from envpool_mgr._core.rules import LONGEST_REST
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.calls import Call, Wrong
from envpool_mgr._services.lease_cache import CachedLease
from envpool_mgr._services.pins import Pin
from envpool_mgr._services.policy import GRACE_SECONDS, History, Outcome
from envpool_mgr._services.room import Share
from envpool_mgr._services.session import Session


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
        failures: Its attempts that may have run. If it works in the end, they were to blame.
        avoid: The instances of those.
        sick: The instances that have failed a control since it last ran out of instances.
        last: Its latest attempt.
        alive: When no instance was left: those that it has been on and that still run, and one
            of them that is `unused`.
        trial: The lease of an instance that gets a copy of it, if it works.
        hedge: A copy that runs elsewhere, since its own instance has gone silent.
        worked_seconds: Time that was not spent in waiting for an instance.
    """

    outcomes: tuple[Outcome, ...] = ()
    findings: tuple[Finding, ...] = ()
    failures: tuple[Attempt, ...] = ()
    avoid: tuple[InstanceId, ...] = ()
    sick: tuple[InstanceId, ...] = ()
    refusals: dict[InstanceId, Refusal] | None = None
    first_refused_at = worked_seconds = 0.0
    outage_began: float | None = None
    alive: Sequence[InstanceId] = ()
    unused: InstanceId | None = None
    last: Attempt | None = None
    trial: CachedLease | None = None
    hedge: asyncio.Task[Attempt] | None = None
    pin: Pin | None = None
    may_hedge = may_be_trial = may_repeat = True
    may_reuse = has_turn = False

    def __init__(
        self, call: Call, session: Session | None, may_stream: bool, share: Share | None
    ) -> None:
        self.call, self.session, self.may_stream, self.share = call, session, may_stream, share
        self.began = now()

    @property
    def is_repeatable(self) -> bool:
        session = self.session
        is_safe = self.call.idempotent if session is None else not (session.lease and session.gap)
        return (is_safe and self.may_repeat) or (self.has_not_run and bool(self.findings))

    @property
    def has_not_run(self) -> bool:
        return all(finding.symptom == "busy" for finding in self.findings)

    @property
    def may_be_guilty(self) -> bool:
        """Whether it is worth sending even where its reply could not be used."""
        symptom = self.findings[-1].symptom if self.findings else None
        # An error may only mean that the call names something that the replay has named otherwise.
        has_precedent = self.session is not None and self.call.route in self.session.first_good
        return symptom in ("cut", "silence") or (has_precedent and symptom in ("error", "busy"))

    @property
    def needs_proof(self) -> bool:
        return self.call.is_tool or (self.session is not None and self.session.resumes)

    def history(self) -> History:
        time = now()
        return History(
            self.outcomes,
            self.findings,
            may_repeat=self.is_repeatable,
            needs_proof=self.needs_proof,
            has_state=self.session is not None,
            is_stranded=bool(self.session and self.session.difference) and not self.may_be_guilty,
            may_reuse=self.may_reuse,
            failing_for=time - self.failures[0].ended if self.failures else 0.0,
            outage_for=None if self.outage_began is None else time - self.outage_began,
        )

    def doubts(self, refusal: Wrong) -> bool:
        """Whether "not now" counts as a failure: a tool may be passing on a website's answer."""
        is_lasting = bool(self.refusals) and now() > self.first_refused_at + GRACE_SECONDS
        return self.call.is_tool and refusal.retry_after is None and is_lasting

    def reply(self) -> Attempt | None:
        """The wrong reply that its caller would get: from the block's own instance, if any is."""
        replies = [failure for failure in self.failures if failure.wrong is not None]
        own = [reply for reply in replies if self.session and reply.lease is self.session.lease]
        return (own or replies)[-1] if replies else None

    async def take_turn(self) -> None:
        if self.session is not None and not self.has_turn:
            await self.session.turn.acquire()
            self.has_turn = True

    def note(self, outcome: Outcome) -> None:
        self.outcomes += (outcome,)

    def failed(self, attempt: Attempt, finding: Finding) -> None:
        self.note("failed")
        self.findings += (finding,)
        self.failures += (attempt,)
        self.avoid += (attempt.lease.claim.instance,)
        self.worked_seconds += attempt.ended - attempt.began
        if finding.worked_before:
            self.outage_began = None

    def passed(self, instance: InstanceId, *, has_run: bool) -> None:
        """On an instance whose state is not the block's. So it is innocent, but not answered."""
        self.note("not kept")
        if has_run:
            self.findings += (Finding(instance, None),)

    def control_failed(self, instance: InstanceId) -> None:
        """Other work fails too, so the failures without a control prove nothing."""
        self.note("control failed")
        self.sick += (instance,)
        self.outage_began = self.outage_began or now()
        self.findings = tuple(
            finding._replace(was_alone=finding.was_alone and finding.worked_before)
            for finding in self.findings
        )

    def refused(self, instance: InstanceId, retry_after: float | None) -> None:
        self.note("busy")
        self.first_refused_at = self.first_refused_at or now()
        self.refusals = (self.refusals or {}) | {instance: Refusal(now(), retry_after)}

    def is_refused_by(self, instance: InstanceId) -> bool:
        """Whether the instance has asked it to stay away for now."""
        refusal = (self.refusals or {}).get(instance)
        return refusal is not None and refusal.due > now()
