"""What is sent beside the callers' calls: looks at a silent instance, and copies."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, TypeVar

from envpool_mgr._clock import now
from envpool_mgr._core.events import Accused, InstanceId
from envpool_mgr._errors import EnvPoolError
from envpool_mgr._loop_thread import on_loop
from envpool_mgr._pool import client
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.calls import Call
from envpool_mgr._services.connections import answers_at_all
from envpool_mgr._services.exchanges import Exchanges
from envpool_mgr._services.lease_cache import CachedLease
from envpool_mgr._services.request import Request

T = TypeVar("T")


class SideCalls:
    def __init__(
        self,
        exchanges: Exchanges,
        under_way: Collection[Request],
        see_through: Callable[[Request], Awaitable[Attempt]],
    ) -> None:
        self._exchanges, self._under_way, self._see_through = exchanges, under_way, see_through
        self._leases, self._info = exchanges.leases, exchanges.leases.info
        self._tasks: set[asyncio.Task[Any]] = set()
        self._looked_at: set[InstanceId] = set()

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def is_healthy(self, attempt: Attempt) -> bool:
        """After a time-out: whether the instance does other work, as far as that can be told."""
        if attempt.deadline.is_overtaken:
            return False
        if attempt.is_excused:
            return True
        if (control := self._exchanges.traffic.route(attempt.call.route).control(None)) is None:
            return await self._answers_at_all(attempt.lease)
        attempt.is_cleared = not (await self._exchanges.run_control(control, attempt.lease)).symptom
        return attempt.is_cleared

    def look_at_silent(self, awaited: list[CachedLease]) -> None:
        for lease in awaited:
            is_unwatched = (
                self._leases.is_disposable
            )  # the pool does not probe what one holder has alone
            if (
                lease.claim.is_overdue or is_unwatched
            ) and lease.claim.instance not in self._looked_at:
                self._looked_at.add(lease.claim.instance)
                self._in_background(self._look_at(lease))

    async def _look_at(self, lease: CachedLease) -> None:
        """Tells an instance that is frozen from one that is busy."""
        claim, pause = lease.claim, self._info.timeouts["probe_timeout"]
        try:
            if not claim.is_overdue:
                for _ in range(2):  # a debugger or a profiler stops a process for a moment
                    await asyncio.sleep(pause / 2)
                    if len(lease.listeners) == 0 or not await on_loop(claim.is_stopped()):
                        return
                self._leases.replace(claim.instance, "was stopped by a signal in mid-request")
            elif await self._answers_at_all(lease):
                await asyncio.sleep(pause / 2)
            else:  # or it has one thread, and is busy with these very calls. So each runs twice
                for request in list(self._under_way):
                    self._hedge(request, claim.instance)
        finally:
            self._looked_at.discard(claim.instance)

    async def _answers_at_all(self, lease: CachedLease) -> bool:
        claim, patience = lease.claim, 3 * self._info.timeouts["probe_timeout"]
        if answers := await answers_at_all(
            self._exchanges.sender.session, claim.endpoint, patience
        ):
            client.accuse(self._info, Accused(claim.instance, "slow"))
        return answers

    def _hedge(self, request: Request, silent: InstanceId) -> None:
        attempt = request.last
        if attempt and attempt.ended > now() and attempt.lease.claim.instance == silent:
            if request.may_hedge and request.call.idempotent and len(request.avoid) < 2:
                request.hedge = self._in_background(self._run_hedge(request, attempt))
            request.may_hedge = False

    async def _run_hedge(self, request: Request, overdue: Attempt) -> Attempt:
        """If it loses, it runs on: a server that is busy with it would seem hung otherwise."""
        copy = Request(request.call, None, request.may_stream, request.share)
        copy.avoid, copy.outcomes = (*request.avoid, overdue.lease.claim.instance), ("unreached",)
        answer: Attempt = await self._see_through(copy)
        overdue.deadline.overtake()
        return answer

    def start_trial(self, call: Call, lease: CachedLease) -> None:
        self._in_background(self._run_trial(call, lease))

    async def _run_trial(self, call: Call, lease: CachedLease) -> None:
        """The call has worked elsewhere, so nobody waits for this copy, and it has no excuse."""
        try:
            with contextlib.suppress(EnvPoolError):  # its reply is too large, which says nothing
                attempt = await self._exchanges.send(call, lease)
                if attempt.symptom is None:
                    self._leases.give_back(lease, "worked")
                    self._exchanges.note_answer(attempt, None)
                elif attempt.wrong is not None and attempt.symptom == "busy":
                    busy = Accused(lease.claim.instance, "busy", rest=attempt.wrong.retry_after)
                    client.accuse(self._info, busy)
                elif attempt.missed is None:
                    self._exchanges.outliers.unopposed(attempt, is_bound=False)
                elif attempt.missed.how in ("lost", "refused"):
                    await self._exchanges.hand_back(attempt)
        finally:
            self._leases.give_back(lease, "unused")

    def _in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
