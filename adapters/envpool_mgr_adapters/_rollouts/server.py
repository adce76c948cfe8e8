"""What a tool or a reward function is handed."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from envpool_mgr import Endpoint, Reply
from envpool_mgr.extend import HttpVerbs

if TYPE_CHECKING:
    from envpool_mgr_adapters._rollouts.hold import Hold


class Server(HttpVerbs[Coroutine[Any, Any, Reply]]):
    """Sends requests as a `ServicePool` does. An outage is noted even if you catch its error."""

    def __init__(self, hold: Hold, *, is_scoring: bool) -> None:
        self._hold, self._is_scoring = hold, is_scoring

    @property
    def endpoint(self) -> Endpoint:
        """The rollout's instance, for a client of your own. Such a rollout cannot resume."""
        return self._hold.show_endpoint()

    def fail(self, why: str) -> None:
        """Declares an outage. Whatever your function then returns or raises is not used."""
        self._hold.fail(str(why), "bad_data")

    async def request(self, method: str, path: str, **options: Any) -> Reply:
        return await self._hold.request(method, path, options, is_scoring=self._is_scoring)


class BlockingServer(HttpVerbs[Reply]):
    """A `Server` without `await`, for a function that is not async."""

    def __init__(self, server: Server, loop: asyncio.AbstractEventLoop) -> None:
        self._server, self._loop = server, loop

    @property
    def endpoint(self) -> Endpoint:
        return self._server.endpoint

    def fail(self, why: str) -> None:
        self._loop.call_soon_threadsafe(self._server.fail, why)  # before the function's result

    def request(self, method: str, path: str, **options: Any) -> Reply:
        work = self._server.request(method, path, **options)
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
