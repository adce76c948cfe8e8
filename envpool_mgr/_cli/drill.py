"""`envpool-mgr drill`."""

import contextlib
import itertools
import logging
import random
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import psutil
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from envpool_mgr._backends.process import process_tree
from envpool_mgr._cli.choosing import (
    ConfigOption,
    FaultOnOption,
    ResumeOption,
    chosen_factory,
    chosen_faults,
    chosen_timeout,
)
from envpool_mgr._cli.text import harmless
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import FAULT_KEY
from envpool_mgr._errors import ConfigError, describe_error
from envpool_mgr._observe import words
from envpool_mgr._pool.pool import Pool
from envpool_mgr._rpc import GrpcServer
from envpool_mgr.testing import FaultInjector

_PLAYERS = 2
_QUIET_SECONDS = 0.7
# For a step, a reset and a recovery: on our own quick servers, and on those of a file.
_TIMEOUTS = ((0.5, 2.0, 30.0), (5.0, 60.0, 300.0))


class _Player(threading.Thread):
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
class _Result:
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


class _Drill:
    def __init__(self, pool: Pool, players: list[_Player], patience: float, seed: int) -> None:
        self._pool, self._players, self._patience = pool, players, patience
        self._injector, self._rng = FaultInjector(pool, seed=seed), random.Random(seed)
        self._kinds = itertools.cycle(("kill", "simulator", "freeze"))

    def strike(self) -> _Result | None:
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
        return _Result(what, None not in (resumed, replaced), resumed, replaced)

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

    def _strike_alone(self, simulator: psutil.Process) -> _Result:
        name, at = "gone", time.monotonic()
        with contextlib.suppress(psutil.Error):
            name = simulator.name()
            simulator.kill()
        survived = self._all_step_on()
        resumed = self._resumed() - at if self._resumed() > at else None
        return _Result(harmless(f"kill   the simulator ({name}) alone"), survived, resumed)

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


def drill(
    env: Annotated[
        str | None,
        typer.Argument(
            metavar="[ENV]",
            help="A Gymnasium id or module:factory. With --config it is given the Endpoint, and is "
            "GrpcEnv by default.",
        ),
    ] = None,
    config: ConfigOption = None,
    pool_name: Annotated[
        str | None, typer.Option("--pool", help="Which pool of --config, if it has several.")
    ] = None,
    faults: Annotated[int, typer.Option(min=1, max=10_000, help="How many to inject.")] = 6,
    step_timeout: Annotated[
        str | None,
        typer.Option(help="Seconds for one step, or auto. Default 0.5, or with --config 5."),
    ] = None,
    reset_timeout: Annotated[
        float | None, typer.Option(help="Seconds for one reset. Default 2, or with --config 60.")
    ] = None,
    recovery_timeout: Annotated[
        float | None,
        typer.Option(
            min=0.001,
            help="Seconds after which a fault was not survived. Default 30, or with --config 300.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds actions and victims.")] = 0,
    fault_on: FaultOnOption = None,
    resume: ResumeOption = False,
) -> None:
    """Kill and freeze an env's servers under random play, and report what was survived.

    If the env starts a simulator of its own, that is killed alone as well. Exits with 1 unless
    every fault was.

    Example: envpool-mgr drill CartPole-v1

    Example: envpool-mgr drill my_env:make --config pool.toml
    """
    logging.getLogger("envpool_mgr").addHandler(logging.NullHandler())  # we tell it better
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    given = chosen_timeout(step_timeout), reset_timeout, recovery_timeout
    for_step, reset_timeout, recovery_timeout = (
        default if own is None else own
        for own, default in zip(given, _TIMEOUTS[config is not None], strict=True)
    )
    stopping = threading.Event()
    results: list[_Result] = []
    with _own_pool(env, config, pool_name) as pool:
        factory = chosen_factory(env if config else None, pool)
        FaultInjector(pool)  # it refuses attached servers
        in_use = max(1, min(_PLAYERS, pool.size - 1))
        name = env or pool.name
        console.print(harmless(f"Drill: {name} on {pool.size} servers, {in_use} of them in use."))
        pool.wait_ready()
        envs = [
            ResilientEnv(
                factory,
                pool=pool,
                step_timeout=for_step,
                resume=resume,
                reset_timeout=reset_timeout,
                acquire_timeout=recovery_timeout,
                fault_on=chosen_faults(fault_on),
                fault_budget=None,  # with long episodes, the drill cuts every one
            )
            for _ in range(in_use)
        ]
        players = [_Player(each, seed + index, stopping) for index, each in enumerate(envs)]
        for player in players:
            player.start()
        run = _Drill(pool, players, recovery_timeout, seed)
        columns = ("Faults", BarColumn(), MofNCompleteColumn())
        live = console.is_terminal
        try:
            with Progress(*columns, console=console, transient=True, disable=not live) as progress:
                for _ in progress.track(range(faults)):
                    if (result := run.strike()) is None:
                        break
                    results.append(result)
                    console.print(f"  {result}")
                    if not result.survived:
                        break
        finally:
            stopping.set()
        errors = [player.error for player in players if player.error]
        for player, each in zip(players, envs, strict=True):
            player.join(each._plan.step_timeout + reset_timeout)
            if not player.is_alive():
                each.close()
        console.print(_summary(pool, results))
    passed = not errors and sum(result.survived for result in results) == faults
    if pool.log_dir.exists():
        console.print(f"Logs:             {pool.log_dir}")
    if not passed:
        console.print(harmless(_diagnosis(errors, envs, pool)))
    console.print("PASSED" if passed else "FAILED", style="green" if passed else "red")
    raise typer.Exit(0 if passed else 1)


def _own_pool(env: str | None, config: Path | None, name: str | None) -> Pool:
    """Never a served one, where a run might be under way."""
    if config is not None:
        return Pool.from_file(config, name, log_dir=None)  # these are no real incidents
    if name is not None:
        raise ConfigError("--pool needs --config: a drill starts servers of its own.")
    target = str(chosen_factory(env, None))
    return Pool(GrpcServer(target), size=_PLAYERS + 1, name="drill", probe_timeout=1)


def _summary(pool: Pool, results: list[_Result]) -> str:
    def spread(times: list[float | None]) -> str:
        known = [seconds for seconds in times if seconds is not None]
        if not known:
            return "none"
        return f"median {statistics.median(known):.2f} s, longest {max(known):.2f} s"

    status = pool.status()
    episodes, resumed = status.counts.episodes, status.counts.resumes["resumed"]
    return (
        f"Faults injected:  {len(results)}\n"
        f"Faults survived:  {sum(result.survived for result in results)}\n"
        f"Recovery, env:    {spread([result.resumed for result in results])}\n"
        f"Recovery, server: {spread([result.replaced for result in results])}\n"
        f"Uptime:           {status.uptime:.1%}, the first start included\n"
        f"Steps:            {words.pace(status.counts)}\n"
        f"Episodes:         {sum(episodes.values())}, of which {episodes['fault']} were cut"
        + f", and {resumed} faults were resumed"
        * bool(resumed)
    )


def _diagnosis(errors: list[Exception], envs: list[ResilientEnv], pool: Pool) -> str:
    if errors:
        cause = errors[0].__cause__  # the traceback from the server
        return f"An env raised {describe_error(errors[0])}{cause or ''}"
    lines = [f"Last fault: {fault}." for env in envs if (fault := env.last_fault)][:1]
    if any(env.last_fault and env.last_fault.kind == "timeout" for env in envs):
        lines.append("If the env is merely slow, raise --step-timeout and --reset-timeout.")
    if failure := pool.status().last_failure:
        lines.append(f"Last failure: {failure}.")
    return "\n".join(lines)
