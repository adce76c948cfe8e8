"""RLlib's new API stack on guarded envs. It needs the `rllib` extra."""

from envpool_mgr._for_adapters import needs_extra

with needs_extra("rllib"):
    from envpool_mgr_adapters.rllib._callback import FaultCallback
    from envpool_mgr_adapters.rllib._configure import configure

__all__ = ["FaultCallback", "configure"]
