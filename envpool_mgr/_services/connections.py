"""The HTTP session, and how to tell a stale keep-alive connection from a dropped one."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
from contextvars import ContextVar
from typing import Any

import aiohttp

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._errors import require_private

# Less than any common server keeps an idle connection.
_KEEPALIVE_SECONDS = 1.0
_BYTES_ACKED = slice(120, 128)  # in Linux's struct tcp_info


class ConnectionWatch:
    """Looks at one attempt's connection, also after aiohttp has closed it.

    A server's FIN acknowledges all that it had received. If it acknowledges nothing of our request,
    the server closed before the request came, and so has not run it.
    """

    __slots__ = ("_acked", "_fd", "connected")

    def __init__(self) -> None:
        self._fd = -1
        self._acked = 0
        self.connected = False

    def attach(self, transport: asyncio.BaseTransport | None) -> None:
        self.connected = True
        sock: Any = transport and transport.get_extra_info("socket")
        try:
            self._acked = _bytes_acked(sock)
            if self._acked > 1:  # else it is new, and only its SYN has been acknowledged
                self._fd = os.dup(sock.fileno())
        except (OSError, AttributeError):  # it is closed already
            pass

    def was_stale(self, error: Exception) -> bool:
        # After a bare reset nothing can be told.
        saw_fin = isinstance(error, aiohttp.ServerDisconnectedError) or (
            isinstance(error, OSError) and error.errno == errno.EPIPE
        )
        if not saw_fin or self._fd < 0:
            return False
        fd, self._fd = self._fd, -1
        with socket.socket(fileno=fd) as sock:
            return _bytes_acked(sock) == self._acked

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


current_watch: ContextVar[ConnectionWatch] = ContextVar("connection watch")


def _bytes_acked(sock: Any) -> int:
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
    return int.from_bytes(info[_BYTES_ACKED], "little")


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> Any:
        connection = await super().connect(*args, **kwargs)
        current_watch.get().attach(connection.transport)
        return connection


async def answers_at_all(session: aiohttp.ClientSession, at: Endpoint, seconds: float) -> bool:
    """Whether a server gives any reply, if only an error, to a request that asks for no work."""
    watch, limit = ConnectionWatch(), aiohttp.ClientTimeout(total=seconds)
    token = current_watch.set(watch)
    try:
        async with session.options(at.url, timeout=limit, allow_redirects=False):
            return True
    except (aiohttp.ClientError, asyncio.TimeoutError):
        return False
    finally:
        current_watch.reset(token)
        watch.close()


def open_session(*, verbatim: bool) -> aiohttp.ClientSession:
    """With `verbatim`, it neither adds headers nor decompresses."""
    added = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
    session = aiohttp.ClientSession(
        connector=_Connector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),  # the pool limits
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=not verbatim,
        skip_auto_headers=added if verbatim else None,
    )
    # It would send a PUT or DELETE a second time by itself.
    require_private(session, "_retry_connection", "aiohttp")
    session._retry_connection = False
    return session
