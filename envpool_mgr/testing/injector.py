"""Kills and freezes a pool's instances on purpose."""

from __future__ import annotations

import contextlib
import random
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from envpool_mgr._backends.process import process_tree, this_machine
from envpool_mgr._errors import ConfigError, PoolUnavailable
from envpool_mgr._options import count, optional, seconds
from envpool_mgr._pool.pool import Pool, info_of

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
_STOP_SECONDS = 5.0


@dataclass(frozen=True)
class Injection:
    """One fault that was injected. `at` is on the clock of `time.monotonic`."""

    kind: str
    slot: int
    generation: int
    leased: bool
    at: float


class FaultInjector:
    """Sends real signals to instances that a pool has launched, and to nothing else.

    Call `kill` and `freeze` for single faults. As a context manager it injects in the background,
    and at the end thaws whatever is still frozen.

    Args:
        pool: A pool of servers on this machine, or a handle to one.
        interval: The mean time between faults in the background, in seconds.
        kinds: Which of `"kill"` and `"freeze"` to inject there, in turn.
        limit: The most faults to inject there.
        seed: Seeds the times and the choice of victims.
    """

    def __init__(
        self,
        pool: Pool,
        *,
        interval: float = 5.0,
        kinds: Sequence[str] = ("kill", "freeze"),
        limit: int | None = None,
        seed: int | None = None,
    ) -> None:
        if info_of(pool).attached:
            raise ConfigError("pool has attached servers, and those are never killed or frozen.")
        if not kinds or not set(kinds) <= set(_SIGNALS):
            raise ConfigError(f"kinds must list 'kill', 'freeze' or both; got {kinds!r}.")
        self._pool = pool
        self._interval = seconds("interval", interval)
        self._kinds = tuple(kinds)
        self._limit = optional(count, "limit", limit, least=0)
        self._rng = random.Random(seed)
        self._hit: list[psutil.Process] = []
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self.injected: list[Injection] = []

    def kill(self, slot: int | None = None) -> Injection | None:
        """Sends SIGKILL to an instance's process tree. See `inject`."""
        return self.inject("kill", slot)

    def freeze(self, slot: int | None = None) -> Injection | None:
        """Sends SIGSTOP to an instance's process tree, and waits until it stops. See `inject`."""
        return self.inject("freeze", slot)

    def inject(self, kind: str, slot: int | None = None) -> Injection | None:
        """Hits `slot`, or else a random instance, a leased one if there is any.

        Only a ready instance that has not been hit yet will do. Returns None if there is none.
        """
        if kind not in _SIGNALS:
            raise ConfigError(f"kind must be 'kill' or 'freeze'; got {kind!r}.")
        status = self._pool.status()
        optional(count, "slot", slot, least=0, most=max(status.max_size, len(status.slots)) - 1)
        self._hit = [process for process in self._hit if process.is_running()]
        spared = {process.pid for process in self._hit}
        ready = [
            s
            for s in status.slots
            if s.state == "ready" and s.pid and s.pid not in spared and slot in (None, s.slot)
            if s.machine is None or s.machine == this_machine()
        ]
        if not ready:
            return None
        victim = self._rng.choice([s for s in ready if s.holders] or ready)
        tree = process_tree(victim.pid or 0)
        if not tree:
            return None
        injection = Injection(
            kind, victim.slot, victim.generation, bool(victim.holders), time.monotonic()
        )
        _send(tree, _SIGNALS[kind])
        self._hit += tree
        self.injected.append(injection)
        if kind == "freeze":
            _await_stop(tree)
        return injection

    def thaw(self) -> None:
        """Lets every instance go on that this injector froze and the pool has not yet replaced."""
        hit, self._hit = self._hit, []
        _send(hit, signal.SIGCONT)

    def __enter__(self) -> FaultInjector:
        self._stopping.clear()
        self._thread = threading.Thread(target=self._run, name="envpool-injector", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(10.0)
        self.thaw()

    def _run(self) -> None:
        done = 0
        with contextlib.suppress(PoolUnavailable):
            while done != self._limit:
                if self._stopping.wait(self._interval * self._rng.uniform(0.5, 1.5)):
                    return
                done += self.inject(self._kinds[done % len(self._kinds)]) is not None


def _await_stop(processes: list[psutil.Process]) -> None:
    """One thread gets the signal. Until that one has run, the others go on answering."""
    deadline = time.monotonic() + _STOP_SECONDS
    awake = (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING, psutil.STATUS_DISK_SLEEP)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() in awake and time.monotonic() < deadline:
                time.sleep(0.001)


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil refuses an id that has been reused
            process.send_signal(number)
