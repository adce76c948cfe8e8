"""Our use of asyncio: a loop on our own clock, a loop in a thread, and our waits on any loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from envpool_mgr import _clock
from envpool_mgr._waiting import Signal, Wait, Work

T = TypeVar("T")


class AwakeLoop(asyncio.SelectorEventLoop):
    """Its timers do not run down while this process is stopped."""

    def time(self) -> float:
        return _clock.now()


class LoopThread:
    """An event loop in a thread, for callers that have none."""

    def __init__(self) -> None:
        self._loop = AwakeLoop()
        self._thread = threading.Thread(target=self._serve, name="envpool-services", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Blocks for `work`, which has limits of its own. Ctrl-C cancels it."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(10.0)

    def _serve(self) -> None:
        self._loop.run_forever()
        close_loop(self._loop)


def close_loop(loop: asyncio.AbstractEventLoop) -> None:
    """For a loop that has stopped. Its tasks are cancelled first."""
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        with contextlib.suppress(RuntimeError):  # something has stopped it again
            loop.run_until_complete(asyncio.wait(tasks, timeout=5.0))
    loop.close()


def call_from_thread(loop: asyncio.AbstractEventLoop, call: Callable[[], object]) -> None:
    """Has the loop make the call, unless the loop is closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(call)


async def on_loop(work: Work[T], unless: Signal[Callable[[], Exception]] | None = None) -> T:
    """Runs `work` on the running loop. Once `unless` is set, it raises what that signal makes."""
    try:
        while unless is None or unless.value is None:
            await _sleep_through(work.send(None), unless)
        raise unless.value()
    except StopIteration as ended:
        result: T = ended.value
        return result
    finally:
        work.close()


async def _sleep_through(wait: Wait, unless: Signal[Any] | None) -> None:
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    signals = (wait.signal,) if unless is None else (wait.signal, unless)

    def wake() -> None:
        call_from_thread(loop, woken.set)

    timer = loop.call_later(wait.seconds, woken.set)
    try:
        for signal in signals:
            signal.listeners.add(wake)
            if signal.is_set:
                return
        await woken.wait()
    finally:
        timer.cancel()
        for signal in signals:
            signal.listeners.discard(wake)
