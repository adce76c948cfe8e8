"""What a tool or a reward function is handed."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from envpool_mgr import (
    ConfigError,
    Endpoint,
    InstanceLost,
    PoisonInput,
    PoolUnavailable,
    Reply,
    ServicePool,
    StickyServer,
)
from envpool_mgr.extend import HttpVerbs


class Server(HttpVerbs[Coroutine[Any, Any, Reply]]):
    """Sends requests as a `ServicePool` does. An outage is noted even if you catch its error."""

    def __init__(
        self,
        target: ServicePool | StickyServer,
        defaults: dict[str, Any],
        on_outage: Callable[[Exception], None],
    ) -> None:
        self._target, self._defaults, self._on_outage = target, defaults, on_outage
        self.has_shown_endpoint = False

    @property
    def endpoint(self) -> Endpoint:
        """The rollout's instance, for a client of your own."""
        if not isinstance(self._target, StickyServer):
            raise ConfigError("This server has no endpoint: each request goes to any instance.")
        self.has_shown_endpoint = True
        return self._target.endpoint

    async def request(self, method: str, path: str, **options: Any) -> Reply:
        try:
            return await self._target.request(method, path, **{**self._defaults, **options})
        except (InstanceLost, PoisonInput, PoolUnavailable) as error:
            self._on_outage(error)
            raise


class BlockingServer(HttpVerbs[Reply]):
    """A `Server` without `await`, for a function that is not async."""

    def __init__(self, server: Server, loop: asyncio.AbstractEventLoop) -> None:
        self._server, self._loop = server, loop

    @property
    def endpoint(self) -> Endpoint:
        return self._server.endpoint

    def request(self, method: str, path: str, **options: Any) -> Reply:
        work = self._server.request(method, path, **options)
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
