"""One call of CARLA's RPC on a plain socket."""

from __future__ import annotations

import socket
import time
from typing import Any

import msgspec

from envpool_mgr import Endpoint

_MAX_REPLY_BYTES = 65536


def call(endpoint: Endpoint, method: str, *args: Any, timeout: float) -> Any:
    """The method's value. Raises `OSError` if there is none in time."""
    deadline, data = time.monotonic() + timeout, b""
    with socket.create_connection((endpoint.host, endpoint.port), timeout) as sock:
        sock.sendall(msgspec.msgpack.encode([0, 1, method, [[False], *args]]))
        while len(data) < _MAX_REPLY_BYTES:
            sock.settimeout(max(deadline - time.monotonic(), 1e-6))
            more = sock.recv(_MAX_REPLY_BYTES)
            if not more:
                break
            data += more
            try:
                reply = msgspec.msgpack.decode(data)
            except msgspec.DecodeError:  # messages have no length, so this may be half of one
                continue
            match reply:
                case [1, 1, None, [[1, value]]]:
                    return value
                case [1, 1, None, [[0, [problem]]]] | [1, 1, problem, None]:
                    raise ConnectionError(f"{method} failed: {problem}")
            break
    raise ConnectionError(f"{endpoint.address} did not answer {method} as CARLA does")
