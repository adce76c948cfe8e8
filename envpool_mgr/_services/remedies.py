"""What can be done for a call that has no instance left, and the restarts among that."""

from __future__ import annotations

from collections.abc import Sequence

from envpool_mgr._clock import now
from envpool_mgr._core.events import InstanceId
from envpool_mgr._pool import client
from envpool_mgr._services.choosing import Chooser
from envpool_mgr._services.lease_cache import LeaseCache
from envpool_mgr._services.policy import OUTAGE_SECONDS, Options, Step
from envpool_mgr._services.request import Request
from envpool_mgr._services.traffic import MANY_INPUTS, Traffic


class Remedies:
    def __init__(self, leases: LeaseCache, traffic: Traffic, chooser: Chooser) -> None:
        self._leases, self._info = leases, leases.info
        self._traffic, self._chooser = traffic, chooser

    async def options(self, request: Request) -> Options:
        session, route = request.session, self._traffic.route(request.call.route)
        has_own = session is not None and request.call.route in session.first_good
        other, is_shared = route.control(session), self._info.capacity > 1
        options = Options(
            has_control=has_own or other is not None,
            is_control_harmless=has_own or is_shared or bool(session and session.prepare),
        )
        if request.outcomes[-1] != "no instance" or not request.is_repeatable:
            return options
        own = self._chooser.own_lease(request)
        alive = await self._chooser.surviving(
            {*request.avoid, *(session.visited if session else ())}
        )
        mine = own and own.claim.instance
        others = [instance for instance in alive if instance != mine]
        # The block's own instance is given up only if there is no other way.
        unused = [i for i in others or alive if len(alive[i].holders) <= (i == mine)]
        may_restart = not self._info.attached and not (session and session.gap)
        request.unused, request.alive = unused[0] if unused else None, list(alive)
        return options._replace(
            has_wedged=self._wedged(request, request.alive) is not None,
            has_unused=may_restart and bool(unused),
            has_reusable=bool(others or (mine and request.has_not_run)),
        )

    def _wedged(self, request: Request, instances: Sequence[InstanceId]) -> InstanceId | None:
        """One that fails what has worked before; or the only one, if it has never answered."""
        name = request.call.route
        route = self._traffic.route(name)
        if self._info.attached or now() < route.restarted_at + OUTAGE_SECONDS / 2:
            return None  # a restart has not helped, so the cause lies elsewhere
        for instance in instances:
            load, enough = self._traffic.load(instance), MANY_INPUTS
            is_unknown = load.answered_at < 0
            if request.is_repeatable and route.has_worked:
                enough = 2
            elif request.is_repeatable and is_unknown and len(instances) == load.running + 1 == 1:
                enough = 1
            if (route.has_worked or is_unknown) and len(load.failing.get(name, ())) >= enough:
                return instance
        return None

    def replace_if_wedged(self, request: Request, instances: Sequence[InstanceId]) -> None:
        if (instance := self._wedged(request, instances)) is not None:
            self._traffic.route(request.call.route).restarted_at = now()
            self._leases.replace(instance, f"passes its probe, but fails every {request.call}")

    async def restart(self, request: Request, step: Step) -> None:
        request.note("restarted")
        if step.action == "restart wedged":
            self.replace_if_wedged(request, request.alive)
        elif (instance := request.unused) is not None:
            # It looks again, since somebody may have come while this call has waited.
            own, alive = self._chooser.own_lease(request), await self._chooser.surviving({instance})
            is_own = own is not None and own.claim.instance == instance
            if alive and len(alive[instance].holders) <= is_own:
                await self._leases.run(client.order(self._info, instance[0], False, True))
        await self._leases.run(client.flush(self._info))  # so that a revoked lease is known
