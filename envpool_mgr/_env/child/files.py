"""Keeps a replacement from emptying the files that an earlier env has written."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import os
import stat
import sys
import time
from pathlib import Path
from typing import Any

_CLOCK_REALTIME_COARSE = 5
_MOST_HEADER_BYTES = 2**16


def file_time() -> float:
    """Now, on the clock that stamps files. `time.time` may be some milliseconds ahead of it."""
    return time.clock_gettime(_CLOCK_REALTIME_COARSE)


def flush_all() -> None:
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            flush(each)


def flush(file: Any) -> None:
    with contextlib.suppress(Exception):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.flush()


class EarlierFiles:
    """For the rest of this process's life, renames a file of this run before it is emptied."""

    def __init__(self, since: float) -> None:
        self._since, self._until = since, file_time()
        self._renamed: dict[Path, Path] = {}
        sys.addaudithook(self._hear)

    def go_on_with_tables(self) -> None:
        """After the factory. A text that it has begun as the earlier one begins goes on in that."""
        if self._renamed:
            flush_all()
        for path, earlier in list(self._renamed.items()):
            with contextlib.suppress(OSError), earlier.open("rb") as file:
                start, header = file.read(_MOST_HEADER_BYTES), _head(path)
                file.seek(-1, os.SEEK_END)
                is_text = file.read() == b"\n" and b"\0" not in start
                if is_text and start.startswith(header) and header[-1:] in b"\n":
                    _append_instead(path, earlier)
                    del self._renamed[path]

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event != "open" or not args[2] & os.O_TRUNC or isinstance(args[0], int):
            return
        with contextlib.suppress(OSError, ValueError):
            path = Path(os.path.realpath(os.fsdecode(args[0])))
            if (earlier := self._renamed.pop(path, None)) is not None:
                earlier.unlink()  # the env writes this one anew each time, so it is no log
            old = path.stat()
            if (
                stat.S_ISREG(old.st_mode)
                and old.st_size
                and self._since <= old.st_mtime < self._until
            ):
                # The end of the name stays, by which tools such as `load_results` find files.
                names = (path.with_name(f"earlier-{n}.{path.name}") for n in itertools.count(1))
                self._renamed[path] = path.rename(next(n for n in names if not n.exists()))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MOST_HEADER_BYTES + 1)


def _append_instead(path: Path, earlier: Path) -> None:
    files = [
        n
        for n in os.listdir("/proc/self/fd")
        if os.path.realpath(f"/proc/self/fd/{n}") == str(path)
    ]
    earlier.replace(path)
    for number in map(int, files):
        os.dup2(file := os.open(path, os.O_RDWR | os.O_APPEND), number, os.get_inheritable(number))
        os.close(file)
