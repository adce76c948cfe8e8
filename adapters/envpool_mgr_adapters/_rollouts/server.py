"""What a tool or a reward function is handed."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from envpool_mgr import Endpoint, Reply
from envpool_mgr.extend import HttpVerbs
from envpool_mgr_adapters._rollouts import loops

if TYPE_CHECKING:
    from envpool_mgr_adapters._rollouts.hold import Hold


class _OfRollout:
    def __init__(self, hold: Hold) -> None:
        self._hold = hold

    @property
    def url(self) -> str:
        """The rollout's own address, for any HTTP client. Its calls count as `request`'s do."""
        return self._hold.address.url

    @property
    def endpoint(self) -> Endpoint:
        """The instance itself, for what is not HTTP. Such a rollout cannot resume."""
        return self._hold.show_endpoint()

    def fail(self, why: str) -> None:
        """Declares an outage. Whatever your function then returns or raises is not used."""
        self._hold.fail(str(why), "bad_data", "declared")


class Server(_OfRollout, HttpVerbs[Coroutine[Any, Any, Reply]]):
    """Sends requests as a `ServicePool` does. An outage is noted even if you catch its error."""

    async def request(self, method: str, path: str, **options: Any) -> Reply:
        return await loops.requests.wait(self._hold.request(method, path, options))


class BlockingServer(_OfRollout, HttpVerbs[Reply]):
    """A `Server` without `await`, for a function that is not async."""

    def request(self, method: str, path: str, **options: Any) -> Reply:
        return loops.requests.run(self._hold.request(method, path, options))
