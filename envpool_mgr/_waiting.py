"""Waits that are written once, and serve blocking callers, asyncio and the envs' driver alike.

Code that has to wait is a coroutine that awaits only `Wait`. `block` runs it on the calling
thread, `_loop_thread.on_loop` runs it on an asyncio loop, and `_env.driver` runs many at once.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

from envpool_mgr import _clock

T = TypeVar("T")

# A Ctrl-C that comes just before a sleep, or to another thread, is noticed only when it ends.
LONGEST_SLEEP = 0.5


class Signal(Generic[T]):
    """Happens once, on any thread. It takes no lock, so the garbage collector may set it.

    Add a listener first and look at `is_set` afterwards, or the two can miss each other.
    """

    __slots__ = ("is_set", "listeners", "value")

    def __init__(self) -> None:
        self.is_set = False
        self.value: T | None = None
        self.listeners: set[Callable[[], None]] = set()

    def set(self, value: T | None = None) -> None:
        if not self.is_set:
            self.value, self.is_set = value, True
            for listener in self.listeners.copy():
                listener()

    async def within(self, seconds: float, now: Callable[[], float] = _clock.now) -> bool:
        """Waits until it is set, or for that long. Returns whether it is set."""
        deadline = now() + seconds
        while not self.is_set and (left := deadline - now()) > 0:
            await Wait(left, self)
        return self.is_set


class Wait:
    """Suspends until the signal is set, one of the files can be read, or the time is up.

    It may end earlier, so check what you wait for in a loop. Only the envs' driver watches files.
    """

    __slots__ = ("files", "seconds", "signal")

    def __init__(self, seconds: float, signal: Signal[Any], files: tuple[int, ...] = ()) -> None:
        self.seconds, self.signal, self.files = seconds, signal, files

    def __await__(self) -> Generator[Wait, None, None]:
        yield self


Work = Coroutine[Any, None, T]


async def sleep(seconds: float) -> None:
    await Signal[None]().within(seconds)


async def unless(is_stopped: Callable[[], bool], work: Work[None]) -> None:
    """Runs `work`, and gives it up within a tenth of a second once `is_stopped()`."""
    with contextlib.closing(work), contextlib.suppress(StopIteration):
        wait: Wait = work.send(None)
        while not is_stopped():
            await Wait(min(wait.seconds, 0.1), wait.signal, wait.files)
            wait = work.send(None)


def block(work: Work[T]) -> T:
    """Runs `work` to its end on this thread."""
    woken = threading.Event()
    try:
        while True:
            wait: Wait = work.send(None)
            wait.signal.listeners.add(woken.set)
            try:
                if not wait.signal.is_set:
                    is_main = threading.current_thread() is threading.main_thread()
                    woken.wait(min(wait.seconds, LONGEST_SLEEP if is_main else 3600))
            finally:
                wait.signal.listeners.discard(woken.set)
            woken.clear()
    except StopIteration as ended:
        result: T = ended.value
        return result
    finally:
        work.close()  # after Ctrl-C, this lets it withdraw what it has asked for
