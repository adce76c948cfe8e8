"""The API key that a pool's servers want, for the requests that the pool makes by itself."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from envpool_mgr._backends.exchange import Response

Headers = Sequence[tuple[str, str]]
MOST_KEYS = 8


class Keys:
    """Values of `Authorization` that are meant for this pool's servers. They stay in memory."""

    def __init__(self) -> None:
        self._offered = deque[str](maxlen=MOST_KEYS)
        self._accepted: str | None = None

    def offer(self, authorization: str) -> None:
        if authorization not in self._offered.copy():
            self._offered.appendleft(authorization)

    def send(self, request: Callable[[Headers], Response], headers: Headers) -> Response:
        """Makes a request. Unless it has a key of its own, it gets one if the server asks."""
        response = request(headers)
        if own := [value for name, value in headers if name.lower() == "authorization"]:
            self.offer(own[0])
            return response
        for key in filter(None, dict.fromkeys([self._accepted, *self._offered.copy()])):
            if response.status not in (401, 403):
                break
            response = request([*headers, ("Authorization", key)])
            self._accepted = key if response.status < 300 else self._accepted
        return response


# Those of the pool for which this thread probes.
current_keys: ContextVar[Keys] = ContextVar("keys")
