"""Ray. It needs the `ray` extra, and does not import Ray until it is used."""

from envpool_mgr_adapters.ray._local import local_ray
from envpool_mgr_adapters.ray._pool import RayPool

__all__ = ["RayPool", "local_ray"]
