"""Processes that stand by with their imports done, so that a swap does not wait for those."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque

from envpool_mgr._env.faults import Faulted
from envpool_mgr._env.options import EnvPlan
from envpool_mgr._env.workers import ProcessWorker
from envpool_mgr._forks import after_fork

_PING_SECONDS = 1.0
_END_SECONDS = 15.0


def _surroundings() -> tuple[str, dict[str, str]]:
    return os.path.realpath("/proc/self/cwd"), dict(os.environ)


class _Spare:
    """Starts and loads in a thread. If that fails, the swap starts afresh, and meets the error."""

    # Whichever thread pops it from the instance owns it.
    _worker: ProcessWorker | None = None

    def __init__(self, plan: EnvPlan, backend_rule: bytes | None) -> None:
        self._timeout = plan.import_timeout
        self._surroundings: object = None
        self._is_loaded = self._is_ended = False
        self._thread = threading.Thread(
            target=self._load, args=(plan, backend_rule), name="envpool-spare", daemon=True
        )
        self._thread.start()

    def claim(self) -> ProcessWorker | None:
        """Its worker, unless that has failed, or a new one would inherit something else."""
        try:
            self._thread.join(self._timeout)
            if self._worker and self._is_loaded and self._surroundings == _surroundings():
                with contextlib.suppress(Faulted):
                    self._worker.call("ping", (), _PING_SECONDS)
                    worker, self._worker = self._worker, None
                    return worker
            return None
        finally:
            self.end()

    def end(self, wait: bool = False) -> None:
        self._is_ended = True
        if self._worker is not None:
            self._worker.interrupt()
        if wait:
            self._thread.join(_END_SECONDS)
        if self._is_loaded:  # or else the thread does it
            self._discard(wait)

    def _load(self, plan: EnvPlan, backend_rule: bytes | None) -> None:
        try:
            self._surroundings = _surroundings()
            self._worker = ProcessWorker(plan.recipe.path)
            if not self._is_ended:
                self._worker.call("load", (plan.recipe, backend_rule), self._timeout)
                self._is_loaded = True
        except Exception:
            self._is_ended = True
        if self._is_ended:
            self._discard(wait=True)

    def _discard(self, wait: bool) -> None:
        if (worker := vars(self).pop("_worker", None)) is not None:
            if wait:
                worker.stop()
            worker.discard()


class Spares:
    """Shared by this process's wrappers with one recipe, from any thread, until the last leaves."""

    def __init__(self, plan: EnvPlan, backend_rule: bytes | None) -> None:
        self._plan, self._backend_rule = plan, backend_rule
        self._ready: deque[_Spare] = deque()
        self._refilling = threading.Lock()
        self.users: set[int] = set()

    def take(self) -> ProcessWorker | None:
        try:
            spare = self._ready.popleft()
        except IndexError:
            return None
        return spare.claim()

    def refill(self) -> None:
        with self._refilling:
            while len(self._ready) < self._plan.warm_spares:
                self._ready.append(_Spare(self._plan, self._backend_rule))

    def leave(self, user: int, *, wait: bool) -> None:
        """Without `wait` it takes no lock, so the collector may call it."""
        self.users.discard(user)
        with contextlib.suppress(IndexError):
            while not self.users:
                self._ready.popleft().end(wait)


class _Shelf:
    def __init__(self) -> None:
        self._forget()
        after_fork(self, _Shelf._forget)

    def spares_for(self, plan: EnvPlan, backend_rule: bytes | None, *, user: int) -> Spares:
        key = (*plan.recipe.parts.values(), *plan.recipe.path, backend_rule, plan.warm_spares)
        with self._lock:
            spares = self._spares.setdefault(key, Spares(plan, backend_rule))
            spares.users.add(user)
            return spares

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._spares = weakref.WeakValueDictionary[object, Spares]()


spares_for = _Shelf().spares_for
