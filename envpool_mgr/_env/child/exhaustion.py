"""Tells whether an exception came from a leak that has used up the env's process."""

from __future__ import annotations

import errno
import mmap
from pathlib import Path

from envpool_mgr._backends.fault_rules import is_starved

# A process that has grown less has no leak: it has asked for too much at once, which is a bug.
_LEAK_BYTES = 16 * 2**20


class Exhaustion:
    """Make one once the env has worked."""

    def __init__(self) -> None:
        self._size = _size()

    def explains(self, error: BaseException | None) -> bool:
        for _ in range(10):
            if error is None:
                break
            if is_starved(error):
                return True
            if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
                return _size() - self._size >= _LEAK_BYTES
            error = error.__cause__ or error.__context__
        return False


def _size() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[0]) * mmap.PAGESIZE
