"""One instance's part in a recovery: the control, the replay, the call, and the control again."""

from __future__ import annotations

import contextlib
import math

from envpool_mgr._clock import now
from envpool_mgr._core.experiment import Finding
from envpool_mgr._core.rules import MAX_APART_DELAY
from envpool_mgr._errors import InstanceLost
from envpool_mgr._loop_thread import on_loop
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.exchanges import Exchanges, fails
from envpool_mgr._services.lease_cache import CachedLease
from envpool_mgr._services.policy import GRACE_SECONDS, OUTAGE_SECONDS, Outcome, Step
from envpool_mgr._services.request import Request
from envpool_mgr._services.session import Aliases
from envpool_mgr._services.traffic import MANY_INPUTS, Control


class Visit:
    """Brings a new instance to the state of the call's block, and tests it as the step says.

    Attributes:
        attempt: That of the call, if it was sent.
        obstacle: Why it was not, and the attempt that stood in its way.
        is_faithful: The instance has the state of the block, and no other that it would notice.
        has_broken_it: The instance passed its control before the call, and fails it afterwards.
    """

    attempt: Attempt | None = None
    obstacle: tuple[Outcome, Attempt | None] | None = None
    is_faithful = True
    has_broken_it = _worked_before = _worked_after = False
    _control: Control | None = None

    def __init__(self, exchanges: Exchanges, request: Request, lease: CachedLease) -> None:
        self._exchanges, self._request, self._lease = exchanges, request, lease
        self._instance, self._session = lease.claim.instance, request.session
        self._load = exchanges.traffic.load(self._instance)
        self._route = exchanges.traffic.route(request.call.route)
        session, is_shared = request.session, exchanges.leases.info.capacity > 1
        self._is_new = session is not None and lease is not session.lease
        self._is_cleaned = bool(session and session.prepare) and self._is_new and not is_shared
        self._keeps_apart = is_shared or self._is_cleaned
        self.aliases = Aliases() if self._is_new or session is None else session.aliases

    def finding(self, attempt: Attempt) -> Finding:
        # An error is no surprise from an instance of which nothing is known.
        was_alone = attempt.was_alone and (self._worked_before or attempt.missed is not None)
        return Finding(
            self._instance, attempt.symptom, was_alone, self._worked_before, self._worked_after
        )

    async def run(self, step: Step, *, sends_call: bool) -> None:
        request, exchanges = self._request, self._exchanges
        patience = request.call.timeout or exchanges.sender.timeout
        until = math.inf if request.needs_proof else now() + MAX_APART_DELAY
        await self._prepare()
        has_company = step.is_alone and not self._is_cleaned  # `prepare` may send from any task
        async with self._load.alone(patience, until) if has_company else contextlib.nullcontext():
            if step.is_controlled and not self.obstacle:
                await self._control_before()
            if self._is_new and not self.obstacle:
                await self._replay()
            if self.obstacle or not sends_call:
                return
            call = self.aliases.for_server(request.call)
            attempt = self.attempt = await exchanges.send(call, self._lease, request)
            if attempt.symptom not in (None, "unreached", "refusal") and self._worked_before:
                await self._control_after(attempt)

    async def _prepare(self) -> None:
        if self._is_new and self._session and self._session.prepare:
            try:
                await self._session.prepare(self._lease)
            except InstanceLost as error:
                self.obstacle, self._session.unprepared = ("interrupted", None), str(error)
                self._session.visited.add(self._instance)

    async def _control_before(self) -> None:
        session, exchanges = self._session, self._exchanges
        own = session.first_good.get(self._request.call.route) if session and self._is_new else None
        other = self._route.control(session, self._instance)
        is_harmless = other is not None and (other.visited is None or self._keeps_apart)
        is_free = other is not None and is_harmless and (self._is_cleaned or not other.is_costly)
        info = exchanges.leases.info
        may_pay = self._is_new and not own and (info.capacity == 1 or info.max_size > 1)
        if other is not None and (is_free or may_pay):
            visited = set() if other.visited is None or self._is_cleaned else other.visited
            visited.add(self._instance)
            self.is_faithful = is_harmless
            attempt = await exchanges.run_control(other, self._lease)
            if attempt.wrong is not None and len(other.entries) == 1:
                visited.discard(self._instance)
            if is_fit := attempt.symptom is None and attempt.response.status < 400:
                # What breaks a server for good may itself be answered well.
                attempt = await exchanges.run_control(other, self._lease)
            if is_fit == (attempt.symptom is not None):
                self._route.discard(other)
            if attempt.symptom is not None:
                self.obstacle = "control failed", attempt
            elif is_fit:
                self._control, self._worked_before = other, True
                exchanges.traffic.worked(attempt.call.route, self._load)
            if self._is_cleaned and not self.obstacle:
                await self._prepare()
        elif session and own:  # the replay is the control
            self._control, self._worked_before = Control(session.entries[:own]), True
        elif self._may_trust_probe():
            self._worked_before = await on_loop(self._lease.claim.passes_probe())

    def _may_trust_probe(self) -> bool:
        """With no other work at hand, for what an outage of a server's own services cannot do."""
        symptom, route = self._request.findings[-1].symptom, self._route
        if route.may_be_down and symptom != "cut":
            return False  # a server that is still loading passes its probe too
        if symptom == "busy":
            inputs = self._load.failing.get(self._request.call.route, ())
            serves_others = len(inputs) <= 1 and self._load.answered_at > now() - GRACE_SECONDS
            return serves_others or not route.has_worked
        has_backlog = symptom == "silence" and self._load.may_have_backlog
        return symptom != "error" and not has_backlog and len(route.failed_alone) < MANY_INPUTS

    async def _control_after(self, attempt: Attempt) -> None:
        claim = self._lease.claim
        if attempt.symptom == "cut" and await on_loop(claim.just_died()):
            return
        if self._control is not None:
            after = await self._exchanges.run_control(self._control, self._lease)
            attempt.is_cleared = self._worked_after = after.symptom is None
            self.has_broken_it = attempt.symptom == after.symptom == "error"
            self.is_faithful &= self._control.visited is not None and self._keeps_apart
        elif attempt.symptom == "busy":
            self._worked_after = await on_loop(claim.passes_probe())

    async def _replay(self) -> None:
        session = self._session
        assert session is not None
        is_pristine = self.is_faithful = self.is_faithful and self._instance not in session.visited
        if not self._is_cleaned:
            session.visited.add(self._instance)
        for number, entry in enumerate(session.entries, 1):
            attempt = await self._exchanges.repeat(entry, self._lease, self.aliases, OUTAGE_SECONDS)
            if fails(attempt, entry):
                self.obstacle = "interrupted" if attempt.missed else "control failed", attempt
                if number == 1 and attempt.wrong is not None and is_pristine:
                    session.visited.discard(self._instance)  # it has taken nothing of the block
                return
            if (reply := attempt.reply()).ok:
                self._exchanges.traffic.worked(entry.call.route, self._load)
            if reply.status != entry.status or entry.digest not in (None, session.digest(reply)):
                self.is_faithful = False
                if is_pristine and session.difference is None:
                    session.difference = f"the reply to call {number}, {entry.call}, differs"
                is_astray = reply.status != entry.status  # the call would not meet what it met
                self._request.may_repeat &= not (is_astray and is_pristine)
                if is_astray or not self._request.may_be_guilty:
                    self.obstacle = "not kept", None
                    return
