"""Finds the pool and the env that a command is about."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from envpool_mgr._backends.process import is_frozen
from envpool_mgr._env.spec.recipe import Factory
from envpool_mgr._errors import ConfigError, PoolUnavailable
from envpool_mgr._pool import registry
from envpool_mgr._pool.pool import Pool, info_of
from envpool_mgr._references import resolve

PoolOption = Annotated[str | None, typer.Option(help="The pool's name, if there are several.")]
RayOption = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="For a RayPool: its cluster's HOST:PORT, or auto."),
]
ConfigOption = Annotated[Path | None, typer.Option(help="A pool.toml, whose pool it starts.")]
FaultOnOption = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE:EXCEPTION", help="An exception that is a fault. Repeatable."),
]
ResumeOption = Annotated[
    bool, typer.Option("--resume", help="After a fault, replay the episode and go on.")
]


def chosen_timeout(text: str | None) -> Any:
    """The value of a `--step-timeout`, which the wrapper checks."""
    try:
        return text if text in (None, "auto") else float(str(text))
    except ValueError:
        raise typer.BadParameter(f"--step-timeout must be seconds or auto; got {text!r}.") from None


def served_names() -> list[str]:
    with registry.turn():
        return registry.live_names()


def served_pools(name: str | None, ray: str | None = None) -> list[Pool]:
    if ray is not None:
        in_cluster: Any = resolve("--ray", "envpool_mgr_adapters.ray._commands:pools")
        return list(in_cluster(ray, name))
    if not (names := [name] if name else served_names()):
        raise PoolUnavailable(
            "No pool of yours is running on this machine. Start one with `envpool-mgr serve`, "
            "or for a RayPool add --ray auto."
        )
    pools = [Pool.connect(each) for each in names]
    for pool in pools:
        if (info := info_of(pool)).node is None and is_frozen(info.owner_pid):
            raise PoolUnavailable(
                f"Pool {pool.name!r} cannot answer: its owner is stopped, as by Ctrl-Z. Let it go "
                f"on with fg, or with: kill -CONT {info.owner_pid}"
            )
    return pools


def served_pool(name: str | None, ray: str | None = None) -> Pool:
    first, *others = pools = served_pools(name, ray)
    if others:
        raise ConfigError(f"Choose one with --pool: {', '.join(pool.name for pool in pools)}.")
    return first


@contextlib.contextmanager
def chosen_pool(config: Path | None, name: str | None) -> Iterator[Pool | None]:
    """The file's, started for this command; else the served one of that name; else none."""
    if config is None and name is None:
        yield None
        return
    with served_pool(name) if config is None else Pool.from_file(config, name) as pool:
        yield pool


def chosen_factory(env: str | None, pool: Pool | None) -> Factory:
    sys.path.insert(0, os.getcwd())
    if pool is not None:
        if env is not None and ":" not in env:
            raise ConfigError(
                f"With a pool, ENV must be a module:factory of the Endpoint; got {env!r}. "
                "For a pool of gRPC servers, leave it out."
            )
        if env is None and not info_of(pool).backend.startswith("serve-env"):
            print("No ENV is named, so the servers are taken to speak env.proto.", file=sys.stderr)
        return resolve("ENV", env or "envpool_mgr:GrpcEnv")
    if env is None:
        raise ConfigError("Name an ENV, or a pool of gRPC servers with --config.")
    return env


def chosen_faults(references: list[str] | None) -> tuple[type[BaseException], ...]:
    """The `fault_on` for exceptions that are named. Call `chosen_factory` first."""
    kinds: list[Any] = [resolve("--fault-on", reference) for reference in references or ()]
    for reference, kind in zip(references or (), kinds, strict=True):
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise ConfigError(f"--fault-on must name an exception class; got {reference!r}.")
    return tuple(kinds)
