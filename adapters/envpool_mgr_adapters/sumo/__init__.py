"""Eclipse SUMO as a pooled simulator. It needs the `sumo` extra, or a SUMO of your own."""

from envpool_mgr._for_adapters import needs_extra

with needs_extra("sumo"):
    from envpool_mgr_adapters.sumo._backend import SumoProbe, SumoServer, connect, find_tool

__all__ = ["SumoProbe", "SumoServer", "connect", "find_tool"]
