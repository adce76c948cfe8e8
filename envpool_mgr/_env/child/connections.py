"""Finds the env's connections to its server. While they are open, that server has not died."""

from __future__ import annotations

import os
import socket
import sys

from envpool_mgr._backends.endpoint import Endpoint

_ESTABLISHED, _BYTES_SENT = b"\x01", slice(200, 208)


class Connections:
    def __init__(self, endpoint: Endpoint) -> None:
        self._ports = endpoint.ports
        self.files: list[int] = []

    def find(self) -> None:
        if not self.are_open():
            self.files = list(filter(self._is_open, map(int, os.listdir("/proc/self/fd"))))

    def are_open(self) -> bool:
        return bool(self.files) and all(map(self._is_open, self.files))

    def bytes_sent(self) -> int:
        """It sees what a native client sends too."""
        self.find()
        return sum(
            int.from_bytes(self._info(file)[_BYTES_SENT], sys.byteorder) for file in self.files
        )

    def _is_open(self, file: int) -> bool:
        return self._info(file)[:1] == _ESTABLISHED

    def _info(self, file: int) -> bytes:
        """Linux's `tcp_info`, or nothing if this is no connection to the server."""
        try:
            # With SOCK_NONBLOCK named, Python leaves the mode of the env's socket as it is.
            borrowed = socket.socket(
                socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, file
            )
        except OSError:
            return b""
        try:
            info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_SENT.stop)
            return info if borrowed.getpeername()[1] in self._ports else b""
        except OSError:
            return b""
        finally:
            borrowed.detach()
