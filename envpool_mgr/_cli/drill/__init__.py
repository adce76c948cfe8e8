"""`envpool-mgr drill`."""

import logging
import threading
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from envpool_mgr._cli.choosing import (
    ConfigOption,
    FaultOnOption,
    ResumeOption,
    chosen_factory,
    chosen_faults,
    chosen_timeout,
)
from envpool_mgr._cli.drill.comparison import compare
from envpool_mgr._cli.drill.report import diagnosis, summary
from envpool_mgr._cli.drill.strikes import Player, Result, Striker
from envpool_mgr._cli.text import harmless
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._errors import ConfigError
from envpool_mgr._pool.pool import Pool
from envpool_mgr._rpc import GrpcServer
from envpool_mgr.testing import FaultInjector

_PLAYERS = 2
# For a step, a reset and a recovery: on our own quick servers, and on those of a file.
_TIMEOUTS = ((0.5, 2.0, 30.0), (5.0, 60.0, 300.0))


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

    If the env starts a simulator of its own, that is killed alone as well. Then the same episodes
    are played bare and guarded, and what a replacement would forget is listed. Exits with 1 if a
    fault was not survived, or the guarded env differs.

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
    results: list[Result] = []
    with _own_pool(env, config, pool_name) as pool:
        factory = chosen_factory(env if config else None, pool)
        FaultInjector(pool)  # it refuses attached servers
        in_use = max(1, min(_PLAYERS, pool.max_size - 1))
        if pool.size < min(in_use + 1, pool.max_size):
            pool.resize(in_use + 1)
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
        players = [Player(each, seed + index, stopping) for index, each in enumerate(envs)]
        for player in players:
            player.start()
        run = Striker(pool, players, recovery_timeout, seed)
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
        console.print(summary(pool, results))
        passed = survived = not errors and sum(result.survived for result in results) == faults
        if survived:
            own, servers = (factory, pool) if config else (str(env), None)
            comparison = compare(own, servers, seed, chosen_faults(fault_on), recovery_timeout)
            console.print(harmless(str(comparison)))
            passed = not comparison.differs
    if pool.log_dir.exists():
        console.print(f"Logs:             {pool.log_dir}")
    if not survived:
        console.print(harmless(diagnosis(errors, envs, pool)))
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
