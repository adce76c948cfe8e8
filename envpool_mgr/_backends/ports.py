"""Finds groups of free ports, and tells whose listener is on a port."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import random
import socket
import struct
from collections.abc import Collection
from typing import NamedTuple

from envpool_mgr._backends.process import process_tree
from envpool_mgr._forks import private

# Above Ray's workers, and below the ports that Linux gives to outgoing connections.
_FIRST, _LAST = 20000, 32767
_TRIES = 200
_LISTEN = "0A"


class PortGroup:
    """Ports in a row, which no other pool on this machine picks until they are released.

    A server can take minutes to bind. Meanwhile each port is claimed by a name in the kernel's
    abstract socket namespace, which goes away with this process.
    """

    def __init__(self, host: str, first: int, count: int) -> None:
        self.first = first
        self._claims: list[socket.socket] = []
        port = first
        try:
            for port in range(first, first + count):
                self._claims.append(private(socket.socket(socket.AF_UNIX)))
                self._claims[-1].bind(f"\0envpool-mgr-port-{port}")
                with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
                    trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    trial.bind((host, port))
        except OSError as error:
            self.release()
            raise OSError(error.errno, f"port {port}: {error.strerror}") from None

    @classmethod
    def anywhere(cls, host: str, count: int) -> PortGroup:
        rng = random.SystemRandom()  # runs that share a seed must not share ports
        for _ in range(_TRIES):
            try:
                return cls(host, rng.randint(_FIRST, _LAST - count + 1), count)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        raise OSError(f"found no {count} free ports in a row from {_FIRST} to {_LAST}")

    def release(self) -> None:
        while self._claims:
            self._claims.pop().close()


class Listener(NamedTuple):
    port: int
    inode: int
    is_on_loopback: bool


def listeners(ports: Collection[int]) -> list[Listener]:
    """The TCP sockets that listen on any of `ports`. Nothing connects."""
    found = []
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError), open(table) as rows:
            # Linux lists listeners first, but gVisor keeps no order.
            for fields in (row.split() for row in rows if f" {_LISTEN} " in row):
                address, _, port = fields[1].partition(":")
                if fields[3] == _LISTEN and int(port, 16) in ports:
                    found.append(Listener(int(port, 16), int(fields[9]), _is_loopback(address)))
    return found


def is_listening(port: int) -> bool:
    """Whether anything on this machine listens on `port`, found without connecting to it."""
    return bool(listeners([port]))


def sockets_of(pid: int) -> dict[int, tuple[int, int]] | None:
    """A process and its descriptor for each socket in the tree of `pid`, by inode.

    None if a part of the tree runs as another user, so that we cannot tell.
    """
    held = {}
    for process in process_tree(pid):
        try:
            descriptors = os.listdir(f"/proc/{process.pid}/fd")
        except PermissionError:
            return None
        except OSError:
            continue
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{process.pid}/fd/{descriptor}")
                if target.startswith("socket:["):
                    held[int(target[8:-1])] = process.pid, int(descriptor)
    return held


def foreign_port(found: Collection[Listener], pid: int) -> int | None:
    """The port of one of these that a process outside the tree of `pid` holds, if there is one."""
    if not found or (ours := sockets_of(pid)) is None:
        return None
    strangers = [listener for listener in found if listener.inode not in ours]
    # One of ours may have closed while we looked.
    still_there = listeners([listener.port for listener in strangers]) if strangers else []
    return next((listener.port for listener in strangers if listener in still_there), None)


def _is_loopback(digits: str) -> bool:
    """/proc prints an address as 32-bit numbers, each in the machine's own byte order."""
    numbers = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(numbers)}I", *numbers))
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
