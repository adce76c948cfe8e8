"""Starts the envs' processes, and keeps warm ones, so that no replacement waits for imports.

A warm process has imported the factory's module, but not what the factory imports inside itself.
All wrappers of a process that have the same factory share their warm processes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections import deque

from envpool_mgr import _clock
from envpool_mgr._env.driver import background
from envpool_mgr._env.faults import Symptom
from envpool_mgr._env.messages import Answer
from envpool_mgr._env.process.worker import KILL_SECONDS, ProcessWorker, Surroundings, Worker
from envpool_mgr._env.setup import Call
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._env.spec.recipe import Recipe
from envpool_mgr._env.turns import Turns
from envpool_mgr._forks import after_fork
from envpool_mgr._observe.stalls import Caller
from envpool_mgr._pool.pool import info_of
from envpool_mgr._waiting import Signal, Wait

# A warm process that is not ready by then may be frozen, and a fresh one is started beside it.
_HEAD_START_SECONDS = 1.0


class Launcher:
    """For one wrapper, or a whole vector env. Each process starts as the first one did."""

    def __init__(self, plan: EnvPlan) -> None:
        self.plan, self._backend_rule = plan, info_of(plan.pool).fault_on if plan.pool else None
        path = list(dict.fromkeys([*plan.recipe.path, *map(os.path.abspath, sys.path)]))
        folder = os.path.realpath("/proc/self/cwd")
        self._surroundings = Surroundings(dict(os.environ), folder, path, [*map(str, sys.argv)], {})
        self.turns, self.caller = Turns(), Caller()

    @functools.cached_property
    def key(self) -> object:
        """The same for those whose warm processes would be alike."""
        variables, folder, path, _, sources = self._surroundings
        code = *self.plan.recipe.parts.values(), self._backend_rule, frozenset(sources.items())
        return code, frozenset(variables.items()), folder, *path, self.plan.warm_spares

    def load_call(self, recipe: Recipe) -> Call:
        return Call("load", (recipe, self._backend_rule, dict(self._surroundings.sources)))

    def launch(self, recipe: Recipe) -> ProcessWorker:
        """A new process, which has been asked to import the user's code."""
        worker = ProcessWorker(self._surroundings)
        worker.send(self.load_call(recipe))
        return worker

    async def first_ready(
        self, warm: ProcessWorker, recipe: Recipe, deadline: float
    ) -> tuple[Worker, Answer | None]:
        """The warm process once it proves to be alive; or else a fresh one, with any answer."""
        rivals, fresh, fresh_at = [warm], None, _clock.now() + _HEAD_START_SECONDS
        is_asked = False
        try:
            while True:
                if warm in rivals and (answer := warm.receive()) is not None:
                    if isinstance(answer, Symptom):  # if the error lasts, a fresh one meets it too
                        rivals.pop(0).free()
                    elif is_asked:
                        return rivals.pop(0), answer
                    else:  # that answer may be old, or for another factory of a list
                        warm.report_sources_to(self._surroundings.sources)
                        warm.send(self.load_call(recipe))
                        is_asked = True
                if fresh is None and (not rivals or _clock.now() >= fresh_at):
                    rivals.append(fresh := self.launch(recipe))
                left = (deadline if fresh else fresh_at) - _clock.now()
                if fresh and ((answer := fresh.receive()) or warm not in rivals or left <= 0):
                    return rivals.pop(), answer
                waits = [rival.wait(left, Signal()) for rival in rivals]
                soonest = min(waits, key=lambda wait: wait.seconds)
                await Wait(soonest.seconds, soonest.signal, sum((wait.files for wait in waits), ()))
        finally:
            for loser in rivals:
                loser.free()


class WarmProcesses:
    """Shared by this process's wrappers that are alike, from any thread, until the last leaves."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._wanted = launcher, launcher.plan.warm_spares
        self._waiting: deque[ProcessWorker] = deque()
        self._refilling = threading.Lock()
        self.refilled = Signal[None]()
        self.refilled.set()
        self._users: set[int] = set()

    def join(self, user: int) -> None:
        self._users.add(user)

    def take(self) -> ProcessWorker | None:
        with contextlib.suppress(IndexError):
            return self._waiting.popleft()
        return None

    def refill(self) -> None:
        """A launch takes milliseconds, which the background saves the caller."""
        if len(self._waiting) < self._wanted and self._refilling.acquire(blocking=False):
            self.refilled = Signal[None]()
            background.run_soon(self._launch(self.refilled))

    def leave(self, user: int) -> list[Signal[None]]:
        """Returns signals that are set when all is gone. It takes no lock, for the collector."""
        self._users.discard(user)
        return [] if self._users else [*self._end_all(), self.refilled]

    async def _launch(self, refilled: Signal[None]) -> None:
        try:
            with contextlib.suppress(OSError, RuntimeError):  # a run can do without
                while self._users and len(self._waiting) < self._wanted:
                    self._waiting.append(self._launcher.launch(self._launcher.plan.recipe))
        finally:
            self._refilling.release()
            for gone in self._end_all():  # the last user may have left meanwhile
                await gone.within(KILL_SECONDS)
            refilled.set()

    def _end_all(self) -> list[Signal[None]]:
        ended = []
        while not self._users and (worker := self.take()) is not None:
            worker.free()
            ended.append(worker.gone)
        return ended


class _ByKey:
    def __init__(self) -> None:
        self._forget()
        after_fork(self, _ByKey._forget)

    def join(self, launcher: Launcher, *, user: int) -> WarmProcesses:
        with self._lock:
            shared = self._shared.setdefault(launcher.key, WarmProcesses(launcher))
            shared.join(user)
            return shared

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._shared = weakref.WeakValueDictionary[object, WarmProcesses]()


join_warm_processes = _ByKey().join
