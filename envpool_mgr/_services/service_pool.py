"""HTTP services on a pool, for asyncio."""

from __future__ import annotations

import abc
import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from envpool_mgr._errors import ConfigError, InstanceLost
from envpool_mgr._observe.counts import FaultKind
from envpool_mgr._options import count, seconds
from envpool_mgr._pool.lease import Lease
from envpool_mgr._pool.pool import Pool, info_of
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.calls import Call, CallOptions, Reply
from envpool_mgr._services.dispatcher import Dispatcher, Limits
from envpool_mgr._services.seats import Seat

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Verbs(abc.ABC):
    @abc.abstractmethod
    def _send(self, call: Call) -> Awaitable[Attempt]: ...

    async def request(self, method: str, path: str, **options: Unpack[CallOptions]) -> Reply:
        """Sends a request, and returns any reply but 429, 502, 503 and 504.

        Raises `InstanceLost`, `PoolUnavailable` or `PoisonInput`.
        """
        attempt = await self._send(Call(method, path, **options))
        response = attempt.response
        return Reply(response.status, response.headers, attempt.body, attempt.seat.lease.slot)

    def post(self, path: str, **options: Unpack[CallOptions]) -> Coroutine[Any, Any, Reply]:
        return self.request("POST", path, **options)

    def get(self, path: str, **options: Unpack[CallOptions]) -> Coroutine[Any, Any, Reply]:
        """As `request`, and idempotent unless you say otherwise."""
        options.setdefault("idempotent", True)
        return self.request("GET", path, **options)


class ServicePool(_Verbs):
    """Sends HTTP requests to a pool's least loaded instance, and fails over where that is safe.

    Use it on one event loop at a time. A pickled copy is a new client of the same pool.

    Args:
        pool: A `Pool`, or a handle to one. Its `capacity` is the calls at once for each instance.
        timeout: Seconds for each attempt. Waiting for an instance does not count.
        acquire_timeout: How long a call may wait for an instance in all. Default 600.
        poison_timeout: How long a request that has proved poisonous is refused.
        max_reply_bytes: A larger reply raises `ConfigError`. Streams have no limit.
    """

    _verbatim = False

    def __init__(
        self,
        pool: Pool,
        *,
        timeout: float = 30.0,
        acquire_timeout: float | None = None,
        poison_timeout: float = 300.0,
        max_reply_bytes: int = 256 * 2**20,
    ) -> None:
        if not isinstance(pool, Pool):
            raise ConfigError(f"pool must be a Pool; got {pool!r}.")
        self._info = info_of(pool)
        if acquire_timeout is None:
            acquire_timeout = self._info.timeouts["acquire_timeout"]
        self._limits = Limits(
            seconds("timeout", timeout),
            seconds("acquire_timeout", acquire_timeout),
            seconds("poison_timeout", poison_timeout),
            count("max_reply_bytes", max_reply_bytes),
        )
        self._dispatcher: Dispatcher | None = None

    @contextlib.asynccontextmanager
    async def stream(
        self, method: str, path: str, **options: Unpack[CallOptions]
    ) -> AsyncIterator[StreamedReply]:
        """As `request`, but server-sent events and JSON lines are handed on as they come.

        It fails over only before the first byte. Leaving the block early cancels the request.
        """
        dispatcher, call = self._open(), Call(method, path, **options)
        attempt = await dispatcher.send(call, may_stream=True)
        holds_seat = attempt.has_more
        try:
            yield StreamedReply(dispatcher, call, attempt)
        finally:
            if holds_seat:
                dispatcher.finish(attempt)

    @contextlib.asynccontextmanager
    async def sticky(self) -> AsyncIterator[StickyServer]:
        """Keeps one instance for the block, for calls that build on each other."""
        dispatcher = self._open()
        seat = await dispatcher.seats.take(self._limits.acquire_timeout)
        seat.is_plain = False
        server = StickyServer(dispatcher, seat)
        try:
            yield server
        finally:
            dispatcher.seats.give_back(seat, "worked" if server._has_answered else "unused")

    @contextlib.asynccontextmanager
    async def lease(self) -> AsyncIterator[Lease]:
        """As `with pool.lease()`, without blocking the loop: for a client of your own."""
        seats = self._open().seats
        seat = await seats.take(self._limits.acquire_timeout)
        try:
            with seat.lease as lease:
                yield lease
        finally:
            seats.give_back(seat, "unused")  # the lease has said how it went

    async def close(self) -> None:
        """Closes its connections and hands back its leases. The pool runs on."""
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher is not None:
            await dispatcher.close()

    async def __aenter__(self) -> ServicePool:
        self._open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dispatcher": None}

    def _send(self, call: Call) -> Awaitable[Attempt]:
        return self._open().send(call)

    def _open(self) -> Dispatcher:
        dispatcher = self._dispatcher
        if dispatcher is None or dispatcher.loop.is_closed():
            dispatcher = Dispatcher(self._info, self._limits, verbatim=self._verbatim)
            self._dispatcher = dispatcher
        elif dispatcher.loop is not asyncio.get_running_loop():
            raise ConfigError("This ServicePool is open on another event loop. Make one for each.")
        return dispatcher


class StickyServer(_Verbs):
    """One instance, from `ServicePool.sticky`. After one `InstanceLost`, every call raises it."""

    def __init__(self, dispatcher: Dispatcher, seat: Seat) -> None:
        self._dispatcher, self._seat = dispatcher, seat
        self._has_answered = False
        self.endpoint, self.slot = seat.lease.endpoint, seat.lease.slot

    @property
    def lost(self) -> str | None:
        """Why the instance is no longer ours, or None."""
        given_back = None if self._dispatcher.seats.holds(self._seat) else "it was given back"
        return self._seat.lease.lost or given_back

    def is_fault(self, error: BaseException) -> bool:
        """As `Lease.is_fault`: for the errors of a client of your own, on `endpoint`."""
        return self._seat.lease.is_fault(error)

    def fail(self, detail: str, *, kind: FaultKind = "disconnect") -> None:
        """Reports a fault that a client of your own has met, and makes the instance suspect."""
        seats = self._dispatcher.seats
        if seats.holds(self._seat):
            seats.report(self._seat, "crash" if self._seat.lease.lost else kind, detail)
            seats.give_back(self._seat, "suspect", detail)

    async def _send(self, call: Call) -> Attempt:
        if not self._dispatcher.seats.holds(self._seat):
            raise InstanceLost(f"{call} was not sent: slot {self.slot} was lost or given back.")
        attempt = await self._dispatcher.send(call, sticky=self._seat)
        self._has_answered = True
        return attempt


class StreamedReply:
    """Iterate it for the body's parts. A stream that is cut raises `InstanceLost`."""

    def __init__(self, dispatcher: Dispatcher, call: Call, attempt: Attempt) -> None:
        self._dispatcher, self._call, self._attempt = dispatcher, call, attempt
        self.status: int = attempt.response.status
        self.headers: Mapping[str, str] = attempt.response.headers
        self.slot = attempt.seat.lease.slot
        # False if the first part is the whole body.
        self.is_stream = attempt.has_more

    async def __aiter__(self) -> AsyncIterator[bytes]:
        part, self._attempt.body = self._attempt.body, b""
        while part or self._attempt.has_more:
            if part:
                yield part
            has_more = self._attempt.has_more
            part = await self._dispatcher.read(self._attempt, self._call) if has_more else b""
