"""Processes that stand by with their imports done, so that no replacement waits for those."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque
from typing import Any

from envpool_mgr import _clock
from envpool_mgr._env.faults import Symptom
from envpool_mgr._env.process.worker import Answer, ProcessWorker, Worker
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._env.tenure import KILL_SECONDS
from envpool_mgr._forks import after_fork
from envpool_mgr._waiting import Signal, Wait, block

# A warm process that is not ready by then may be frozen, and a fresh one is started beside it.
_HEAD_START_SECONDS = 1.0


def launch(plan: EnvPlan, backend_rule: bytes | None) -> ProcessWorker:
    """A new process, which has been asked to import the user's code."""
    worker = ProcessWorker(plan.recipe.path)
    worker.send("load", (plan.recipe, backend_rule))
    return worker


async def first_ready(
    warm: ProcessWorker, plan: EnvPlan, backend_rule: bytes | None, deadline: float
) -> tuple[Worker, Answer | None]:
    """The warm process once it proves to be alive; or else a fresh one, with its answer so far."""
    # Its first answer may be old, so it is asked again. A list of factories shares the first's.
    asks: list[tuple[str, Any]] = [("load", (plan.recipe, backend_rule))] * bool(plan.spare_plan)
    asks.append(("expect", (None,)))
    rivals, fresh, fresh_at = [warm], None, _clock.now() + _HEAD_START_SECONDS
    try:
        while True:
            if warm in rivals and (answer := warm.receive()) is not None:
                if isinstance(answer, Symptom):  # a fresh one will meet the error too, if it lasts
                    rivals.pop(0).free()
                elif asks:
                    warm.send(*asks.pop(0))
                else:
                    return rivals.pop(0), answer
            if fresh is None and (not rivals or _clock.now() >= fresh_at):
                rivals.append(fresh := launch(plan, backend_rule))
            left = (deadline if fresh else fresh_at) - _clock.now()
            if fresh and ((answer := fresh.receive()) or warm not in rivals or left <= 0):
                return rivals.pop(), answer
            waits = [rival.wait(left, Signal()) for rival in rivals]
            soonest = min(waits, key=lambda wait: wait.seconds)
            await Wait(soonest.seconds, soonest.signal, sum((wait.files for wait in waits), ()))
    finally:
        for loser in rivals:
            loser.free()


def _surroundings() -> tuple[str, dict[str, str]]:
    return os.path.realpath("/proc/self/cwd"), dict(os.environ)


class WarmProcesses:
    """Shared by this process's wrappers with one recipe, from any thread, until the last leaves."""

    def __init__(self, plan: EnvPlan, backend_rule: bytes | None) -> None:
        self._plan, self._backend_rule = plan, backend_rule
        self._waiting: deque[tuple[ProcessWorker, object]] = deque()
        self._refilling = threading.Lock()
        self._refilled = Signal[None]()
        self._refilled.set()
        self.users: set[int] = set()

    def take(self) -> ProcessWorker | None:
        """One of them, unless a new process would inherit something else."""
        with contextlib.suppress(IndexError):
            worker, surroundings = self._waiting.popleft()
            if surroundings == _surroundings():
                return worker
            worker.free()
        return None

    def refill(self) -> None:
        """A launch takes milliseconds, which a thread saves the caller."""
        if len(self._waiting) < self._plan.warm_spares and self._refilling.acquire(blocking=False):
            self._refilled = Signal[None]()
            threading.Thread(target=self._launch, name="envpool-warm", daemon=True).start()

    def leave(self, user: int) -> list[Signal[None]]:
        """Returns signals that are set when all is gone. It takes no lock, for the collector."""
        self.users.discard(user)
        return [] if self.users else [*self._end_all(), self._refilled]

    def _launch(self) -> None:
        refilled = self._refilled
        try:
            with contextlib.suppress(OSError):  # a run can do without
                while self.users and len(self._waiting) < self._plan.warm_spares:
                    surroundings = _surroundings()
                    self._waiting.append((launch(self._plan, self._backend_rule), surroundings))
        finally:
            self._refilling.release()
            for gone in self._end_all():  # the last user may have left meanwhile
                block(gone.within(KILL_SECONDS))
            refilled.set()

    def _end_all(self) -> list[Signal[None]]:
        ended = []
        with contextlib.suppress(IndexError):
            while not self.users:
                worker, _ = self._waiting.popleft()
                worker.free()
                ended.append(worker.gone)
        return ended


class _ByRecipe:
    def __init__(self) -> None:
        self._forget()
        after_fork(self, _ByRecipe._forget)

    def join(self, plan: EnvPlan, backend_rule: bytes | None, *, user: int) -> WarmProcesses:
        key = (*plan.recipe.parts.values(), *plan.recipe.path, backend_rule, plan.warm_spares)
        with self._lock:
            shared = self._shared.setdefault(key, WarmProcesses(plan, backend_rule))
            shared.users.add(user)
            return shared

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._shared = weakref.WeakValueDictionary[object, WarmProcesses]()


join_warm_processes = _ByRecipe().join
