"""CARLA as a pooled simulator.

Only `connect` and `CarlaEnv` load the `carla` package, and only when they are called. Its client
is not safe in a process that forks, or that must survive.
"""

from envpool_mgr_adapters.carla._client import connect, traffic_manager_port
from envpool_mgr_adapters.carla._env import CarlaEnv
from envpool_mgr_adapters.carla._probe import CarlaProbe
from envpool_mgr_adapters.carla._sensors import Sensor, image_array
from envpool_mgr_adapters.carla._server import CarlaServer

__all__ = [
    "CarlaEnv",
    "CarlaProbe",
    "CarlaServer",
    "Sensor",
    "connect",
    "image_array",
    "traffic_manager_port",
]
