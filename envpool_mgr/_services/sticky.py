"""One instance for calls that build on each other."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._errors import InstanceLost
from envpool_mgr._loop_thread import on_loop
from envpool_mgr._observe.counts import FaultKind
from envpool_mgr._services.calls import Call, Reply
from envpool_mgr._services.dispatcher import Dispatcher
from envpool_mgr._services.lease_cache import CachedLease
from envpool_mgr._verbs import CallOptions, HttpVerbs

if TYPE_CHECKING:
    from typing_extensions import Unpack


class StickyServer(HttpVerbs[Coroutine[Any, Any, Reply]]):
    """One instance, from `ServicePool.sticky`. After one `InstanceLost`, every call raises it.

    Attributes:
        moves: With `resume`, how often it has left an instance for another.
    """

    moves = 0

    def __init__(self, dispatcher: Dispatcher, lease: CachedLease) -> None:
        self._dispatcher = dispatcher
        self._settle_on(lease)

    @property
    def endpoint(self) -> Endpoint:
        return self._lease.claim.endpoint

    @property
    def slot(self) -> int:
        return self._lease.claim.slot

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
        leases = self._dispatcher.leases
        if leases.holds(self._lease):
            self._dispatcher.judge.report(
                self._lease, "crash" if self._lease.claim.lost else kind, detail
            )
            leases.give_back(self._lease, "suspect", detail)

    async def request(self, method: str, path: str, **options: Unpack[CallOptions]) -> Reply:
        call = Call(method, path, **options)
        if not self._dispatcher.leases.holds(self._lease):
            raise InstanceLost(f"{call} was not sent: slot {self.slot} was lost or given back.")
        attempt = await self._dispatcher.send(call, sticky=self._lease)
        self._has_answered = True
        return attempt.reply()

    def _settle_on(self, lease: CachedLease) -> None:
        self._lease, lease.may_pass_on, self._has_answered = lease, False, False

    def _leave(self) -> None:
        self._dispatcher.leases.give_back(self._lease, "worked" if self._has_answered else "unused")

    def _close(self) -> None:
        self._leave()
