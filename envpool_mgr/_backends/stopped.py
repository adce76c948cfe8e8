"""Finds process trees in which a signal has stopped something. Such a tree is not merely busy."""

from __future__ import annotations

import contextlib
import os
import time

_KEEPER = b"envpool-keeper"
# One look at all processes serves all who ask for a while. It takes 5% of the time at most.
_FRESH_SECONDS = 0.2
_latest: tuple[float, set[int]] = 0.0, set()


def has_stopped_process(pid: int) -> bool:
    """Whether it is stopped, or one of its descendants, with those that its keeper has adopted."""
    global _latest
    if (began := time.monotonic()) >= _latest[0]:
        found = _find()
        _latest = began + max(_FRESH_SECONDS, 20 * (time.monotonic() - began)), found
    return pid in _latest[1]


def _find() -> set[int]:
    parents, keepers, stopped = dict[int, int](), set[int](), set[int]()
    with contextlib.suppress(OSError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with (
                contextlib.suppress(OSError, ValueError),
                open(f"/proc/{pid}/stat", "rb", 0) as file,
            ):
                name, _, rest = file.read(512).partition(b"(")[2].rpartition(b")")
                state, parent = rest.split(None, 2)[:2]
                parents[pid] = int(parent)
                (keepers if name == _KEEPER else stopped if state == b"T" else set()).add(pid)
    found = set[int]()
    for pid in stopped:
        while pid in parents and pid not in found and pid not in keepers:
            found.add(pid)
            pid = parents[pid]
        if pid in keepers:
            found.update(child for child, parent in parents.items() if parent == pid)
    return found
