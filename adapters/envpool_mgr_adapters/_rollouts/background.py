"""Holds for trainers that block, on an event loop of our own."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from envpool_mgr._for_adapters import LoopThread
from envpool_mgr_adapters._rollouts.hold import Hold, Lost
from envpool_mgr_adapters._rollouts.service import Service

T = TypeVar("T")

_EXIT_SECONDS = 10.0


class _Loop:
    """One for each process. The first callers may come from many threads at once."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.started: tuple[LoopThread, asyncio.AbstractEventLoop] | None = None


_loops: dict[int, _Loop] = {}


def run(work: Coroutine[Any, Any, T]) -> T:
    return _started()[0].run(work)


async def run_from_loop(work: Coroutine[Any, Any, T]) -> T:
    """As `run`, for a caller on a loop of its own."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _started()[1]))


def _started() -> tuple[LoopThread, asyncio.AbstractEventLoop]:
    own = _loops.setdefault(pid := os.getpid(), _Loop())
    with own.lock:
        if own.started is None:
            own.started = (thread := LoopThread()), thread.run(_running_loop())
            atexit.register(_close_services, pid)
        return own.started


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


def _close_services(pid: int) -> None:
    if os.getpid() == pid:  # a fork inherits this, but not the thread
        run(asyncio.wait_for(Service.close_all(), _EXIT_SECONDS))


class Episode:
    """It lives on the loop, and has no reference to its env, which can therefore be collected."""

    def __init__(self, service: Service, idle_timeout: float) -> None:
        self.hold = Hold(service)
        self._idle_timeout = idle_timeout
        self._idle: asyncio.TimerHandle | None = None
        self._begun: asyncio.Future[Hold] | None = None

    async def call(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        limit: float,
        *,
        is_scoring: bool = False,
    ) -> Any:
        """As `Hold.call`. The first takes the instance."""
        self._begun = self._begun or asyncio.ensure_future(self.hold.__aenter__())
        await self._begun
        self._stop_idling()
        try:
            return await self.hold.call(function, arguments, limit, is_scoring=is_scoring)
        except Lost:
            await self.end()
            await self.hold.is_worth_a_rerun()  # the next episode must not get a pool that is gone
            raise
        finally:
            if self.hold.loss is None:
                self._stop_idling()
                self._idle = self._begun.get_loop().call_later(self._idle_timeout, self._expire)

    async def end(self) -> None:
        self._stop_idling()
        await self.hold.__aexit__()

    def end_soon(self) -> None:
        """From any thread, without waiting."""
        if self._begun is not None:
            asyncio.run_coroutine_threadsafe(self.end(), self._begun.get_loop())

    def _stop_idling(self) -> None:
        if self._idle is not None:
            self._idle.cancel()

    def _expire(self) -> None:
        self.hold.lose(f"no step came for idle_timeout={self._idle_timeout:g} s")
        self.end_soon()
