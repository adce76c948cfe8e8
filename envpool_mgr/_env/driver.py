"""One poll loop and one heap of deadlines, for the coroutines of any number of envs.

A caller drives its own requests. All else runs in one background thread for the whole process.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import logging
import math
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from envpool_mgr import _clock
from envpool_mgr._env.faults import Raised
from envpool_mgr._forks import after_fork, no_forks
from envpool_mgr._waiting import LONGEST_SLEEP, Wait, Work

T = TypeVar("T")

logger = logging.getLogger("envpool_mgr.env")

_THREAD_NAME = "envpool-background"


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

    def submit(self, key: int, work: Work[T]) -> None:
        """Runs `work` up to its first wait."""
        self._unfinished[key] = work
        self._advance(key)

    def collect(self, number: int | None = None) -> dict[int, T]:
        """The first so many results. By default, once all have ended, all of them.

        Raises the error with the lowest key: with a number at once, and otherwise at the end.
        """
        while number is None and self._suspended:
            self._turn(LONGEST_SLEEP)
        self.wait(number or 0)
        return {key: self._results.pop(key) for key in list(self._results)[:number]}

    def wait(self, results: int, seconds: float = math.inf) -> None:
        """Advances all that can, and goes on until so many results are in, or an error."""
        deadline = _clock.now() + seconds if self._suspended else 0.0
        while self._suspended and not self._errors:
            left = deadline - _clock.now() if len(self._results) < results else 0.0
            self._turn(min(max(left, 0.0), LONGEST_SLEEP))
            if len(self._results) >= results or _clock.now() >= deadline:
                break
        if self._errors:
            errors, self._errors = self._errors, {}
            raise errors.pop(min(errors))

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

    def _advance(self, key: int) -> None:
        try:
            self._watch(key, self._unfinished[key].send(None))
            return
        except StopIteration as ended:
            self._results[key] = ended.value
        except Exception as error:
            self._errors[key] = error.error if isinstance(error, Raised) else error
        self._unfinished.pop(key).close()

    def _open_alarm(self) -> _Alarm:
        self._alarm = _Alarm()
        self._poll.register(self._alarm.file, select.POLLIN)
        return self._alarm

    def _watch(self, key: int, wait: Wait) -> None:
        alarm, turn = self._alarm or self._open_alarm(), next(self._turns)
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


class _Background(Driver[None]):
    """For what must not wait until the caller next comes by, such as the end of an env.

    Its thread runs only while there is work, and is no daemon, so the work is finished at exit.
    """

    def __init__(self) -> None:
        super().__init__()
        self._queue, self._keys = deque[Work[None]](), itertools.count()
        self._running = threading.Lock()
        after_fork(self, _Background._leave_to_parent)

    def open(self) -> None:
        """Takes its one descriptor now, since a fault may leave none to be had."""
        with no_forks:
            if self._alarm is None:
                self._open_alarm()

    def run_soon(self, work: Work[None]) -> None:
        """From any thread. It takes no lock that it would wait for, so from the collector too."""
        self._queue.append(work)
        if not self._running.acquire(blocking=False):
            assert self._alarm is not None
            self._alarm.ring(-1)
            return
        try:
            threading.Thread(target=self._run, name=_THREAD_NAME, daemon=False).start()
        except RuntimeError:  # no thread can be had, at exit or at the limit on processes
            self._run()

    def _run(self) -> None:
        while True:
            while self._queue or self._suspended:
                if self._queue:
                    self.submit(next(self._keys), self._queue.popleft())
                else:
                    self._turn(LONGEST_SLEEP)
                self._results.clear()
                while self._errors:
                    logger.error("Background work has failed.", exc_info=self._errors.popitem()[1])
            self._running.release()
            if not (self._queue and self._running.acquire(blocking=False)):
                return

    def _leave_to_parent(self) -> None:
        inherited.append(dict(vars(self)))
        _Background.__init__(self)


def is_exiting() -> bool:
    """Whether the interpreter waits only for the background."""
    others = (each for each in threading.enumerate() if each.name != _THREAD_NAME)
    return not any(not thread.daemon and thread.is_alive() for thread in others)


# What a forked child has of its parent's envs. To free it would run their clean-up here.
inherited: list[object] = []
background = _Background()
