"""Finds a call its next instance, and says what there is when none is left."""

from __future__ import annotations

import contextlib

from envpool_mgr._clock import now
from envpool_mgr._core.events import Accused, InstanceId, Preference
from envpool_mgr._core.rules import OPINION_SECONDS
from envpool_mgr._errors import InstanceLost, PoolUnavailable
from envpool_mgr._observe.status import SlotStatus
from envpool_mgr._pool import client
from envpool_mgr._services.lease_cache import CachedLease, LeaseCache
from envpool_mgr._services.outliers import Outliers
from envpool_mgr._services.pins import BUSY_SECONDS, Pins
from envpool_mgr._services.policy import Step
from envpool_mgr._services.request import Request

# An instance that was offered the wrong kind of call for its trial is offered another so soon.
_TRIAL_REST = 0.25
# To wait longer with a lease in hand could jam a pool that has just the room for its batch.
_SECOND_LEASE_SECONDS = 1.0


class Chooser:
    def __init__(self, leases: LeaseCache, outliers: Outliers, acquire_timeout: float) -> None:
        self._leases, self._info, self._outliers = leases, leases.info, outliers
        self._acquire_timeout, self._pins = acquire_timeout, Pins()

    def time_left(self, request: Request) -> float:
        excused = request.worked_seconds + client.holds(self._info).seconds_since(request.began)
        return self._acquire_timeout - (now() - request.began - excused)

    def own_lease(self, request: Request) -> CachedLease | None:
        """The lease with the state of its block, while that lasts."""
        lease = request.session and request.session.lease
        return lease if lease and self._leases.holds(lease) and lease.claim.lost is None else None

    async def surviving(self, instances: set[InstanceId]) -> dict[InstanceId, SlotStatus]:
        slots = []
        with contextlib.suppress(PoolUnavailable):
            if instances:
                slots = await self._leases.run(client.surviving(self._info, list(instances)))
        newest = dict(sorted(instances))
        running = ("ready", "suspect")
        return {(s.slot, newest[s.slot]): s for s in slots if s.state in running}

    async def lease_for(self, request: Request, step: Step) -> CachedLease | None:
        """None if no instance is left. Raises `PoolUnavailable` if the time is up."""
        session, own = request.session, self.own_lease(request)
        avoid = (*request.sick, *(() if step.reuses else request.avoid))
        if own is not None:
            is_untried = not step.is_controlled and own.claim.instance not in request.avoid
            if is_untried or (step.reuses and request.has_not_run):
                return own
            avoid += (own.claim.instance,)
        if session is not None and session.lease is not None and session.gap is not None:
            return None
        if session is not None:
            alive = await self.surviving({*avoid, *(() if step.reuses else session.visited)})
            # The pool holds retries back, and keeps those apart that have failed twice.
            avoid = (*alive, *(avoid if step.is_alone else ()))
        avoid = tuple(dict.fromkeys(avoid))
        try:
            if own is not None or (request.needs_proof and avoid):
                with contextlib.suppress(PoolUnavailable):
                    patience = OPINION_SECONDS if own is None else _SECOND_LEASE_SECONDS
                    return await self._take(request, avoid, patience)
                self._leases.refuse_if_closed()
                left = (await self.surviving(set(avoid))).values()
                has_room = any(len(slot.holders) < self._info.capacity for slot in left)
                if self.own_lease(request) or (has_room and own is None):
                    return None  # the only room may be where it has been
            return await self._take(request, avoid)
        except InstanceLost:
            return None

    async def _take(
        self, request: Request, avoid: tuple[InstanceId, ...], most: float = float("inf")
    ) -> CachedLease:
        if request.call.pin is None or request.session is not None:
            return await self._take_any(request, avoid, None, most)
        pin = request.pin = self._pins[request.call.pin]
        async with pin.choosing:  # or its first calls would scatter
            refusal = (request.refusals or {}).get(pin.instance)  # type: ignore[arg-type]
            patience = request.first_refused_at + BUSY_SECONDS * pin.has_worked
            stays = refusal is None or max(now(), refusal.due) < patience
            lease = await self._take_any(request, avoid, pin.instance if stays else None, most)
            # One failed call does not move a pin, unless its instance has died.
            dead = {each.lease.claim.instance for each in request.failures if each.lease.claim.lost}
            if stays and pin.instance not in (*set(request.avoid) - dead, lease.claim.instance):
                pin.instance, pin.has_worked = lease.claim.instance, False
        return lease

    async def _take_any(
        self,
        request: Request,
        avoid: tuple[InstanceId, ...],
        prefer: InstanceId | None,
        most: float,
    ) -> CachedLease:
        skip = tuple(sorted(request.refusals or ()))
        has_reply = bool(
            request.session is None and request.failures and request.failures[-1].wrong
        )
        is_opinion = has_reply and bool(avoid) and "restarted" not in request.outcomes
        preference = Preference(avoid, prefer, skip, is_opinion)
        is_plain = preference == Preference() and request.may_be_trial and not request.findings
        lease = await self._await_lease(request, None if is_plain else preference, most)
        claim = lease.claim
        if not claim.is_trial or request.session is not None:
            return lease
        if not self._outliers.is_fair_trial(request.call.route, claim.slot):
            client.accuse(self._info, Accused(claim.instance, "busy", rest=_TRIAL_REST))
            self._leases.give_back(lease, "unused")
        elif request.is_repeatable:
            request.trial = lease
        else:
            return lease
        request.may_be_trial = False
        return await self._await_lease(request, preference, most)

    async def _await_lease(
        self, request: Request, preference: Preference | None, most: float
    ) -> CachedLease:
        while True:
            left, asked_at = self.time_left(request), now()
            try:
                return await self._leases.take(max(0.0, min(left, most)), preference)
            except PoolUnavailable:
                if now() - asked_at < left or self.time_left(request) <= 0:
                    raise  # and otherwise the trainer has held the instances meanwhile
