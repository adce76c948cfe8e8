"""A rollout as a block, and a reward function to call in it or, on another pool, after it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from envpool_mgr import ConfigError, Pool, PoolUnavailable
from envpool_mgr._for_adapters import info_of
from envpool_mgr_adapters._rollouts import (
    BlockingServer,
    Grader,
    Hold,
    Server,
    Service,
    as_service,
    giving_up_in_outage,
    loops,
)

# The holds of the blocks that the caller is in, and perhaps some that have ended.
_holds: ContextVar[tuple[Hold, ...]] = ContextVar("holds", default=())
# The addresses of the pools on which rollouts have kept an instance.
_stateful: set[str] = set()


class rollout:
    """Keeps one clean instance of `service` for a `with` or `async with` block, and gives `server`.

    After a fault, the block's requests are replayed on another instance. If that fails, leaving
    raises `RolloutLost`, even if the error was caught. So does entering, if it gets no instance.
    Once twenty in a row have got none, over ten rounds, the error is `PoolUnavailable`.
    """

    def __init__(self, service: Service | Pool) -> None:
        self._service, self._began = as_service(service), time.monotonic()
        self._hold, self._is_used = Hold(self._service), False

    async def __aenter__(self) -> Server:
        self._begin()
        await self._enter()
        return Server(self._hold)

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        is_interrupted = not isinstance(error, Exception | None)
        try:
            if not is_interrupted:
                await self._hold.notice(error)
        finally:
            await self._hold.__aexit__(kind)
        if not is_interrupted:
            with giving_up_in_outage(self._service.source, self._began):
                await self._hold.check(error)

    def __enter__(self) -> BlockingServer:
        self._begin()
        loops.requests.run(self._enter())
        return BlockingServer(self._hold)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        loops.requests.run(self.__aexit__(kind, error, traceback))

    def _begin(self) -> None:
        if self._is_used:
            raise ConfigError("Call rollout(service) again for each block.")
        self._is_used = True
        _holds.set((self._hold, *(hold for hold in _holds.get() if hold.has_instance)))

    async def _enter(self) -> None:
        if (await self._hold.__aenter__()).loss is not None:
            await self.__aexit__(None, None, None)
        if self._hold.pool is not None and self._hold.has_instance:
            _stateful.add(info_of(self._hold.pool).address)


def pooled_reward(
    service: Service | Pool, *, penalty: float = 0.0
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Hands a reward function its argument `server`. Call it without that.

    In a `rollout` on the same pool, it is graded on that rollout's instance. It gives `penalty` for
    an answer that is proved to break its grader, and raises `RolloutLost` if it can give no score.
    """
    grader = Grader(service, penalty)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        whole = inspect.signature(function)
        shown = whole.replace(parameters=[p for n, p in whole.parameters.items() if n != "server"])

        async def score(*arguments: Any, **named: Any) -> Any:
            given = shown.bind(*arguments, **named)
            named = {**given.kwargs, **dict(zip(shown.parameters, given.args, strict=False))}
            own = [hold for hold in _holds.get() if await grader.uses_pool_of(hold)]
            if not own and grader.service.sticky:
                await _refuse_if_stateful(grader.service, function.__name__)
            if own:
                return await grader.score(function, named, own[0])
            with giving_up_in_outage(grader.service.source, time.monotonic()):
                return await grader.score(function, named)

        def score_blocking(*arguments: Any, **named: Any) -> Any:
            return loops.functions.run(score(*arguments, **named))

        reward = score if inspect.iscoroutinefunction(function) else score_blocking
        vars(functools.update_wrapper(reward, function))["__signature__"] = shown
        return reward

    return decorate


async def _refuse_if_stateful(service: Service, name: str) -> None:
    with contextlib.suppress(PoolUnavailable):  # the grader makes a loss of that
        if (pool := info_of(await service.opened())).address in _stateful:
            raise ConfigError(
                f"{name} was called outside a rollout on pool {pool.name!r}, so it would grade "
                "some other instance. Call it inside the block, and in another thread through "
                "asyncio.to_thread or contextvars.copy_context().run. If it needs nothing that "
                "a rollout has left, give it Service(..., sticky=False)."
            )
