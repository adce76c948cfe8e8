"""A monotonic clock that stands still while this process is stopped.

A scheduler or Ctrl-Z can stop a whole job for hours. On the system's clock every deadline would
have passed by then, although no server has had the time to answer. Linux does not tell a process
that it was stopped, short of a signal handler, so a thread ticks and a gap between its ticks shows.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from time import monotonic

_TICK_SECONDS = 0.04
# This much of a stop still counts, since an ordinary late tick looks the same.
_LONGEST_GAP = 0.1

# The time of the last tick, and how long we had been stopped by then. The ticker alone writes it.
_last_tick: tuple[float, float] | None = None
_starting = threading.RLock()


def now() -> float:
    """Seconds for which this process has been able to run, from an arbitrary start."""
    ticked_at, stopped = _last_tick or _start()
    real = monotonic()
    # While the interpreter exits no thread runs, and a destructor's waits must still end.
    if real < ticked_at + _LONGEST_GAP or sys.is_finalizing():
        return real - stopped
    return ticked_at + _LONGEST_GAP - stopped


def stopped_seconds() -> float:
    """How long this process has been stopped in all. The difference of two readings counts."""
    return monotonic() - now()


def _start() -> tuple[float, float]:
    global _last_tick
    with _starting:
        if _last_tick is None:
            _last_tick = monotonic(), 0.0
            try:
                threading.Thread(target=_tick, name="envpool-clock", daemon=True).start()
            except RuntimeError:  # no thread can be had, as at exit, and the clock must not stall
                _last_tick = float("inf"), 0.0
        return _last_tick


def _tick() -> None:
    global _last_tick
    while _last_tick is not None:
        time.sleep(_TICK_SECONDS)
        (ticked_at, stopped), real = _last_tick, monotonic()
        _last_tick = real, stopped + max(0.0, real - ticked_at - _LONGEST_GAP)


def _forget() -> None:
    global _last_tick, _starting
    _last_tick, _starting = None, threading.RLock()


os.register_at_fork(after_in_child=_forget)
