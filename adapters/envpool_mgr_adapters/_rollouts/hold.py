"""One rollout's use of a service, and whether an outage has touched it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
from envpool_mgr._for_adapters import Call, FaultKind, UnprovedReply, describe_error
from envpool_mgr_adapters._deadlines import ends_within
from envpool_mgr_adapters._rollouts import loops
from envpool_mgr_adapters._rollouts.address import Address
from envpool_mgr_adapters._rollouts.functions import in_thread
from envpool_mgr_adapters._rollouts.losses import Cause, RolloutLost
from envpool_mgr_adapters._rollouts.server import BlockingServer, Server
from envpool_mgr_adapters._rollouts.service import Service
from envpool_mgr_adapters._rollouts.stalls import Overrun, Timed

if TYPE_CHECKING:
    from envpool_mgr._for_adapters import StickyServer

_CLEANING_SECONDS = 600.0
# The share of a time limit that may be unexplained: for one request, and for a whole rollout.
_REQUEST_TOLERANCE, _ROLLOUT_TOLERANCE = 0.1, 0.25


@dataclass
class Grading:
    """What the requests of one call of a reward function have met."""

    service: Service
    is_broken_by_answer: bool = False
    last_body: bytes = b""


class Hold:
    """An async context manager that has the service's instance, or else a `loss`.

    Use it on any loop. `request` and the private coroutines run on the loop of requests.

    Attributes:
        loss: Once it is set, nothing of the rollout may be scored. Leaving the block may set it.
        on_loss: Called when that happens, in any thread.
        is_worth_a_rerun: After a loss, once the block is left.
    """

    def __init__(self, service: Service | None, *, for_grading: bool = False) -> None:
        self.service, self._for_grading = service, for_grading
        self.pool: Pool | None = None
        self.loss: RolloutLost | None = None
        self.on_loss: Callable[[], object] = lambda: None
        self.is_worth_a_rerun = True
        self.grading: Grading | None = None
        self.turn_to_grade = asyncio.Lock()
        self._held, self._lock = contextlib.AsyncExitStack(), threading.Lock()
        self._target: ServicePool | StickyServer | None = None
        self._sticky: StickyServer | None = None
        self._address: Address | None = None
        # Whether a failed request is tried again, without which its failure proves nothing.
        self._repeats = False
        # The sticky server's `moves` when the user's code first took its address.
        self._shown_at: int | None = None
        # Each with the function that notes it as given up.
        self._under_way: dict[asyncio.Task[Reply], Callable[[], None]] = {}
        # All requests, and those that the sticky server has recorded, in its order.
        self._timed: list[Timed] = []
        self._recorded: list[Timed] = []
        self._overruns: list[Overrun] = []
        # Says so if the last request got a 4xx, unless it had nothing to delete.
        self._refusal: str | None = None
        self._has_ended = False

    async def __aenter__(self) -> Hold:
        try:
            await loops.requests.wait(self._open())
        except BaseException:
            loops.requests.submit(self._close(judges=False))
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            await loops.requests.wait(self._close(kind is None or issubclass(kind, Exception)))
        except BaseException:  # it may have been cancelled before it began
            loops.requests.submit(self._close(judges=False))
            raise

    @property
    def has_instance(self) -> bool:
        return self._sticky is not None and not self._has_ended

    @property
    def address(self) -> Address:
        with self._lock:
            if self._address is None:
                if self._has_ended:
                    raise ConfigError("This rollout has ended, and its address with it.")
                self._address = Address(self.request, self._is_instance)
                self._held.push_async_callback(self._address.close)
            return self._address

    def show_endpoint(self) -> Endpoint:
        if self._sticky is None:
            raise ConfigError("This server has no endpoint: each request goes to any instance.")
        if self._shown_at is None:
            self._shown_at = self._sticky.moves
        return self._sticky.endpoint

    # Losses

    def lose(self, why: str, cause: Cause) -> None:
        if self.loss is None:
            self.loss = RolloutLost(why, cause)
            self.on_loss()

    def fail(self, detail: str, kind: FaultKind, cause: Cause = "server") -> None:
        """A loss that makes the instance suspect."""
        self.lose(detail, cause)
        if self._sticky is not None:
            loops.requests.soon(functools.partial(self._sticky.fail, detail, kind=kind))

    def overran(self, began: float, ended: float, why: str) -> None:
        """The trainer's limit has cut the rollout. That is a loss, unless the policy stalled."""
        self._overruns.append(Overrun(began, ended, _ROLLOUT_TOLERANCE, why))

    async def notice(self, error: BaseException | None) -> None:
        """Notes a loss that the user's own code has raised, or has met on `endpoint`."""
        if isinstance(error, InstanceLost | PoolUnavailable):
            self._note(error)
        if self.loss is None and self.has_instance and self._shown_at is not None:
            await loops.requests.wait(self._check_endpoint(error))

    async def check(self, error: BaseException | None = None) -> None:
        """Raises `RolloutLost` if there is a loss."""
        await self.notice(error)
        if self.loss is not None:
            raise RolloutLost(str(self.loss), self.loss.cause) from error

    # The user's functions

    async def call(
        self, function: Callable[..., Any], arguments: Mapping[str, Any], timeout: float | None
    ) -> Any:
        """Runs it, with `server` if it takes one. Raises `RolloutLost`, or its own error."""
        await self.check()
        if self.service is not None and "server" in inspect.signature(function).parameters:
            arguments = {**arguments, "server": self._server_for(function)}
        is_async = inspect.iscoroutinefunction(function)
        work = asyncio.ensure_future(
            function(**arguments) if is_async else in_thread(function, arguments)
        )
        try:
            # A request has limits of its own, and to cut it would cut the search for its fault.
            is_in_time = await ends_within(asyncio.shield(work), timeout) or (
                await self.drain() and await ends_within(work, timeout)
            )
        finally:
            work.cancel()
        if not is_in_time:
            name = getattr(function, "__name__", "a tool")
            self.fail(f"{name} did not return within {timeout:g} s", "timeout", "timeout")
        await self.check(work.exception() if is_in_time else None)
        return work.result()

    async def set_up(self, *call: Any) -> Any:
        """As `call`, before the policy has acted. So whatever breaks a server is not its doing."""
        try:
            return await self.call(*call)
        except PoisonInput as error:
            self._note(error)
            await self.check(error)

    async def drain(self) -> bool:
        """Waits for the requests that are under way, and says whether there were any."""
        return await loops.requests.wait(self._drain())

    def _server_for(self, function: Callable[..., Any]) -> Server | BlockingServer:
        return Server(self) if inspect.iscoroutinefunction(function) else BlockingServer(self)

    # On the loop of requests

    async def request(self, method: str, path: str, options: dict[str, Any]) -> Reply:
        """If its caller gives up, it runs on to find out why it was slow."""
        if self.loss is not None or self._has_ended:
            raise InstanceLost(f"{method} was not sent: {self.loss or 'its rollout has ended.'}")
        self._timed.append(timed := Timed(time.time(), math.inf))
        sending = asyncio.ensure_future(self._send(method, path, options, timed))

        def give_up() -> None:
            why = f"{_name(method, path)} was given up by its client, while its server was slow."
            self._overruns.append(Overrun(timed.began, time.time(), _REQUEST_TOLERANCE, why))
            sending.add_done_callback(lambda done: done.cancelled() or done.exception())

        self._under_way[sending] = give_up
        sending.add_done_callback(self._under_way.pop)
        try:
            return await asyncio.shield(sending)
        except asyncio.CancelledError:
            give_up()
            raise

    async def _send(self, method: str, path: str, options: dict[str, Any], timed: Timed) -> Reply:
        assert self._target is not None
        assert self.service is not None
        grading = self.grading or Grading(self.service)
        defaults: Any = {"timeout": grading.service.timeout, "idempotent": self._repeats}
        try:
            reply = await self._target._send(Call(method, path, is_tool=True, **defaults | options))
            fault_on = grading.service._fault_on
            if isinstance(reply, UnprovedReply) or (fault_on is not None and fault_on(reply)):
                cause: Cause = "refused" if 400 <= reply.status < 500 else "server"
                said = f"status {reply.status}, {reply.text()[:200]!r}"
                raise RolloutLost(f"{_name(method, path)} got no usable answer: {said}.", cause)
        except (InstanceLost, PoisonInput, PoolUnavailable) as error:
            if isinstance(error, PoisonInput) and self._repeats:
                grading.is_broken_by_answer, timed.proved = True, math.inf
            else:
                self._note(error)
            raise
        finally:
            timed.ended = time.time()
        self._recorded.append(timed)
        grading.is_broken_by_answer |= reply.status >= 500
        grading.last_body = reply.body
        is_refused = reply.status >= 400 and (method, reply.status) != ("DELETE", 404)
        self._refusal = f"{_name(method, path)} got status {reply.status}." if is_refused else None
        return reply

    async def _open(self) -> None:
        if (service := self.service) is None:
            return
        # A grader of its own keeps no state, unless it has some to clean.
        is_sticky = callable(service.clean) if self._for_grading else service.sticky
        self._repeats = service.resume or (self._for_grading and not is_sticky)
        try:
            for_judges = self._for_grading and not is_sticky
            self.pool, self._target = await service.client(for_grading=for_judges)
            if is_sticky:
                sticky = self._target._sticky(
                    resume=service.resume,
                    resume_key=service._resume_key,
                    restarts=service.restarts_between_rollouts(self.pool),
                    prepare=self._clean if service.clean else None,
                )
                self._target = self._sticky = await self._held.enter_async_context(sticky)
        except (InstanceLost, PoolUnavailable) as error:
            self._note(error)

    async def _clean(self, instance: StickyServer) -> None:
        """Raises `InstanceLost` if that instance cannot be cleaned."""
        assert self.service is not None
        assert self.service.clean
        hold, clean = Hold(self.service), self.service.clean
        hold.pool, hold._target, hold._sticky = self.pool, instance, instance
        try:
            cleaning = functools.partial(clean, hold._server_for(clean))
            await loops.functions.wait(hold.call(cleaning, {}, _CLEANING_SECONDS))
            if hold._refusal is not None:
                raise RolloutLost(hold._refusal, "server")
        finally:
            await hold._close(judges=False)

    async def _close(self, judges: bool) -> None:
        with self._lock:
            judges, self._has_ended = judges and not self._has_ended, True
        for give_up in self._under_way.values():  # its client may be gone, unnoticed as yet
            give_up()
        try:
            if judges and self.loss is None and self._overruns:
                await self._judge_overruns()
        finally:
            for sending in self._under_way:
                sending.cancel()
            await self._held.aclose()
        if judges and self.loss is not None:
            self.is_worth_a_rerun = self.loss.is_outage
            if self.service is not None and self.pool is not None:
                # To wait out `acquire_timeout` again makes sense only for another pool.
                is_gone = await asyncio.to_thread(self.service.forget_if_gone, self.pool)
                self.is_worth_a_rerun &= is_gone or self.loss.cause != "unavailable"

    async def _judge_overruns(self) -> None:
        def first_unexplained() -> Overrun | None:
            return next((o for o in self._overruns if not o.is_the_policys(self._timed)), None)

        await self._drain()
        if self.loss is None and first_unexplained() and self._recorded and self._sticky:
            for timed, seconds in zip(self._recorded, await self._sticky._rehearse(), strict=False):
                timed.proved = seconds
        if overrun := first_unexplained():
            self.lose(overrun.why, "timeout")

    async def _drain(self) -> bool:
        return bool(self._under_way and await asyncio.wait(self._under_way))

    async def _check_endpoint(self, error: BaseException | None) -> None:
        sticky = self._sticky
        assert sticky is not None
        if error is not None:
            await sticky.just_died()
        if sticky.moves != self._shown_at:
            why = "its instance was lost, with what a client of your own had done there"
            self.lose(why, "server")
        elif sticky.lost is not None:
            self.fail(sticky.lost, "crash")
        elif error is not None and sticky.is_fault(error):
            self.fail(describe_error(error), "disconnect")

    async def _is_instance(self, address: str) -> bool:
        if self._sticky is not None:
            return self._sticky.endpoint.address == address
        assert self.pool is not None
        slots = (await asyncio.to_thread(self.pool.status)).slots
        return any(slot.endpoint and slot.endpoint.address == address for slot in slots)

    def _note(self, error: Exception) -> None:
        if isinstance(error, RolloutLost):
            self.lose(str(error), error.cause)
        else:
            is_away = isinstance(error, PoolUnavailable)
            self.lose(describe_error(error), "unavailable" if is_away else "server")


def _name(method: str, path: str) -> str:
    return f"{method} {path.partition('?')[0][:200]}"  # a query can hold a key
