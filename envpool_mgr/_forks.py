"""Keeps a forked child away from its parent's connections and processes.

We learn that a process has died when its sockets close. A copy of one in a forked child would keep
it open, and hide the death.
"""

from __future__ import annotations

import os
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_actions: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
# While it is held, another thread's fork waits. Its child would keep what is half made.
no_forks = threading.RLock()
# How often this process and its ancestors have forked.
count = 0


def after_fork(thing: T, action: Callable[[T], None]) -> T:
    """Calls `action(thing)` in each child forked while `thing` lives. It must take no lock."""
    _actions[thing] = action
    return thing


def private(sock: socket.socket) -> socket.socket:
    """Closes `sock` in forked children."""
    return after_fork(sock, _drop)


def private_pair() -> tuple[socket.socket, socket.socket]:
    """A connected pair of blocking sockets that forked children do not keep."""
    with no_forks:
        ours, theirs = map(private, socket.socketpair())
    for end in (ours, theirs):
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return ours, theirs


def _drop(sock: socket.socket) -> None:
    if sock.fileno() >= 0:
        os.close(sock.detach())


def _before_fork() -> None:
    global count
    no_forks.acquire()
    count += 1


def _run_actions() -> None:
    no_forks.release()
    for thing, action in list(_actions.items()):
        action(thing)


os.register_at_fork(
    before=_before_fork, after_in_parent=no_forks.release, after_in_child=_run_actions
)
