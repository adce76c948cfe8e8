"""`envpool-mgr serve`."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from envpool_mgr._backends.leftovers import remove_folder
from envpool_mgr._cli.choosing import served_names
from envpool_mgr._cli.serving import allow_many_connections, end_runs, wait_for_signal
from envpool_mgr._cli.text import log_to_terminal
from envpool_mgr._config import PoolConfig, read_pools
from envpool_mgr._errors import ConfigError
from envpool_mgr._observe.incidents import FILE_NAME
from envpool_mgr._pool import registry
from envpool_mgr._pool.pool import Pool
from envpool_mgr._pool.update_file import UpdateFile


def serve(file: Annotated[Path, typer.Argument(help="The pools.")] = Path("pool.toml")) -> None:
    """Keep a file's pools up, across training runs, until Ctrl-C or SIGTERM.

    Example: envpool-mgr serve pool.toml
    """
    log_to_terminal(logging.INFO)
    allow_many_connections()
    configs = read_pools(file, Pool)
    if taken := {config.name for config in configs} & set(served_names()):
        raise ConfigError(f"Pool {min(taken)!r} is running already: see `envpool-mgr status`.")
    with contextlib.ExitStack() as stack:
        started = [_start(config, stack) for config in configs]
        pools, files, texts = zip(*started, strict=True)
        ending = wait_for_signal("\n".join(texts), pools)
    end_runs(ending, files)


def _start(config: PoolConfig, stack: contextlib.ExitStack) -> tuple[Pool, UpdateFile, str]:
    with config.blamed():
        _clear_after_predecessor(config.name)
        backend, name = config.backend(), f"{config.path.resolve()} {config.name}"
        file = UpdateFile(config.options.get("log_dir"), [name], backend.describe())
        backend._update_file = file
        pool = stack.enter_context(Pool(backend, **config.options))
        pool.publish()
        metrics = pool.serve_metrics(**config.metrics)
        size = f"size {pool.size}" + f", up to {pool.max_size}" * (pool.max_size > pool.size)
        lines = [
            f"Pool {pool.name!r}: {size}. In Python: Pool.connect({pool.name!r})",
            f"  Status page: {metrics.removesuffix('metrics')}",
            f"  Metrics:     {metrics}",
            f"  Logs:        {pool.log_dir}",
        ]
        if config.gateway is not None:
            from envpool_mgr._services import Gateway

            gateway = Gateway(pool, **config.gateway)
            lines.append(f"  Gateway:     {stack.enter_context(gateway).url}")
    return pool, file, "\n".join(lines)


def _clear_after_predecessor(name: str) -> None:
    with registry.turn():
        killed = registry.left_behind(name)
    if killed is not None:
        remove_folder(os.path.dirname(killed.address))
        # The logs of failures are kept, as they are after an ordinary end.
        if killed.is_log_dir_temporary and not Path(killed.log_dir, FILE_NAME).exists():
            remove_folder(killed.log_dir)
