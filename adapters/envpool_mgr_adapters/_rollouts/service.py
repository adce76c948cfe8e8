"""A pool of HTTP servers that an environment's module can declare without starting it."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from envpool_mgr import ConfigError, Pool, PoolUnavailable, Reply, ServicePool
from envpool_mgr._for_adapters import seconds

_Clients = dict[asyncio.AbstractEventLoop, tuple[Pool, ServicePool]]


class Service:
    """Names a pool, which each process opens on first use, and again if the pool has gone.

    Args:
        pool: A `Pool`; the name of a published one; or a function that returns one, such as
            `lambda: Pool.shared(...)`, which is then closed with the service.
        timeout: Seconds for each request.
        acquire_timeout: How long to wait for an instance. Default 600.
        sticky: A rollout keeps one instance. If False, each request goes to any.
        fault_on: A function of a `Reply`, which is true if that is an outage.
        resume: After a fault, a rollout's requests are sent again to another instance.
        resume_key: Picks what must then match of a `Reply`. By default its body.
    """

    _opened: ClassVar[weakref.WeakSet[Service]] = weakref.WeakSet()

    def __init__(
        self,
        pool: Pool | str | Callable[[], Pool],
        *,
        timeout: float = 30.0,
        acquire_timeout: float | None = None,
        sticky: bool = True,
        fault_on: Callable[[Reply], object] | None = None,
        resume: bool = True,
        resume_key: Callable[[Reply], object] | None = None,
    ) -> None:
        if not isinstance(pool, Pool | str) and not callable(pool):
            raise ConfigError(
                f"pool must be a Pool, its name, or a function that returns one; got {pool!r}."
            )
        for option, rule in (("fault_on", fault_on), ("resume_key", resume_key)):
            if rule is not None and (isinstance(rule, type) or not callable(rule)):
                raise ConfigError(f"{option} must be a function of a Reply; got {rule!r}.")
        if acquire_timeout is not None:
            acquire_timeout = seconds("acquire_timeout", acquire_timeout)
        self.timeout = seconds("timeout", timeout)
        self.sticky = sticky
        self.resume = resume
        self._resume_key, self._fault_on = resume_key, fault_on
        self._source = pool
        self._options: dict[str, Any] = {"acquire_timeout": acquire_timeout, "fault_on": fault_on}
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._clients: _Clients = {}
        weakref.finalize(self, _close_soon, self._clients, os.getpid()).atexit = False

    def pool(self) -> Pool:
        """Opens the pool if need be. It blocks briefly."""
        with self._lock:
            if self._pool is None:
                source = self._source
                opened = Pool.connect(source) if isinstance(source, str) else source
                pool = opened() if callable(opened) else opened
                if not isinstance(pool, Pool):
                    raise ConfigError(f"pool must return a Pool; got {pool!r}.")
                self._pool = pool
                Service._opened.add(self)
            return self._pool

    async def client(self) -> tuple[Pool, ServicePool]:
        """The pool, and this event loop's client of it."""
        pool = self._pool or await asyncio.to_thread(self.pool)
        loop = asyncio.get_running_loop()
        old = self._clients.get(loop)
        if old is not None and old[0] is pool:
            return old
        client = ServicePool(pool, timeout=self.timeout, **self._options)
        for other in list(self._clients):
            if other.is_closed():
                self._clients.pop(other, None)
        self._clients[loop] = pool, client
        if old is not None:
            await old[1].close()
        return pool, client

    def forget_if_gone(self, pool: Pool) -> bool:
        """Whether `pool` has ended, in which case the next use opens another. It blocks."""
        try:
            if pool.status().ended is None:
                return False
        except PoolUnavailable:
            pass
        self._forget(pool)
        return True

    async def close(self) -> None:
        """Closes its connections, and the pool if the service made it. A later use reopens it."""
        if (pair := self._clients.pop(asyncio.get_running_loop(), None)) is not None:
            await pair[1].close()
        if self._pool is not None and all(loop.is_closed() for loop in list(self._clients)):
            self._forget(self._pool)  # not in a thread: none can be had at exit

    @staticmethod
    async def close_all() -> None:
        for service in list(Service._opened):
            await service.close()

    def __reduce__(self) -> tuple[Any, ...]:
        own = {"timeout": self.timeout, "sticky": self.sticky, "resume": self.resume}
        return _rebuild, (self._source, own | self._options | {"resume_key": self._resume_key})

    def __deepcopy__(self, memo: object) -> Service:
        return self

    def _forget(self, pool: Pool) -> None:
        with self._lock:
            if self._pool is pool:
                self._pool = None
                if pool is not self._source:
                    pool.close()


def _close_soon(clients: _Clients, owner: int) -> None:
    """For a service that is dropped. Its user may have no way to reach the loop, as with SkyRL."""
    for loop, (_, client) in clients.items():
        if loop.is_running() and os.getpid() == owner:
            asyncio.run_coroutine_threadsafe(client.close(), loop)


def _rebuild(pool: Pool, options: dict[str, Any]) -> Service:
    return Service(pool, **options)


def as_service(service: Service | Pool) -> Service:
    if not isinstance(service, Service | Pool):
        raise ConfigError(f"service must be a Service or a Pool; got {service!r}.")
    return service if isinstance(service, Service) else _service_of(service)


_service_of = functools.lru_cache(maxsize=64)(Service)
