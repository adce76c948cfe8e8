"""A thread for each env of a group, for the calls that cannot be begun without waiting."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from envpool_mgr._forks import after_fork

T = TypeVar("T")
_Jobs = queue.SimpleQueue[tuple[Callable[[int], Any], Future[Any]] | None]


class Helpers:
    """Not an executor, whose threads hold up the exit of a run that Ctrl-C has ended."""

    def __init__(self, *, is_pinned: bool) -> None:
        """If `is_pinned`, each index always has the same thread, and index 0 the caller's."""
        self._is_pinned = is_pinned
        self._forget()
        after_fork(self, Helpers._forget)

    def run(self, work: Callable[[int], T], indices: Sequence[int]) -> list[T]:
        """Calls `work` for each index at once. When all have ended, it raises the first error."""
        if not indices:
            return []
        # After Ctrl-C a thread may still be at its last job, which must come first.
        is_free = not self.is_busy(indices[0]) and not (self._is_pinned and indices[0])
        futures = [self.submit(work, index) for index in indices[is_free:]]
        try:
            own = [work(indices[0])] if is_free else []
        except Exception:
            wait(futures)
            raise
        if futures:
            wait(futures)  # each job has limits of its own
        return own + [future.result() for future in futures]

    def is_busy(self, index: int) -> bool:
        return index in self._last and not self._last[index].done()

    def close(self) -> None:
        _end(self._jobs)

    def submit(self, work: Callable[[int], T], index: int) -> Future[T]:
        if index not in self._jobs:
            jobs = self._jobs[index] = queue.SimpleQueue()
            threading.Thread(
                target=_serve, args=(jobs, index), name=f"envpool-env-{index}", daemon=True
            ).start()
        future = self._last[index] = Future[T]()
        self._jobs[index].put((work, future))
        return future

    def _forget(self) -> None:
        self._jobs: dict[int, _Jobs] = {}
        self._last: dict[int, Future[Any]] = {}
        weakref.finalize(self, _end, self._jobs)


def _end(jobs: dict[int, _Jobs]) -> None:
    while jobs:
        jobs.popitem()[1].put(None)


def _serve(jobs: _Jobs, index: int) -> None:
    while (job := jobs.get()) is not None:
        try:
            job[1].set_result(job[0](index))
        except BaseException as error:
            job[1].set_exception(error)
        del job  # it would keep the group from being collected
