"""HTTP services on a pool, for callers that block."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from envpool_mgr._forks import after_fork
from envpool_mgr._loop_thread import LoopThread
from envpool_mgr._pool.pool import Pool
from envpool_mgr._services.calls import Reply
from envpool_mgr._services.service_pool import ServicePool
from envpool_mgr._services.sticky import StickyServer
from envpool_mgr._verbs import CallOptions, HttpVerbs

if TYPE_CHECKING:
    from typing_extensions import Unpack

_inherited: list[object] = []


class BlockingServer(HttpVerbs[Reply]):
    """The requests of a `ServicePool` or a `StickyServer`, without `await`."""

    def __init__(self, target: ServicePool | StickyServer, thread: LoopThread | None) -> None:
        self._target, self._thread = target, thread

    def request(self, method: str, path: str, **options: Unpack[CallOptions]) -> Reply:
        return self._loop().run(self._target.request(method, path, **options))

    def _loop(self) -> LoopThread:
        assert self._thread is not None
        return self._thread


class BlockingServicePool(BlockingServer):
    """A `ServicePool`, with the same options, that any number of threads may call.

    A pickled or forked copy is a new client of the same pool, so a factory can close over it.
    """

    _target: ServicePool

    def __init__(self, pool: Pool, **options: Any) -> None:
        self.__setstate__(ServicePool(pool, **options))

    @contextlib.contextmanager
    def sticky(self, **options: Any) -> Iterator[BlockingServer]:
        """Keeps one instance for the block. It takes the options of `ServicePool.sticky`."""
        thread, held = self._loop(), contextlib.AsyncExitStack()
        try:
            yield BlockingServer(
                thread.run(held.enter_async_context(self._target.sticky(**options))), thread
            )
        finally:
            thread.run(held.aclose())

    def close(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
        if thread is not None:
            thread.run(self._target.close())
            thread.close()

    def __enter__(self) -> BlockingServicePool:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> ServicePool:
        return self._target

    def __setstate__(self, services: ServicePool) -> None:
        super().__init__(copy.copy(services), None)
        self._lock = threading.Lock()
        after_fork(self, BlockingServicePool._leave_to_parent)

    def _leave_to_parent(self) -> None:
        _inherited.append((self._target, self._thread))  # closing them would reach the parent's
        self.__setstate__(self._target)

    def _loop(self) -> LoopThread:
        with self._lock:
            self._thread = self._thread or LoopThread()
            return self._thread
