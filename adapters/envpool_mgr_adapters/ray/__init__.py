"""Ray. It needs the `ray` extra, and does not import Ray until it is used."""

from envpool_mgr_adapters.ray._local import local_ray

__all__ = ["local_ray"]
