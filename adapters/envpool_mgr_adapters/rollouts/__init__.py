"""Rollouts that never score an outage, in any framework and with any HTTP client."""

from envpool_mgr_adapters._rollouts import RolloutLost, Server, Service
from envpool_mgr_adapters.rollouts._rollout import pooled_reward, rollout

__all__ = ["RolloutLost", "Server", "Service", "pooled_reward", "rollout"]
