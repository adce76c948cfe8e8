"""Makes a server that listens on every interface take connections from this machine alone."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterable

from envpool_mgr import _linux
from envpool_mgr._backends.ports import Listener, listeners, sockets_of
from envpool_mgr._forks import no_forks

_LOOPBACK = b"lo\0"


def confine(found: Iterable[Listener], pid: int) -> dict[int, str]:
    """Ties each to the loopback interface, if the tree of `pid` holds it.

    Returns the ports that other machines can still reach, each with the reason.
    """
    exposed = [listener for listener in found if not listener.is_on_loopback]
    held = (sockets_of(pid) or {}) if exposed else {}
    failures = {}
    for listener in exposed:
        if listener.inode not in held:
            failures[listener.port] = "a daemon or another user holds the socket"
            continue
        try:
            _bind_to_loopback(*held[listener.inode], listener.inode)
        except OSError as error:
            failures[listener.port] = f"{error.strerror}; it takes Linux 5.7 and the right to trace"
    return failures


def confine_own(port: int) -> None:
    """For a port that a library has opened in this process. Where Linux refuses, it stays open."""
    confine(listeners([port]), os.getpid())


def _bind_to_loopback(pid: int, descriptor: int, inode: int) -> None:
    """A copy of a descriptor is the same socket, so its options are the server's too."""
    with no_forks, contextlib.ExitStack() as opened:
        opened.callback(os.close, process := _linux.pidfd_open(pid))
        opened.callback(os.close, copy := _linux.pidfd_getfd(process, descriptor))
        if os.fstat(copy).st_ino != inode:  # the server has closed it meanwhile
            return
        # Told that it does not block, Python leaves its mode alone, whatever the default time-out.
        sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy)
        opened.callback(sock.detach)
        # Only root may set it a second time.
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) != _LOOPBACK:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _LOOPBACK)
