"""Lets the envs' processes write large arrays straight into the batch that the caller gets.

A batch lies in a *slot*, a file in memory that those processes map too. The caller gets a private
map of it, so what the caller writes there changes nothing of ours. A slot is written again only
when that map is gone. A caller that keeps many batches gets copies, as for small arrays.
"""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from envpool_mgr import _forks, _linux
from envpool_mgr._env.process.shared_values import Arrays, Path

Array = np.ndarray[Any, Any]
# Where an array lies in a slot: its offset, shape and dtype.
Layout = dict[Path, tuple[int, tuple[int, ...], str]]

# For a loop that holds the last two batches, and one more.
_MOST_SLOTS = 4


class Destination(NamedTuple):
    """One env's row of a slot."""

    # From this, `open_row` makes the same arrays in another process.
    address: bytes
    arrays: Arrays


class Slot:
    def __init__(self, layout: Layout, size: int, rows: int) -> None:
        self._layout, self._size = layout, size
        self._file = file = _linux.memfd_create("envpool-mgr-frames")
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, size)
        memory, name = mmap.mmap(file, size), f"/proc/{os.getpid()}/fd/{file}"
        self.rows = [
            Destination(
                pickle.dumps((name, os.fstat(file).st_ino, layout, row)),
                _row_in(memory, layout, row),
            )
            for row in range(rows)
        ]
        # Those who were last told to write here.
        self.workers: list[Any] = []
        self.lent: Callable[[], mmap.mmap | None] = lambda: None

    def lend(self, path: Path) -> Array:
        """Call it once all rows are written."""
        if (memory := self.lent()) is None:
            memory = mmap.mmap(self._file, self._size, access=mmap.ACCESS_COPY)
            self.lent = weakref.ref(memory)
        offset, shape, dtype = self._layout[path]
        return np.ndarray(shape, dtype, memory, offset)


class Frames:
    """The slots of one vector env.

    Attributes:
        slot: The one that the step under way writes to, if any.
    """

    def __init__(self, rows: int) -> None:
        self._rows, self._size, self.layout = rows, 0, Layout()
        self._slots: list[Slot] = []
        self._last: Slot | None = None
        self.slot: Slot | None = None
        self._forks = _forks.count

    def add(self, path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.layout[path] = self._size, (self._rows, *shape), dtype.str
        pages = math.ceil(self._rows * math.prod(shape) * dtype.itemsize / mmap.PAGESIZE)
        self._size += pages * mmap.PAGESIZE

    @contextlib.contextmanager
    def written_by(self, workers: Mapping[int, Any]) -> Iterator[None]:
        """Around the step of those workers, by their rows."""
        if (slot := self._free_slot()) is None:
            yield
            return
        self.slot = self._last = slot
        slot.workers = list(workers.values())
        try:
            for row, worker in workers.items():
                worker.destination = slot.rows[row]
            yield
        finally:
            self.slot = None
            for worker in slot.workers:
                worker.destination = None

    def close(self) -> None:
        """What the caller holds stays whole."""
        self._slots, self._last = [], None

    def _free_slot(self) -> Slot | None:
        if self._forks != _forks.count:  # another process may hold one of our batches
            self._forks, self._slots = _forks.count, []
        # An env that was given up in the middle of a step may still write.
        self._slots = [slot for slot in self._slots if all(w.is_idle for w in slot.workers)]
        for slot in self._slots:
            # The last one has the observations that must outlive a crash in this step.
            if slot is not self._last and slot.lent() is None:
                return slot
        if len(self._slots) < _MOST_SLOTS:
            with contextlib.suppress(OSError):  # copies need no file
                self._slots.append(Slot(self.layout, self._size, self._rows))
                return self._slots[-1]
        return None


@functools.lru_cache(maxsize=_MOST_SLOTS)
def open_row(address: bytes) -> Arrays:
    """In an env's process. There are none if it may not open its wrapper's files."""
    name, inode, layout, row = pickle.loads(address)
    with contextlib.suppress(OSError), open(name, "r+b", buffering=0) as file:
        if os.fstat(file.fileno()).st_ino == inode:  # or the number is another file's by now
            return _row_in(mmap.mmap(file.fileno(), 0), layout, row)
    return {}


def _row_in(memory: mmap.mmap, layout: Layout, row: int) -> Arrays:
    parts = layout.items()
    return {path: np.ndarray(shape, dtype, memory, at)[row] for path, (at, shape, dtype) in parts}
