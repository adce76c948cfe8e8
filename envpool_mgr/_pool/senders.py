"""Names the process that has sent a request, so that a later gateway can tell if it has ended."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from envpool_mgr._backends.process import this_machine


class Sender(NamedTuple):
    machine: str
    pid: int
    started: str

    @property
    def is_visible(self) -> bool:
        return self.machine == this_machine()

    @property
    def has_ended(self) -> bool:
        """It must be visible."""
        return _start_of(self.pid) != self.started


def sender_at(its_address: tuple[Any, ...], our_address: tuple[Any, ...]) -> Sender | None:
    """The other end of a connection, if we can see it. It blocks."""
    with contextlib.suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            is_it = (each.laddr, each.raddr) == (its_address[:2], our_address[:2])
            if is_it and each.pid and (started := _start_of(each.pid)):
                return Sender(this_machine(), each.pid, started)
    return None


def _start_of(pid: int) -> str | None:
    """In ticks since the boot, since psutil's time of creation moves when the clock is set."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else fields[18].decode()
