"""All that a wrapper's envs need of the world: the time, workers, and the pool if there is one."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from pathlib import Path
from typing import Any

from envpool_mgr import _clock
from envpool_mgr._backends.keeper import TAIL_BYTES
from envpool_mgr._backends.process import last_lines, process_tree, read_end, tree_memory
from envpool_mgr._backends.stopped import has_stopped_process
from envpool_mgr._env.child.files import file_time
from envpool_mgr._env.driver import background, is_exiting
from envpool_mgr._env.hangs import Hangs, hangs_of
from envpool_mgr._env.inline import InlineWorker, ThreadWorker
from envpool_mgr._env.launcher import Launcher, WarmProcesses, join_warm_processes
from envpool_mgr._env.messages import Answer
from envpool_mgr._env.process.worker import Worker
from envpool_mgr._env.reporter import PoolReporter, Reporter, SoloReporter
from envpool_mgr._env.script_settings import Number, ScriptSettings
from envpool_mgr._env.spec.building import BuildOptions
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._env.spec.recipe import Description
from envpool_mgr._pickling import dumps, loads, pickled
from envpool_mgr._pool import client
from envpool_mgr._pool.pool import info_of
from envpool_mgr._waiting import Signal

_env_numbers = itertools.count(1)


class Host:
    """Tests put one with a fake clock in its place."""

    # Deadlines are on our own clock. Durations in the metrics are on the system's.
    now = staticmethod(_clock.now)
    stopwatch = staticmethod(time.monotonic)
    has_stopped_process = staticmethod(has_stopped_process)
    memory_of = staticmethod(tree_memory)
    in_background = staticmethod(background.run_soon)
    is_exiting = staticmethod(is_exiting)

    def __init__(self, plan: EnvPlan, launcher: Launcher, *, has_siblings: bool) -> None:
        self.plan, self._launcher, self._made_at = plan, launcher, file_time()
        self._inline = ThreadWorker if has_siblings or plan.standby else InlineWorker
        self._pool = pool = info_of(plan.pool) if plan.pool else None
        self._holder = f"env {next(_env_numbers)}"
        self._warm: WarmProcesses | None = None
        self.reporter: Reporter = (
            PoolReporter(plan, launcher.caller, pool)
            if pool
            else SoloReporter(plan, launcher.caller)
        )
        self.turns = launcher.turns
        self.hangs = hangs_of(
            launcher.plan.recipe.key if plan.isolation == "process" else None, pool
        )
        self._number: Number | None = Number()
        self._settings = ScriptSettings.now(self._number.value)
        background.open()

    async def load(self, deadline: float) -> tuple[Worker, Answer | None]:
        """A worker that has been asked to import the user's code, and its answer if that is in."""
        launcher, recipe = self._launcher, self.plan.recipe
        if self.plan.isolation == "none":
            (worker := self._inline()).send(launcher.load_call(recipe))
            return worker, None
        if self._warm is not None and (warm := self._warm.take()) is not None:
            return await launcher.first_ready(warm, recipe, deadline)
        return launcher.launch(recipe), None

    def build_options(
        self, number: int, space: Any, needs_new_chance: bool, *, describes: bool
    ) -> BuildOptions:
        deadlines = self.plan.deadlines
        return BuildOptions(
            deadlines, number, self._made_at, space, needs_new_chance, describes, self._settings
        )

    def script_settings(self, seed: int | None) -> ScriptSettings:
        """As they are at the first reset. Each factory finds the seeds that the first one did."""
        self._number = self._number or Number()
        settings = ScriptSettings.now(self._number.value, seed)
        self._settings = settings._replace(seeds=self._settings.seeds)
        return settings

    def bytes_written(self, pid: int) -> int:
        """psutil cannot read this under gVisor, which misspells another field of the file."""
        total = 0
        for process in process_tree(pid):
            with contextlib.suppress(OSError):
                fields = Path(f"/proc/{process.pid}/io").read_bytes()
                total += sum(map(int, re.findall(rb"^wchar: (\d+)", fields, re.MULTILINE)))
        return total

    def copy_of(self, value: Any, what: str = "An argument") -> Any:
        """What the env has got of a value. Without isolation that is the caller's own object."""
        return loads(pickled(what, value)) if self.plan.isolation == "process" else value

    def keep_warm(self) -> None:
        if self._warm is None and self.plan.warm_spares and self.plan.isolation == "process":
            self._warm = join_warm_processes(self._launcher, user=id(self))
        if self._warm is not None:
            self._warm.refill()

    def leave(self) -> list[Signal[None]]:
        """Gives up all that it shares with other wrappers. The signals tell of processes' ends."""
        warm, self._warm, self._number = self._warm, None, None
        self.hangs = Hangs(self._pool)
        return [] if warm is None else warm.leave(id(self))

    async def lease(self, timeout: float) -> client.Claim | None:
        if self._pool is None:
            return None
        tally = self.reporter.tally
        # A standby never waits. Before the first step the pool may be booting, so it is the judge.
        is_lost = timeout > 0 and (tally.stalls.is_broken or tally.counts.steps > 0)
        with tally.stalls.during("wait", only_if=is_lost):
            return await client.acquire(self._pool, timeout, self._holder, tally=tally)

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
        key = self._pool and self.plan.recipe.key
        known = await client.recall(self._pool, key) if self._pool and key else None
        return loads(known) if known else None

    def remember(self, description: Description) -> None:
        if self._pool is not None and (key := self.plan.recipe.key) is not None:
            client.remember(self._pool, key, dumps(description))
