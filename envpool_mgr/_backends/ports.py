"""Finds groups of free ports, and tells whose listener is on a port."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import socket
from collections.abc import Collection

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


def listeners(ports: Collection[int]) -> dict[str, int]:
    """The TCP sockets that listen on any of `ports`, as inode and port. Nothing connects."""
    found = {}
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError), open(table) as rows:
            next(rows)
            for row in rows:
                fields = row.split()
                if fields[3] != _LISTEN:
                    break  # the kernel lists listeners first
                port = int(fields[1].rpartition(":")[2], 16)
                if port in ports:
                    found[fields[9]] = port
    return found


def is_listening(port: int) -> bool:
    """Whether anything on this machine listens on `port`, found without connecting to it."""
    return bool(listeners([port]))


def foreign_port(ports: Collection[int], pid: int) -> int | None:
    """One of `ports` on which a process outside the tree of `pid` listens, if there is one."""
    found = listeners(ports)
    if not found:
        return None
    ours = set()
    for process in process_tree(pid):
        try:
            descriptors = os.listdir(f"/proc/{process.pid}/fd")
        except PermissionError:
            return None  # it runs as another user, so we cannot tell
        except OSError:
            continue
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                ours.add(os.readlink(f"/proc/{process.pid}/fd/{descriptor}"))
    strangers = [inode for inode in found if f"socket:[{inode}]" not in ours]
    # One of ours may have closed while we looked.
    still_there = listeners(ports) if strangers else {}
    return next((still_there[inode] for inode in strangers if inode in still_there), None)
