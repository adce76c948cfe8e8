"""One rollout's use of a service, and whether an outage has touched it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from envpool_mgr import (
    ConfigError,
    Endpoint,
    InstanceLost,
    PoisonInput,
    Pool,
    PoolUnavailable,
    Reply,
    ServicePool,
)
from envpool_mgr._for_adapters import FaultKind, describe_error
from envpool_mgr_adapters._deadlines import ends_within
from envpool_mgr_adapters._rollouts.server import BlockingServer, Server
from envpool_mgr_adapters._rollouts.service import Service

if TYPE_CHECKING:
    from envpool_mgr._for_adapters import StickyServer

# The metric that counts how often a rollout was lost.
LOST_METRIC = "envpool_lost"


class Lost(Exception):
    """The hold has a `loss`."""


class DeclaredLoss(Exception):
    """The base of each adapter's own error for a loss, which the user's code may raise too."""


class Hold:
    """An async context manager that has the service's instance, or else a `loss`.

    Attributes:
        loss: What went wrong, or None. Once it is set, nothing of the rollout may be scored.
        on_loss: Called when that happens.
    """

    def __init__(self, service: Service | None, *, for_scoring: bool = False) -> None:
        self.service = service
        self.loss: str | None = None
        self.on_loss: Callable[[], None] = lambda: None
        self._for_scoring = for_scoring
        self._defaults: dict[str, Any] = {}
        self._held = contextlib.AsyncExitStack()
        self._pool: Pool | None = None
        self._client: ServicePool | None = None
        self._sticky: StickyServer | None = None
        # The sticky server's `moves` when the user's code first took its address.
        self._shown_at: int | None = None
        self._has_waited_in_vain = False

    async def __aenter__(self) -> Hold:
        if (service := self.service) is None:
            return self
        try:
            self._pool, self._client = await service.client()
            if service.sticky and not self._for_scoring:
                sticky = self._client.sticky(resume=service.resume, resume_key=service._resume_key)
                self._sticky = await self._held.enter_async_context(sticky)
            elif self._for_scoring or service.resume:
                self._defaults["idempotent"] = True
        except PoolUnavailable as error:
            self._note(error)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._held.aclose()

    def finish_within(self, limit: float | None) -> None:
        """Makes requests time out well before the trainer's own `limit`, which blames nobody.

        A request that hangs is tried twice, and there must be time for more.
        """
        if limit is not None and self.service is not None:
            self._defaults["timeout"] = min(
                self._defaults.get("timeout", self.service.timeout), limit / 3
            )

    def lose(self, why: str) -> None:
        if self.loss is None:
            self.loss = why
            self.on_loss()

    def fail(self, detail: str, kind: FaultKind) -> None:
        """A loss that makes the instance suspect."""
        if self._sticky is not None:
            self._sticky.fail(detail, kind=kind)
        self.lose(detail)

    def show_endpoint(self) -> Endpoint:
        if self._sticky is None:
            raise ConfigError("This server has no endpoint: each request goes to any instance.")
        if self._shown_at is None:
            self._shown_at = self._sticky.moves
        return self._sticky.endpoint

    async def request(
        self, method: str, path: str, options: dict[str, Any], *, is_scoring: bool
    ) -> Reply:
        """What fails alike on a fresh instance is the policy's doing, unless it is to score it."""
        target, service = self._sticky or self._client, self.service
        assert target is not None
        assert service is not None
        try:
            reply = await target.request(method, path, **{**self._defaults, **options})
            is_declared = service._fault_on is not None and service._fault_on(reply)
            if is_declared or (is_scoring and reply.status >= 500):
                what = f"{method} {path.partition('?')[0]}"
                raise InstanceLost(f"{what} got no answer fit for use: status {reply.status}.")
        except (InstanceLost, PoisonInput, PoolUnavailable) as error:
            if is_scoring or not (isinstance(error, PoisonInput) and service.resume):
                self._note(error)
            raise
        return reply

    async def call(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        timeout: float | None = None,
        *,
        is_scoring: bool = False,
    ) -> Any:
        """Runs the user's function, with `server` if it takes one. Raises `Lost`, or its error."""
        await self.check()
        is_async = inspect.iscoroutinefunction(function)
        if self._client is not None and "server" in inspect.signature(function).parameters:
            server = Server(self, is_scoring=is_scoring or self._for_scoring)
            blocking = BlockingServer(server, asyncio.get_running_loop())
            arguments = {**arguments, "server": server if is_async else blocking}
        work = asyncio.ensure_future(
            function(**arguments) if is_async else _in_thread(function, arguments)
        )
        if is_late := not await ends_within(work, timeout):
            name = getattr(function, "__name__", "a tool")
            self.fail(f"{name} did not return within {timeout:g} s", "timeout")
        await self.check(None if is_late else work.exception())
        return work.result()

    async def check(self, error: BaseException | None = None) -> None:
        """Raises `Lost` if there is a loss, or if the user's own client has met one."""
        if isinstance(error, DeclaredLoss | InstanceLost | PoolUnavailable):
            self.lose(describe_error(error))
        if self.loss is None and (sticky := self._sticky) and self._shown_at is not None:
            if error is not None:
                await sticky.just_died()
            if sticky.moves != self._shown_at:
                self.lose("its instance was lost, with what a client of your own had done there")
            elif sticky.lost is not None:
                self.fail(sticky.lost, "crash")
            elif error is not None and sticky.is_fault(error):
                self.fail(describe_error(error), "disconnect")
        if self.loss is not None:
            raise Lost(self.loss) from error

    async def is_worth_a_rerun(self) -> bool:
        """False if it has waited out `acquire_timeout` on a pool that is still there."""
        if self.service is None or self._pool is None:
            return True
        is_gone = await asyncio.to_thread(self.service.forget_if_gone, self._pool)
        return is_gone or not self._has_waited_in_vain

    def _note(self, error: Exception) -> None:
        self._has_waited_in_vain |= isinstance(error, PoolUnavailable)
        self.lose(describe_error(error))


async def _in_thread(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    # A thread of its own: calls that hang would use up the loop's few.
    future = concurrent.futures.Future[Any]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(**arguments))
        except StopIteration as error:  # no asyncio future can carry it
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="envpool-tool", daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result
