"""Pooled tools and reward functions for TRL's `GRPOTrainer`, which never score an outage."""

from envpool_mgr_adapters._rollouts import Server, Service
from envpool_mgr_adapters.trl._environment import PooledEnvironment
from envpool_mgr_adapters.trl._reward import pooled_reward
from envpool_mgr_adapters.trl._trainer import PooledGRPOTrainer

__all__ = ["PooledEnvironment", "PooledGRPOTrainer", "Server", "Service", "pooled_reward"]
