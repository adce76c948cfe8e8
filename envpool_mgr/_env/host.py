"""All that a guard needs of the world: the time, workers, and its pool if it has one."""

from __future__ import annotations

import itertools
import threading
import time
from pathlib import Path

from envpool_mgr import _clock
from envpool_mgr._backends.keeper import TAIL_BYTES
from envpool_mgr._backends.process import last_lines, read_end, tree_memory
from envpool_mgr._env.child.overwrites import file_time
from envpool_mgr._env.driver import drive_beside
from envpool_mgr._env.inline import InlineWorker, ThreadWorker
from envpool_mgr._env.process.worker import Answer, Worker
from envpool_mgr._env.reporter import PoolReporter, Reporter, SoloReporter
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._env.spec.recipe import Description
from envpool_mgr._env.warm import WarmProcesses, first_ready, join_warm_processes, launch
from envpool_mgr._pickling import dumps, loads
from envpool_mgr._pool import client
from envpool_mgr._pool.pool import info_of
from envpool_mgr._waiting import Signal, Work, block

_env_numbers = itertools.count(1)


class Host:
    """Tests put one with a fake clock in its place."""

    # Deadlines are on our own clock. Durations in the metrics are on the system's.
    now = staticmethod(_clock.now)
    stopwatch = staticmethod(time.monotonic)
    memory_of = staticmethod(tree_memory)
    beside = staticmethod(drive_beside)

    def __init__(self, plan: EnvPlan, *, has_siblings: bool) -> None:
        self._plan, self.made_at = plan, file_time()
        self._inline = ThreadWorker if has_siblings or plan.standby else InlineWorker
        self._pool = pool = info_of(plan.pool) if plan.pool else None
        self._backend_rule = pool.fault_on if pool else None
        self._holder = f"env {next(_env_numbers)}"
        self._warm: WarmProcesses | None = None
        self.reporter: Reporter = PoolReporter(plan, pool) if pool else SoloReporter(plan)

    async def load(self, deadline: float) -> tuple[Worker, Answer | None]:
        """A worker that has been asked to import the user's code, and its answer if that is in."""
        plan, rule = self._plan, self._backend_rule
        if plan.isolation == "none":
            worker = self._inline()
            worker.send("load", (plan.recipe, rule))
            return worker, None
        if self._warm is not None and (warm := self._warm.take()) is not None:
            return await first_ready(warm, plan, rule, deadline)
        return launch(plan, rule), None

    def keep_warm(self) -> None:
        plan = self._plan
        if self._warm is None and plan.warm_spares and plan.isolation == "process":
            shared = plan.spare_plan or plan
            self._warm = join_warm_processes(shared, self._backend_rule, user=id(self))
        if self._warm is not None:
            self._warm.refill()

    def leave_warm(self) -> list[Signal[None]]:
        warm, self._warm = self._warm, None
        return [] if warm is None else warm.leave(id(self))

    async def lease(self, timeout: float) -> client.Claim | None:
        if self._pool is None:
            return None
        return await client.acquire(self._pool, timeout, self._holder, tally=self.reporter.tally)

    async def has_room(self) -> bool:
        """Whether a lease is to be had at nobody's cost."""
        if self._pool is None:
            return True
        status = await client.status(self._pool)
        serving = [slot for slot in status.slots if slot.state == "ready" and not slot.draining]
        has_seat = any(len(slot.holders) < self._pool.capacity for slot in serving)
        return has_seat and not status.waiters

    async def output_if_never_used(self, claim: client.Claim) -> str | None:
        """What the claim's server has printed, unless its pool has seen a step that worked."""
        assert self._pool is not None
        if (status := await client.status(self._pool)).counts.steps:
            return None
        log = next((slot.log_path for slot in status.slots if slot.slot == claim.slot), None)
        output = last_lines(read_end(Path(log), TAIL_BYTES)) if log else ""
        return f"Its log, {log}, ends:\n{output}" if output else status.summary

    async def recall(self) -> Description | None:
        """What the pool has heard from another wrapper with the same factory."""
        key = self._pool and self._plan.recipe.key
        known = await client.recall(self._pool, key) if self._pool and key else None
        return loads(known) if known else None

    def remember(self, description: Description) -> None:
        if self._pool is not None and (key := self._plan.recipe.key) is not None:
            client.remember(self._pool, key, dumps(description))

    def is_exiting(self) -> bool:
        return not threading.main_thread().is_alive()

    def in_background(self, work: Work[None]) -> None:
        """For the end of an env, which must not wait until the caller next comes by."""
        threading.Thread(target=block, args=(work,), name="envpool-retire", daemon=False).start()
