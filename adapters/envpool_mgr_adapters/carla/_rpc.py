"""CARLA's RPC on a plain socket."""

from __future__ import annotations

import select
import socket
import time
from typing import Any

import msgspec

from envpool_mgr import Endpoint

_MAX_REPLY_BYTES = 65536
_IDLE_SECONDS = 10


class Connection:
    """For one thread at a time. It outlasts a time-out, and is useless after any other error."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._address = endpoint.address
        self._socket = socket.create_connection((endpoint.host, endpoint.port), timeout)
        # Or a machine that has restarted would owe us its reply for ever.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _IDLE_SECONDS)
        self.close = self._socket.close
        self._data, self._is_owed_reply = b"", False

    @property
    def has_hung_up(self) -> bool:
        if self._socket.fileno() < 0:
            return True
        (poller := select.poll()).register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def call(self, method: str, *args: Any, timeout: float) -> Any:
        """The method's value. Raises `OSError` if there is none in time."""
        deadline = time.monotonic() + timeout
        if self._is_owed_reply:
            self._reply(deadline)
        self._socket.sendall(msgspec.msgpack.encode([0, 1, method, [[False], *args]]))
        self._is_owed_reply = True
        match self._reply(deadline):
            case [1, 1, None, [[1, value]]]:
                return value
            case [1, 1, None, [[0, [problem]]]] | [1, 1, problem, None]:
                raise ConnectionError(f"{method} failed: {problem}")
        self.close()
        raise ConnectionError(f"{self._address} did not answer {method} as CARLA does")

    def _reply(self, deadline: float) -> Any:
        while len(self._data) < _MAX_REPLY_BYTES:
            self._socket.settimeout(max(deadline - time.monotonic(), 1e-6))
            if not (more := self._socket.recv(_MAX_REPLY_BYTES)):
                break
            self._data += more
            try:
                reply = msgspec.msgpack.decode(self._data)
            except msgspec.DecodeError:  # messages have no length, so this may be half of one
                continue
            self._data, self._is_owed_reply = b"", False
            return reply
        self.close()
        raise ConnectionError(f"{self._address} has hung up, or does not answer as CARLA does")
