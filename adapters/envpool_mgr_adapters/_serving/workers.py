"""Runs a server's slow work where a script would run it: on the main thread."""

from __future__ import annotations

import functools
import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

_THREADS = "envpool-worker"


class _NeedsMainThread(BaseException):
    pass


class Workers:
    """Several run in threads, until the work uses signals, which only the main thread gets.

    Make it before the user's code is imported, since that may keep `signal`'s functions.
    """

    def __init__(self, count: int) -> None:
        self._threads, self._needs_main = ThreadPoolExecutor(count, _THREADS), count == 1
        self._for_main = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()
        for name in ("signal", "alarm", "setitimer") if count > 1 else ():
            setattr(signal, name, self._noticing(getattr(signal, name)))

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        return self._threads.submit(self._run, work)

    def serve_on_main_thread(self) -> NoReturn:
        while True:
            work, future = self._for_main.get()
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    def _run(self, work: Callable[[], Any]) -> Any:
        if not self._needs_main:
            try:
                result = work()
                if not self._needs_main:  # or the work may have swallowed the interruption
                    return result
            except BaseException:
                if not self._needs_main:
                    raise
        self._for_main.put((work, future := Future[Any]()))
        return future.result()

    def _noticing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def noticed(*arguments: Any) -> Any:
            if threading.current_thread().name.startswith(_THREADS):
                self._needs_main = True
                raise _NeedsMainThread
            return function(*arguments)

        return noticed
