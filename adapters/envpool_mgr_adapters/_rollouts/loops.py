"""The two event loops that each process runs for its rollouts."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from envpool_mgr._for_adapters import LoopThread

T = TypeVar("T")


class Loop:
    """It starts on first use, and again in a forked child. Any thread may call it."""

    _loop: asyncio.AbstractEventLoop | None

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._started())

    def soon(self, call: Callable[[], object]) -> None:
        self._started().call_soon_threadsafe(call)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Blocks for `work`. Ctrl-C cancels it."""
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    async def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """As `run`, for a caller on a loop of its own."""
        return await asyncio.wrap_future(self.submit(work))

    def _started(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:  # a finalizer may come here while its thread has the lock
            with self._lock:
                self._loop = self._loop or LoopThread().run(_running_loop())
        return self._loop

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._loop = None


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


# Sends all requests, and answers on `server.url`. No function of the user's runs on it, since one
# that makes a blocking call to that address would wait for itself.
requests = Loop()
# Runs the user's functions for callers that have no loop.
functions = Loop()
