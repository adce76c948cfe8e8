"""HTTP services on a pool, for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any

from multidict import CIMultiDict

from envpool_mgr._backends.probes import accepts
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import count, seconds
from envpool_mgr._pickling import loads, pickled
from envpool_mgr._pool import client
from envpool_mgr._pool.lease import Lease
from envpool_mgr._pool.pool import Pool, info_of
from envpool_mgr._pool.updates import Update
from envpool_mgr._services.broadcasts import Broadcasts
from envpool_mgr._services.calls import Call, Reply, ReplyRule
from envpool_mgr._services.dispatcher import Dispatcher, Limits
from envpool_mgr._services.room import Share
from envpool_mgr._services.sticky import Prepare, StickyServer
from envpool_mgr._verbs import CallOptions, HttpVerbs

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ServicePool(HttpVerbs[Coroutine[Any, Any, Reply]]):
    """Sends HTTP requests to a pool's least loaded instance, and fails over where that is safe.

    Use it on one event loop at a time. A pickled copy is a new client of the same pool. It follows
    no redirects, ignores proxies and keeps no cookies. Cancelling a call gives its lease back, and
    counts as a time-out if over half of `timeout` had passed. A call takes up to two file
    descriptors, and calls past `ulimit -n` wait. The journal gets a fault's method and path, but
    never its query, headers or body.

    An instance that answers 429 or 503 to a call that a peer then takes gets no calls for its
    `Retry-After`, up to 300 s, or else for up to 2 s. A pinned call waits 5 s for it, and moves.
    A time-out does not count against an instance that was answering other calls, and a generation
    that outlasts its time-out there is not repeated. If an instance answers nothing at all, its
    idempotent calls also start on a peer, and the first answer wins.

    Each client judges the instances by its own calls, and the pool acts on that for all clients.
    So a call that runs alone, to test its input, does not hold back other clients' ordinary calls.

    Weight updates go to every instance, unless they are pinned or sticky. `/sleep` does so only if
    you name it in `broadcast`, since a tool may well have that name.

    Args:
        pool: A `Pool`, or a handle to one. Its `capacity` is the calls at once for each instance.
        timeout: Seconds for each attempt. Waiting for an instance does not count.
        acquire_timeout: How long a call may wait for an instance in all. Default 600.
        poison_timeout: How long a request that has proved poisonous is refused.
        max_reply_bytes: A larger reply raises `ConfigError`. Streams have no limit.
        fault_on: A function of a whole `Reply`, which is true if that is a fault. If it raises,
            the caller gets that exception.
        broadcast: Further routes that go to every instance, with `*` as a wildcard.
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
        fault_on: Callable[[Reply], object] | None = None,
        broadcast: Sequence[str] = (),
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
        _check_rule("fault_on", fault_on)
        self._fault_on = fault_on
        self._broadcasts = Broadcasts(broadcast, is_gateway=self._verbatim)
        self._dispatcher: Dispatcher | None = None

    async def request(self, method: str, path: str, **options: Unpack[CallOptions]) -> Reply:
        return await self._send(Call(method, path, **options))

    @contextlib.asynccontextmanager
    async def stream(
        self, method: str, path: str, **options: Unpack[CallOptions]
    ) -> AsyncIterator[StreamedReply]:
        """As `request`, but server-sent events and JSON lines are handed on as they come.

        It fails over only before the first byte. Leaving the block early cancels the request.
        `timeout` is the longest gap between two parts.
        """
        async with self._reply_to(Call(method, path, **options), True, None) as reply:
            yield reply

    def sticky(
        self, *, resume: bool = False, resume_key: Callable[[Reply], object] | None = None
    ) -> contextlib.AbstractAsyncContextManager[StickyServer]:
        """Keeps one instance for the block, for calls that build on each other.

        Args:
            resume: If the instance fails, replay the calls on another, verify them, and go on. A
                call that is proved to bring instances down raises `PoisonInput`, and the block
                goes on from before it. What your own client sends to `endpoint` is not replayed.
            resume_key: Picks what must match of a `Reply`, beside its status. By default its body.
        """
        return self._sticky(resume=resume, resume_key=resume_key)

    @contextlib.asynccontextmanager
    async def lease(self) -> AsyncIterator[Lease]:
        """As `with pool.lease()`, without blocking the loop: for a client of your own.

        The pool cannot see the answers that your client gets, so call `lease.renew()` after them.
        """
        leases = self._open().leases
        lease = await leases.take(self._limits.acquire_timeout)
        try:
            with Lease(lease.claim) as public:
                yield public
        finally:
            leases.give_back(lease, "unused")  # its `with` block has said how it went

    async def close(self) -> None:
        """Closes its connections and hands back its leases. The pool runs on.

        Calls in flight raise `PoolUnavailable`.
        """
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher is not None:
            await dispatcher.close()

    async def __aenter__(self) -> ServicePool:
        self._open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dispatcher": None, "_fault_on": pickled("fault_on", self._fault_on)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _fault_on=loads(state["_fault_on"]))

    def __copy__(self) -> ServicePool:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _dispatcher=None)
        return copy

    async def _send(self, call: Call) -> Reply:
        if update := self._broadcasts.update_for(call):
            return await self._broadcast(update)
        return (await self._open().send(call)).reply()

    @contextlib.asynccontextmanager
    async def _sticky(
        self,
        *,
        resume: bool,
        resume_key: ReplyRule | None,
        prepare: Prepare | None = None,
        restarts: bool = False,
    ) -> AsyncIterator[StickyServer]:
        """`prepare` gets each instance first. With `restarts`, a used one is restarted after."""
        _check_rule("resume_key", resume_key)
        dispatcher = self._open()
        server = StickyServer(
            dispatcher, resume=resume, resume_key=resume_key, prepare=prepare, restarts=restarts
        )
        try:
            await dispatcher.settle(server._session)
            yield server
        finally:
            server._close()

    @contextlib.asynccontextmanager
    async def _reply_to(
        self, call: Call, may_stream: bool, share: Share | None
    ) -> AsyncIterator[StreamedReply]:
        if update := self._broadcasts.update_for(call):
            yield StreamedReply(await self._broadcast(update), None)
            return
        dispatcher = self._open()
        attempt = await dispatcher.send(call, None, may_stream, share)
        if not attempt.has_more:
            yield StreamedReply(attempt.reply(), None)
            return
        try:
            yield StreamedReply(attempt.reply(), lambda: dispatcher.read(attempt))
        finally:
            dispatcher.finish(attempt)

    async def _broadcast(self, update: Update) -> Reply:
        work = client.broadcast(self._info, update, self._limits.acquire_timeout)
        replied = await self._open().leases.run(work)
        return Reply(replied.status, CIMultiDict(replied.headers), replied.body, replied.slot)

    def _open(self) -> Dispatcher:
        dispatcher = self._dispatcher
        if dispatcher is None or dispatcher.loop.is_closed():
            dispatcher = Dispatcher(
                self._info, self._limits, self._fault_on, verbatim=self._verbatim
            )
            self._dispatcher = dispatcher
        elif dispatcher.loop is not asyncio.get_running_loop():
            raise ConfigError("This ServicePool is open on another event loop. Make one for each.")
        return dispatcher


def _check_rule(option: str, rule: Any) -> None:
    if rule is not None and not (
        callable(rule) and not isinstance(rule, type) and accepts(rule, 1)
    ):
        raise ConfigError(f"{option} must be a function of a Reply; got {rule!r}.")


class StreamedReply:
    """Iterate it for the body's parts. A stream that is cut or aborted raises `InstanceLost`."""

    def __init__(self, first: Reply, read: Callable[[], Awaitable[bytes]] | None) -> None:
        self.status = first.status
        self.headers = first.headers
        self.slot = first.slot
        self._first, self._read = first.body, read
        # False if the first part is the whole body.
        self.is_stream = read is not None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        first, self._first = self._first, b""
        if first:
            yield first
        while self._read is not None and (part := await self._read()):
            yield part
        self._read = None
