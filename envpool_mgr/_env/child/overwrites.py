"""Notices when a replacement empties a file that an earlier env has written."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
from collections.abc import Callable
from typing import Any

_CLOCK_REALTIME_COARSE = 5


def file_time() -> float:
    """Now, on the clock that stamps files. `time.time` may be some milliseconds ahead of it."""
    return time.clock_gettime(_CLOCK_REALTIME_COARSE)


def watch_for_overwrites(since: float, tell: Callable[[str], None]) -> None:
    """For the rest of this process's life, tells of files that were last written after `since`."""
    until = file_time()

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & os.O_TRUNC and not isinstance(args[0], int):
            with contextlib.suppress(OSError, ValueError):
                old = os.stat(args[0])
                if stat.S_ISREG(old.st_mode) and old.st_size and since <= old.st_mtime < until:
                    tell(os.path.abspath(os.fsdecode(args[0])))

    sys.addaudithook(audit)
