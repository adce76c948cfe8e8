"""A pool of HTTP servers that an environment's module can declare without starting it."""

from __future__ import annotations

import asyncio
import atexit
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from envpool_mgr import ConfigError, Pool, PoolUnavailable, Reply, ServicePool
from envpool_mgr._for_adapters import info_of, seconds
from envpool_mgr_adapters._rollouts import loops

_EXIT_SECONDS = 10.0
_NOT_LET_IN = (401, 402, 403, 407)

# By process, since a fork cannot use its parent's, and by whether it serves a reward function.
_Clients = dict[tuple[int, bool], tuple[Pool, ServicePool]]


class Service:
    """Names a pool, which each process opens on first use, and again if the pool has gone.

    Args:
        pool: A `Pool`; the name of a published one; or a function that returns one, such as
            `lambda: Pool.shared(...)`, which is then closed with the service.
        timeout: Seconds for each request.
        acquire_timeout: How long to wait for an instance. Default 600.
        sticky: A rollout keeps one instance. If False, each request goes to any.
        clean: A function of `server` that makes an instance ready for the next rollout, or False
            if the server keeps rollouts apart. By default an instance is restarted instead.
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
        clean: Callable[[Any], object] | Literal[False] | None = None,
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
        if not (clean is None or clean is False or (callable(clean) and sticky)):
            raise ConfigError(
                f"clean must be False, or with sticky=True a function of server; got {clean!r}."
            )
        if acquire_timeout is not None:
            acquire_timeout = seconds("acquire_timeout", acquire_timeout)
        self.timeout = seconds("timeout", timeout)
        self.sticky, self.clean = sticky, clean
        self.resume = resume
        self._resume_key, self._fault_on = resume_key, fault_on
        self.source = pool
        self._acquire_timeout = acquire_timeout
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._clients: _Clients = {}
        weakref.finalize(self, _close_soon, self._clients).atexit = False

    def pool(self) -> Pool:
        """Opens the pool if need be. It blocks briefly."""
        with self._lock:
            if self._pool is None:
                source = self.source
                opened = Pool.connect(source) if isinstance(source, str) else source
                pool = opened() if callable(opened) else opened
                if not isinstance(pool, Pool):
                    raise ConfigError(f"pool must return a Pool; got {pool!r}.")
                self._pool = pool
                Service._opened.add(self)
                atexit.unregister(_close_at_exit)  # so that it runs before the pool's own end
                atexit.register(_close_at_exit, os.getpid())
            return self._pool

    async def opened(self) -> Pool:
        return self._pool or await asyncio.to_thread(self.pool)

    async def client(self, *, for_grading: bool) -> tuple[Pool, ServicePool]:
        """The pool, and a client of it. Call it on the loop of requests."""
        pool, key = await self.opened(), (os.getpid(), for_grading)
        old = self._clients.get(key)
        if old is not None and old[0] is pool:
            return old
        client = ServicePool(
            pool,
            timeout=self.timeout,
            acquire_timeout=self._acquire_timeout,
            fault_on=functools.partial(_refuses, self._fault_on) if for_grading else self._fault_on,
        )
        self._clients[key] = pool, client
        if old is not None:
            await old[1].close()
        return pool, client

    def restarts_between_rollouts(self, pool: Pool) -> bool:
        """Raises `ConfigError` if a rollout on that pool could meet what another has left."""
        if callable(self.clean) and pool.capacity > 1:
            raise ConfigError(
                f"Pool {pool.name!r} has capacity={pool.capacity}, so clean would run under other "
                "rollouts. Set the capacity to 1, or leave clean out."
            )
        restarts = self.clean is None and pool.capacity == 1
        if restarts and info_of(pool).attached:
            raise ConfigError(
                f"The servers of pool {pool.name!r} are attached and cannot be restarted, so a "
                "rollout would find what the last one has left. Write Service(..., clean=reset) "
                "with a function reset(server), or clean=False if they keep rollouts apart."
            )
        return restarts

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
        await loops.requests.wait(_close(self._clients))
        if self._pool is not None:
            self._forget(self._pool)  # not in a thread: none can be had at exit

    @staticmethod
    async def close_all() -> None:
        for service in list(Service._opened):
            await service.close()

    def __reduce__(self) -> tuple[Any, ...]:
        own = {"timeout": self.timeout, "sticky": self.sticky, "resume": self.resume}
        rules = {"clean": self.clean, "fault_on": self._fault_on, "resume_key": self._resume_key}
        return _rebuild, (self.source, own | rules | {"acquire_timeout": self._acquire_timeout})

    def __deepcopy__(self, memo: object) -> Service:
        return self

    def _forget(self, pool: Pool) -> None:
        with self._lock:
            if self._pool is pool:
                self._pool = None
                if pool is not self.source:
                    pool.close()


def _refuses(fault_on: Callable[[Reply], object] | None, reply: Reply) -> object:
    """Whether a grader has given no score. The user's own rule may make a 4xx an answer."""
    if fault_on is None:
        return 400 <= reply.status < 500
    return reply.status in _NOT_LET_IN or fault_on(reply)


async def _close(clients: _Clients) -> None:
    for key in [key for key in clients if key[0] == os.getpid()]:
        if (pair := clients.pop(key, None)) is not None:
            await pair[1].close()


def _close_soon(clients: _Clients) -> None:
    """For a service that is dropped."""
    if clients:
        loops.requests.submit(_close(clients))


def _close_at_exit(owner: int) -> None:
    if os.getpid() == owner and any(service._clients for service in Service._opened):
        loops.requests.run(asyncio.wait_for(Service.close_all(), _EXIT_SECONDS))


def _rebuild(pool: Pool, options: dict[str, Any]) -> Service:
    return Service(pool, **options)


def as_service(service: Service | Pool) -> Service:
    if not isinstance(service, Service | Pool):
        raise ConfigError(f"service must be a Service or a Pool; got {service!r}.")
    return service if isinstance(service, Service) else _service_of(service)


_service_of = functools.lru_cache(maxsize=64)(Service)
