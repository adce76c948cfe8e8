"""Whether a pool has room for all the envs of an algorithm."""

from __future__ import annotations

from typing import Any

from envpool_mgr import ConfigError, Pool


def check_size(config: Any, pool: Pool | None) -> None:
    """Raises `ConfigError`. Each env keeps its lease, so the last ones would wait in vain."""
    parts = {"training": (config.num_env_runners, config.num_envs_per_env_runner)}
    if config.evaluation_interval or config.evaluation_num_env_runners:
        own = config.evaluation_config or {}
        own = own if isinstance(own, dict) else vars(own)
        each = own.get("num_envs_per_env_runner", config.num_envs_per_env_runner)
        parts["evaluation"] = config.evaluation_num_env_runners, each
    if pool is None or not all(isinstance(n, int) for pair in parts.values() for n in pair):
        return  # Tune has yet to choose them
    needed = sum(max(runners, 1) * each for runners, each in parts.values())
    if needed > (room := pool.max_size * pool.capacity):
        sums = (f"{max(r, 1)} runners of {each} for {job}" for job, (r, each) in parts.items())
        size = -(-needed // pool.capacity) + 1
        raise ConfigError(
            f"Pool {pool.name!r} has room for {room} envs, but the config has "
            f"{needed}: {' and '.join(sums)}. Give the pool max_size={size}, "
            "which leaves a spare, or set fewer before you call configure."
        )
