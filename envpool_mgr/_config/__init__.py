"""Reads `pool.toml`."""

from envpool_mgr._config.pools import PoolConfig, read_pool, read_pools

__all__ = ["PoolConfig", "read_pool", "read_pools"]
