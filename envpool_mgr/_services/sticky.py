"""One instance for calls that build on each other."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._errors import InstanceLost, PoisonInput
from envpool_mgr._loop_thread import call_from_thread, on_loop
from envpool_mgr._observe.counts import FaultKind
from envpool_mgr._services.calls import Call, Reply, ReplyRule
from envpool_mgr._services.dispatcher import Dispatcher
from envpool_mgr._services.lease_cache import CachedLease
from envpool_mgr._services.session import Session
from envpool_mgr._verbs import CallOptions, HttpVerbs

if TYPE_CHECKING:
    from typing_extensions import Unpack

Prepare = Callable[["StickyServer"], Awaitable[None]]


class StickyServer(HttpVerbs[Coroutine[Any, Any, Reply]]):
    """One instance, from `ServicePool.sticky`. After one `InstanceLost`, every call raises it."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        *,
        resume: bool = False,
        resume_key: ReplyRule | None = None,
        prepare: Prepare | None = None,
        restarts: bool = False,
    ) -> None:
        async def prepare_lease(lease: CachedLease) -> None:
            assert prepare is not None
            unrecorded = StickyServer(dispatcher)
            unrecorded._session.lease = lease
            await prepare(unrecorded)

        self._dispatcher, self._restarts = dispatcher, restarts
        self._session = Session(
            resumes=resume, key=resume_key, prepare=prepare and prepare_lease, on_move=self._moved
        )
        self._repair: asyncio.Task[None] | None = None
        self._is_used = self._has_answered = False

    @property
    def endpoint(self) -> Endpoint:
        self._use()
        return self._lease.claim.endpoint

    @property
    def slot(self) -> int:
        return self._lease.claim.slot

    @property
    def moves(self) -> int:
        """With `resume`, how often it has left an instance for another."""
        return self._session.moves

    @property
    def lost(self) -> str | None:
        """Why the instance is no longer ours, or None."""
        given_back = None if self._dispatcher.leases.holds(self._lease) else "it was given back"
        return self._lease.claim.lost or given_back

    def is_fault(self, error: BaseException) -> bool:
        """As `Lease.is_fault`: for the errors of a client of your own, on `endpoint`."""
        return self._lease.claim.is_fault(error)

    async def just_died(self) -> bool:
        """After an error of a client of your own: whether the instance has died.

        The pool may hear of that a moment later than the client does, so this waits briefly.
        """
        return await on_loop(self._lease.claim.just_died())

    def fail(self, detail: str, *, kind: FaultKind = "disconnect") -> None:
        """Reports a fault that a client of your own has met, and makes the instance suspect."""
        leases, lease = self._dispatcher.leases, self._lease
        self._session.end = self._session.end or detail
        if leases.holds(lease):
            leases.report(lease, "crash" if lease.claim.lost else kind, detail)
            leases.give_back(lease, "suspect", detail)

    async def request(self, method: str, path: str, **options: Unpack[CallOptions]) -> Reply:
        return await self._send(Call(method, path, **options))

    async def _send(self, call: Call) -> Reply:
        session = self._session
        call.idempotent = False  # only a replay may repeat it
        self._use()
        session.under_way += 1
        try:
            attempt = await self._dispatcher.send(call, session)
        except (InstanceLost, PoisonInput):
            raise
        except BaseException:
            session.gap = session.gap or "one of its calls was interrupted, and may have run"
            raise
        finally:
            session.under_way -= 1
            self._repair_soon()
        self._has_answered |= attempt.wrong is None
        return session.aliases.for_caller(attempt.reply())

    async def _rehearse(self) -> list[float]:
        return await self._dispatcher.rehearse(self._session)

    @property
    def _lease(self) -> CachedLease:
        assert self._session.lease is not None
        return self._session.lease

    def _use(self) -> None:
        self._is_used = True
        self._lease.is_spent |= self._restarts

    def _moved(self, lease: CachedLease) -> None:
        lease.is_spent = self._restarts and self._is_used
        loop = self._dispatcher.loop
        lease.claim.revoked.listeners.add(lambda: call_from_thread(loop, self._repair_soon))

    def _repair_soon(self) -> None:
        """So that the replay overlaps with whatever the caller does between its calls."""

        async def repair() -> None:
            with contextlib.suppress(Exception):  # the next call will meet it too
                await self._dispatcher.settle(session)

        session, is_idle = self._session, self._repair is None or self._repair.done()
        if is_idle and not (session.under_way or session.gap or session.end) and self.lost:
            self._repair = self._dispatcher.loop.create_task(repair())

    def _close(self) -> None:
        self._session.end, self._session.visited.has_ended = "its block has ended", True
        if self._repair is not None:
            self._repair.cancel()
        if (lease := self._session.lease) is not None:
            self._dispatcher.leases.give_back(lease, "worked" if self._has_answered else "unused")
