"""One poll loop and one heap of deadlines, for the requests of any number of guards."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import math
import os
import select
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from envpool_mgr import _clock
from envpool_mgr._env.faults import Raised
from envpool_mgr._waiting import LONGEST_SLEEP, Signal, Wait, Work

T = TypeVar("T")

_GIVE_UP_SECONDS = 2.0
# Ctrl-C reaches one thread alone. This passes it on to the threads that work for that one.
_interrupted = ContextVar[Signal[None] | None]("interrupted", default=None)


class _Alarm:
    """Wakes the poll from any thread. It stays open for as long as a listener may ring it."""

    file = -1

    def __init__(self) -> None:
        self.file, self.rung_for = os.eventfd(0), deque[int]()

    def ring(self, turn: int) -> None:
        self.rung_for.append(turn)
        os.eventfd_write(self.file, 1)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.file >= 0:
            close(self.file)


class Driver(Generic[T]):
    """Runs coroutines side by side on the calling thread. Call `close` at the end."""

    def __init__(self) -> None:
        self._results: dict[int, T] = {}
        self._errors: dict[int, BaseException] = {}
        self._unfinished: dict[int, Work[T]] = {}
        # Each suspension has a number, its turn, so that a late wake-up for it is ignored.
        self._turns = itertools.count()
        self._suspended: dict[int, tuple[int, Wait, Callable[[], None]]] = {}
        self._deadlines: list[tuple[float, int]] = []
        self._turn_of_file: dict[int, int] = {}
        self._poll = select.poll()
        self._alarm: _Alarm | None = None

    def start(self, key: int, work: Work[T]) -> None:
        """Runs `work` up to its first wait."""
        self._unfinished[key] = work
        self._advance(key)

    def finish(self) -> dict[int, T]:
        """Blocks until all have ended. Returns the results, or raises the lowest key's error."""
        while self._suspended:
            self._turn(LONGEST_SLEEP)
        self._raise_first()
        return self._results

    def run(self, results: int, seconds: float = math.inf) -> None:
        """Advances all that can, and goes on until so many results are in. It raises at once."""
        deadline = _clock.now() + seconds
        while self._suspended and not self._errors:
            left = deadline - _clock.now() if len(self._results) < results else 0.0
            self._turn(min(max(left, 0.0), LONGEST_SLEEP))
            if len(self._results) >= results or _clock.now() >= deadline:
                break
        self._raise_first()

    def take(self, number: int) -> dict[int, T]:
        """The results that came first."""
        return {key: self._results.pop(key) for key in list(self._results)[:number]}

    def close(self) -> None:
        """Gives up what is unfinished, as after Ctrl-C."""
        for turn in list(self._suspended):
            self._unwatch(turn)
        while self._unfinished:
            self._unfinished.popitem()[1].close()
        self._alarm = None

    def _turn(self, longest: float) -> None:
        for turn in self._due(longest):
            if turn in self._suspended:
                self._advance(self._unwatch(turn))

    def _raise_first(self) -> None:
        errors, self._errors = self._errors, {}
        if errors:
            raise errors.pop(min(errors))

    def _advance(self, key: int) -> None:
        try:
            self._watch(key, self._unfinished[key].send(None))
            return
        except StopIteration as ended:
            self._results[key] = ended.value
        except Exception as error:
            self._errors[key] = error.error if isinstance(error, Raised) else error
        self._unfinished.pop(key).close()

    def _watch(self, key: int, wait: Wait) -> None:
        if self._alarm is None:
            self._alarm = _Alarm()
            self._poll.register(self._alarm.file, select.POLLIN)
        alarm, turn = self._alarm, next(self._turns)
        self._suspended[turn] = key, wait, (ring := functools.partial(alarm.ring, turn))
        heapq.heappush(self._deadlines, (_clock.now() + wait.seconds, turn))
        for file in wait.files:
            self._turn_of_file[file] = turn
            self._poll.register(file, select.POLLIN)
        wait.signal.listeners.add(ring)
        if wait.signal.is_set:
            ring()

    def _unwatch(self, turn: int) -> int:
        key, wait, ring = self._suspended.pop(turn)
        wait.signal.listeners.discard(ring)
        for file in wait.files:
            if self._turn_of_file.pop(file, None) is not None:
                self._poll.unregister(file)
        return key

    def _due(self, longest: float) -> list[int]:
        alarm, deadlines, due = self._alarm, self._deadlines, []
        assert alarm is not None
        if (interrupted := _interrupted.get()) is not None and interrupted.is_set:
            raise KeyboardInterrupt
        left = min(max(deadlines[0][0] - _clock.now(), 0.0), longest)
        for file, _ in self._poll.poll(left * 1000):
            if file == alarm.file:
                os.eventfd_read(file)
            else:
                due.append(self._turn_of_file[file])
        due += (alarm.rung_for.popleft() for _ in range(len(alarm.rung_for)))
        now = _clock.now()
        while deadlines and (deadlines[0][0] <= now or deadlines[0][1] not in self._suspended):
            due.append(heapq.heappop(deadlines)[1])
        return due


def drive(works: Iterable[Work[T]]) -> list[T]:
    """Runs them side by side. When all have ended, it returns their results or the first error."""
    with contextlib.closing(Driver[T]()) as driver:
        for key, work in enumerate(works):
            driver.start(key, work)
        results = driver.finish()
    return [results[key] for key in range(len(results))]


def drive_beside(work: Work[None], stop: Signal[None]) -> None:
    """Runs `work` in a thread of its own, which gives it up soon after `stop` is set."""

    def run() -> None:
        _interrupted.set(stop)
        with contextlib.suppress(KeyboardInterrupt):
            drive([work])

    threading.Thread(target=run, name="envpool-standby", daemon=True).start()


def in_threads(call: Callable[[int], T], indices: Sequence[int]) -> list[T]:
    """As `drive`, for a function that blocks. The first index has the caller's thread."""
    interrupted, results, errors = Signal[None](), dict[int, T](), dict[int, Any]()

    def run(place: int) -> None:
        _interrupted.set(interrupted)
        try:
            results[place] = call(indices[place])
        except BaseException as error:
            errors[place] = error

    threads = [threading.Thread(target=run, args=(p,), daemon=True) for p in range(1, len(indices))]
    try:
        for thread in threads:
            thread.start()
        try:
            results.update(enumerate(map(call, indices[:1])))
        except Exception as error:
            errors[0] = error
        for thread in threads:
            thread.join()  # each call of an env has a limit of its own
    finally:
        interrupted.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(_GIVE_UP_SECONDS)
    if errors:
        raise errors[min(errors)]
    return [results[place] for place in range(len(indices))]
