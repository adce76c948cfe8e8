"""What `--ray ADDRESS` does for the commands of `envpool-mgr`."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from envpool_mgr import ConfigError, Endpoint, Incident, PoolUnavailable
from envpool_mgr._for_adapters import check_reach, describe_error, needs_extra
from envpool_mgr_adapters.ray._pool import RayPool, ask, coordinator_of, pool_names


def join(address: str) -> Any:
    """Returns the module `ray`, connected until this process ends."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
    with needs_extra("ray"):
        import ray

    if not ray.is_initialized():
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise ConfigError(f"Cannot join Ray at {address}: {describe_error(error)}") from None
    return ray


def pools(address: str, name: str | None) -> list[RayPool]:
    return [RayPool.connect(each) for each in _names(address, name)]


def journals(address: str, name: str | None) -> dict[Path, list[Incident]]:
    """By `log_dir`. Each pool's coordinator reads its own, which may be on another node."""
    found: dict[Path, list[Incident]] = {}
    for pool in _names(address, name):
        folder, journal = ask(coordinator_of(pool), pool, "journal")
        found.setdefault(folder, []).extend(each for each in journal if each.pool == pool)
    return found


def _names(address: str, name: str | None) -> list[str]:
    if "://" in address:
        raise ConfigError(
            f"--ray takes auto, or the HOST:PORT of `ray start --address`; got {address!r}."
        )
    if address != "auto" and (reach := check_reach(Endpoint.parse(address))).level != "ok":
        raise PoolUnavailable(reach.detail)  # Ray itself would go on trying for minutes
    join(address)
    if not (names := [name] if name else pool_names()):
        raise PoolUnavailable(f"The Ray cluster at {address} has no pool.")
    return names
