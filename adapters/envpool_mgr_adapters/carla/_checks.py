"""What the adapter believes of CARLA, as checks for a real server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from envpool_mgr import FAULT_KEY, Endpoint, Pool, ResilientEnv
from envpool_mgr_adapters.carla._client import load_carla
from envpool_mgr_adapters.carla._env import CarlaEnv
from envpool_mgr_adapters.carla._probe import CarlaProbe
from envpool_mgr_adapters.carla._sensors import Sensor, image_array

_STEPS = 30
_CAMERA = Sensor("sensor.camera.rgb", {"image_size_x": 84, "image_size_y": 84}, (1.5, 0, 2))


class Cruise(CarlaEnv):
    """Drives straight ahead among a little traffic. Its reward is its speed."""

    observation_space = gym.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = gym.spaces.Discrete(1)

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, sensors={"camera": _CAMERA}, traffic=2, max_steps=100)

    def observe(self) -> Any:
        return image_array(self.readings["camera"])

    def control(self, action: Any) -> Any:
        return load_carla().VehicleControl(throttle=0.7)

    def reward(self, action: Any) -> float:
        return float(self.ego.get_velocity().length())

    def facts(self) -> dict[str, Any]:
        vehicles = len(self.world.get_actors().filter("vehicle.*"))
        return {"server": self.client.get_server_version(), "map": self.map.name, "cars": vehicles}


class Failed(Exception):
    pass


def a_client_connects(env: ResilientEnv, pool: Pool) -> str:
    env.reset(seed=0)
    return "server {server}, map {map}".format(**env.get_wrapper_attr("facts")())


def each_step_is_one_frame_with_its_image(env: ResilientEnv, pool: Pool) -> str:
    steps = _drive(env)
    frames = [step[4]["frame"] for step in steps]
    _expect(frames == list(range(frames[0], frames[0] + _STEPS)), f"the frames are {frames}")
    _expect(steps[-1][0].std() > 0, "the image has one colour")
    _expect(steps[-1][1] > 0, "the vehicle does not move")
    return f"{_STEPS} steps, up to {steps[-1][1]:.1f} m/s"


def the_probe_passes_and_never_ticks(env: ResilientEnv, pool: Pool) -> str:
    frame, probe = env.reset()[1]["frame"], CarlaProbe()
    [endpoint] = (slot.endpoint for slot in pool.status().slots if slot.holders and slot.endpoint)
    for _ in range(5):
        probe.check(endpoint, CarlaProbe.defaults["probe_timeout"])
    _expect(env.step(0)[4].get("frame") == frame + 1, "the world has moved on")
    return "5 probes of a paused world"


def a_reset_removes_the_last_episode(env: ResilientEnv, pool: Pool) -> str:
    for _ in range(3):
        env.reset()
    cars = env.get_wrapper_attr("facts")()["cars"]
    _expect(cars <= 3, f"{cars} vehicles are left")
    return f"{cars} vehicles after 3 resets"


def a_seed_repeats(env: ResilientEnv, pool: Pool) -> str:
    """It only reports, since CARLA does not promise this."""
    pairs = list(zip(_drive(env), _drive(env), strict=True))
    speeds = max(abs(one[1] - other[1]) for one, other in pairs)
    images = sum(np.array_equal(one[0], other[0]) for one, other in pairs)
    return f"speeds differ by up to {speeds:.2g} m/s, and {images} of {_STEPS} images are equal"


CHECKS: tuple[Callable[[ResilientEnv, Pool], str], ...] = (
    a_client_connects,
    each_step_is_one_frame_with_its_image,
    the_probe_passes_and_never_ticks,
    a_reset_removes_the_last_episode,
    a_seed_repeats,
)


def _drive(env: ResilientEnv) -> list[Any]:
    env.reset(seed=0)
    steps = []
    for _ in range(_STEPS):
        steps.append(step := env.step(0))
        _expect(FAULT_KEY not in step[4], f"a step met a fault: {env.last_fault}")
    return steps


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)
