"""Finds the env's connections to its server. While they are open, that server has not died."""

from __future__ import annotations

import os
import socket

from envpool_mgr._backends.endpoint import Endpoint

_ESTABLISHED = b"\x01"


class Connections:
    def __init__(self, endpoint: Endpoint) -> None:
        self._ports = endpoint.ports
        self.files: list[int] = []

    def find(self) -> None:
        if not self.are_open():
            self.files = list(filter(self._is_open, map(int, os.listdir("/proc/self/fd"))))

    def are_open(self) -> bool:
        return bool(self.files) and all(map(self._is_open, self.files))

    def _is_open(self, file: int) -> bool:
        try:
            # With SOCK_NONBLOCK named, Python leaves the mode of the env's socket as it is.
            borrowed = socket.socket(
                socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, file
            )
        except OSError:
            return False
        try:
            state = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)
            return state == _ESTABLISHED and borrowed.getpeername()[1] in self._ports
        except OSError:
            return False
        finally:
            borrowed.detach()
