"""One blocking HTTP request, for the pool's own threads."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Sequence
from typing import NamedTuple

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.listening import answer_to

_MOST_BYTES = 16 * 2**20


class Response(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes


class Exchange:
    """It ignores proxies and follows no redirect. A listener of ours gets the token if it asks."""

    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        import http.client  # with ssl, it would add to every env's process

        secure = endpoint.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        self._connection = connect(endpoint.host, endpoint.port, timeout=timeout)

    def run(
        self, method: str, target: str, headers: Sequence[tuple[str, str]], body: bytes | None
    ) -> Response:
        response = self._send(method, target, headers, body)
        challenges = (text for name, text in response.headers if name.lower() == "www-authenticate")
        if response.status == 401 and (answer := answer_to(next(challenges, None))):
            others = [(name, text) for name, text in headers if name.lower() != "authorization"]
            return self._send(method, target, [*others, ("Authorization", answer)], body)
        return response

    def abort(self) -> None:
        """Ends `run`, from another thread."""
        with contextlib.suppress(OSError, AttributeError):  # it is not connected
            self._connection.sock.shutdown(socket.SHUT_RDWR)

    def _send(
        self, method: str, target: str, headers: Sequence[tuple[str, str]], body: bytes | None
    ) -> Response:
        with contextlib.closing(self._connection) as connection:
            connection.request(method, target, body, dict(headers))
            with connection.getresponse() as response:
                return Response(response.status, response.getheaders(), response.read(_MOST_BYTES))
