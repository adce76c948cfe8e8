"""Kills and freezes servers under random play, and times each recovery."""

import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from envpool_mgr._backends.process import process_tree
from envpool_mgr._cli.text import harmless
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import FAULT_KEY
from envpool_mgr._pool.pool import Pool
from envpool_mgr.testing import FaultInjector

_QUIET_SECONDS = 0.7


class Player(threading.Thread):
    """Plays random episodes. `resumed` is when it last stepped again after a fault."""

    def __init__(self, env: ResilientEnv, seed: int, stopping: threading.Event) -> None:
        super().__init__(daemon=True)
        self.env, self._seed, self._stopping = env, seed, stopping
        self.steps = 0
        self.resumed = 0.0
        self.error: Exception | None = None

    def run(self) -> None:
        env, known = self.env, None
        try:
            env.action_space.seed(self._seed)
            env.reset(seed=self._seed)
            # The pause leaves a small machine the time to restart servers.
            while not self._stopping.wait(0.001):
                _, _, terminated, truncated, info = env.step(env.action_space.sample())
                if FAULT_KEY not in info:
                    self.steps += 1
                    if env.last_fault is not known:
                        known, self.resumed = env.last_fault, time.monotonic()
                if terminated or truncated:
                    env.reset()
        except Exception as error:
            self.error = error


@dataclass
class Result:
    what: str
    survived: bool
    # Seconds until the env stepped again, and until its server was back, where those apply.
    resumed: float | None = None
    replaced: float | None = None

    def __str__(self) -> str:
        if not self.survived:
            return f"{self.what}: NOT SURVIVED"
        if self.resumed is None:
            return f"{self.what}: the env went on without it"
        back = "" if self.replaced is None else f", server back after {self.replaced:.2f} s"
        return f"{self.what}: stepping after {self.resumed:.2f} s{back}"


class Striker:
    def __init__(self, pool: Pool, players: list[Player], patience: float, seed: int) -> None:
        self._pool, self._players, self._patience = pool, players, patience
        self._injector, self._rng = FaultInjector(pool, seed=seed), random.Random(seed)
        self._kinds = itertools.cycle(("kill", "simulator", "freeze"))

    def strike(self) -> Result | None:
        """Injects one fault and waits for the recovery. None if the run was not fit for one."""
        if not self._all_step_on():
            return None
        kind = next(self._kinds)
        if kind == "simulator" and (simulators := self._simulators()):
            return self._strike_alone(self._rng.choice(simulators))
        hit = self._injector.inject(next(self._kinds) if kind == "simulator" else kind)
        if hit is None:
            return None

        def is_replaced() -> bool:
            slot = self._pool.status().slots[hit.slot]
            return slot.generation > hit.generation and slot.state == "ready"

        replaced = time.monotonic() - hit.at if self._until(is_replaced) else None
        resumed = (
            self._resumed() - hit.at if self._until(lambda: self._resumed() > hit.at) else None
        )
        what = f"{hit.kind:6} slot {hit.slot}"
        return Result(what, None not in (resumed, replaced), resumed, replaced)

    def _simulators(self) -> list[psutil.Process]:
        """The innermost of what the servers in use, and the envs' own processes, have started."""
        roots = [slot.pid for slot in self._pool.status().slots if slot.holders and slot.pid]
        envs = (player.env._guard.envs.env for player in self._players)
        roots += [env.worker.pid for env in envs if env is not None]
        found = []
        for process in (p for root in roots for p in process_tree(root) if p.pid != root):
            with contextlib.suppress(psutil.Error):
                is_working = process.status() != psutil.STATUS_ZOMBIE
                is_pythons = "multiprocessing.resource_tracker" in " ".join(process.cmdline())
                if is_working and not is_pythons and not process.children():
                    found.append(process)
        return found

    def _strike_alone(self, simulator: psutil.Process) -> Result:
        name, at = "gone", time.monotonic()
        with contextlib.suppress(psutil.Error):
            name = simulator.name()
            simulator.kill()
        survived = self._all_step_on()
        resumed = self._resumed() - at if self._resumed() > at else None
        return Result(harmless(f"kill   the simulator ({name}) alone"), survived, resumed)

    def _all_step_on(self) -> bool:
        time.sleep(_QUIET_SECONDS)
        steps = [player.steps for player in self._players]
        return self._until(
            lambda: all(p.steps > n for p, n in zip(self._players, steps, strict=True))
        )

    def _resumed(self) -> float:
        return max(player.resumed for player in self._players)

    def _until(self, condition: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + self._patience
        while not condition():
            if time.monotonic() > deadline or any(player.error for player in self._players):
                return False
            time.sleep(0.02)
        return True
