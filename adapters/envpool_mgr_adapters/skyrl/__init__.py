"""A skyrl-gym text env on a pooled server."""

from envpool_mgr_adapters._rollouts import Service
from envpool_mgr_adapters.skyrl._env import PooledTextEnv
from envpool_mgr_adapters.skyrl._masking import MaskLost, mask_lost

__all__ = ["MaskLost", "PooledTextEnv", "Service", "mask_lost"]
