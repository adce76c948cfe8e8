"""`envpool-mgr reproduce`."""

import contextlib
import logging
from pathlib import Path
from typing import Annotated

import typer

from envpool_mgr._cli.choosing import ConfigOption, FaultOnOption, chosen_factory, chosen_faults
from envpool_mgr._cli.incidents import journals, numbered
from envpool_mgr._cli.script import script_of
from envpool_mgr._cli.text import say
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.episode_file import EpisodeFile
from envpool_mgr._env.setup import Call, Change
from envpool_mgr._env.spec.plan import EnvOptions, EnvPlan
from envpool_mgr._errors import ConfigError, InstanceLost, PoisonInput
from envpool_mgr._observe.incidents import EPISODES_FOLDER, Incident
from envpool_mgr._pool.pool import Pool
from envpool_mgr._references import resolve


def reproduce(
    env: Annotated[
        str | None,
        typer.Argument(
            metavar="[ENV]",
            help="A Gymnasium id or module:factory. With --config it is given the Endpoint, and is "
            "GrpcEnv by default.",
        ),
    ] = None,
    incident: Annotated[
        int | None,
        typer.Option(help="Its number in `incidents`. Default: the last that has its episode."),
    ] = None,
    journal: Annotated[
        Path | None, typer.Option(help="A journal or a log_dir. Default: that of --config.")
    ] = None,
    config: ConfigOption = None,
    pool_name: Annotated[
        str | None, typer.Option("--pool", help="Which pool of --config, if it has several.")
    ] = None,
    script: Annotated[
        Path | None, typer.Option(help="Write the episode as a Python program too.")
    ] = None,
    step_timeout: Annotated[
        float | None, typer.Option(help="Seconds for one step. Default: as in the run.")
    ] = None,
    check: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="The run's check=, if it had one.")
    ] = None,
    fault_on: FaultOnOption = None,
) -> None:
    """Run the episode of an incident again, on a fresh instance. Exits with 0 if the fault returns.

    Example: envpool-mgr reproduce my_env:make --journal logs --script bug.py
    """
    logging.getLogger("envpool_mgr").addHandler(logging.NullHandler())  # we tell it better
    found, episode = _chosen(journal or config, pool_name, incident)
    say(f"Then: {found.kind} in {_place(found.operation, found.step)}: {found.detail}")
    if any(operation == "reset" and args[0] is None for operation, args in episode.calls):
        say("The episode had no seed, so it may start elsewhere. With resume=True each has one.")
    if script is not None:
        _write(script, episode, env or "envpool_mgr:GrpcEnv", has_server=config is not None)
    with contextlib.ExitStack() as stack:
        pool = None
        if config is not None:  # with no log_dir, since these are no real incidents
            one = {"size": 1, "max_size": None, "spares": None, "min_ready": 0}
            pool = stack.enter_context(Pool.from_file(config, pool_name, **one, log_dir=None))
        factory = chosen_factory(env, pool)
        options: EnvOptions = {
            "pool": pool,
            "step_timeout": episode.step_timeout if step_timeout is None else step_timeout,
            "reset_timeout": episode.reset_timeout,
            "tick": episode.tick,
            "check": resolve("--check", check) if check else None,
            "fault_on": chosen_faults(fault_on),
            "warm_spares": 0,
        }
        plan = EnvPlan(factory, options, multi_agent=episode.is_multi_agent)
        guarded = stack.enter_context(ResilientEnv(plan))
        steps = _play(guarded, episode)
    if (fault := guarded.last_fault) is None:
        say(f"The fault did not come back, in {steps} steps.")
        raise typer.Exit(1)
    is_there = (fault.operation, fault.step) == (found.operation, found.step)
    say(f"Now:  {fault.kind} in {_place(fault.operation, fault.step)}: {fault.detail}")
    say(f"The fault came back, {'at the same' if is_there else 'but at another'} place.")


def _chosen(
    source: Path | None, pool: str | None, number: int | None
) -> tuple[Incident, EpisodeFile]:
    found = journals(source, pool)[1]
    if number is None:
        found = [each for each in found if each[1].episode_file]
        if not found:
            raise ConfigError("No incident in the journal has its episode beside it.")
    folder, incident = numbered(found, -1 if number is None else number)
    if incident.episode_file is None:
        raise ConfigError(
            f"Incident {number} has no episode. Only a fault in a step or a reset has one, if its "
            "actions and options are plain data, and not too many."
        )
    path = folder / EPISODES_FOLDER / Path(incident.episode_file).name
    if not path.exists():
        raise ConfigError(f"{path} has gone: only the latest episodes are kept.")
    return incident, EpisodeFile.read(path)


def _write(path: Path, episode: EpisodeFile, env: str, *, has_server: bool) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(script_of(episode, env, has_server=has_server))
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    say(f"Wrote {path}.")


def _play(env: ResilientEnv, episode: EpisodeFile) -> int:
    """Makes the calls up to the first fault, or the episode's end. Returns how many were steps."""
    steps = 0
    with contextlib.suppress(InstanceLost, PoisonInput):  # `last_fault` tells of them
        for operation, args in episode.calls:
            if operation == "reset":
                env.reset(seed=args[0], options=args[1])
            elif operation != "step":
                env._run(env._requests.adopt(Change(Call(operation, args))))
            else:
                steps += 1
                if any(env.step(args[0])[2:4]):
                    break
            if env.last_fault is not None:
                break
    return steps


def _place(operation: str | None, steps: int | None) -> str:
    return f"step {(steps or 0) + 1}" if operation == "step" else str(operation)
