"""CARLA envs as users write them."""

import os
import random

import gymnasium as gym
import numpy as np

from envpool_mgr_adapters.carla import (
    CarlaEnv,
    Sensor,
    connect,
    image_array,
    traffic_manager_port,
)
from examples.lane_keeping import LaneKeeping

CAMERA = Sensor("sensor.camera.rgb", {"image_size_x": 48, "image_size_y": 32}, (1.5, 0, 2))
SENSORS = {"camera": CAMERA, "hits": Sensor("sensor.other.collision")}


def keep_to_one_core():
    """For a process that is about to start a traffic manager.

    CARLA's client wakes that thread without holding its lock. With the two on different cores, the
    call can be missed, and the tick never ends.
    """
    os.sched_setaffinity(0, {random.choice(sorted(os.sched_getaffinity(0)))})


def lane_keeping_in_traffic(endpoint):
    keep_to_one_core()
    return LaneKeeping(endpoint, traffic=2)


class Driving(CarlaEnv):
    """Observes its camera. The action is the steering angle, and the reward is the speed."""

    observation_space = gym.spaces.Box(0, 255, (32, 48, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, ())

    def __init__(self, endpoint, **options):
        if options.get("traffic", 0) > 0:
            keep_to_one_core()
        super().__init__(endpoint, **{"sensors": SENSORS, **options})

    def control(self, action):
        import carla

        return carla.VehicleControl(throttle=1.0, steer=float(action))

    def observe(self):
        assert self.readings["camera"].frame == self.frame == self.world.get_snapshot().frame
        return image_array(self.readings["camera"])

    def reward(self, action):
        return self.ego.get_velocity().length()

    def is_terminated(self):
        return bool(self.readings["hits"])

    def run(self, function):
        return function(self)


def inside(env, function):
    """What `function` makes of the inner env, in its own process."""
    return env.get_wrapper_attr("run")(function)


def places(env, pattern="vehicle.*"):
    def look(inner):
        actors = inner.world.get_actors().filter(pattern)
        return sorted((round(a.get_location().x, 1), round(a.get_location().y, 1)) for a in actors)

    return inside(env, look)


class Handwritten(gym.Env):
    """Uses nothing of ours, and has a short client time-out."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, endpoint):
        import carla

        self.client = carla.Client(endpoint.host, endpoint.port)
        self.client.set_timeout(10.0)
        self.world = self.client.get_world()
        settings = self.world.get_settings()
        settings.synchronous_mode, settings.fixed_delta_seconds = True, 0.05
        self.world.apply_settings(settings)

    def reset(self, *, seed=None, options=None):
        self.world.tick()
        return 0, {}

    def step(self, action):
        if action:
            [car, *_] = self.world.get_blueprint_library().filter("vehicle.*")
            for _ in range(2):
                self.world.spawn_actor(car, self.world.get_map().get_spawn_points()[0])
        self.world.tick(1.0)
        return 0, 0.0, False, False, {}


def old_style(endpoint):
    """An env of the old Gym API, moved onto the pool as docs/guides/carla.md shows."""
    import gym as old_gym

    class Old(old_gym.Env):
        observation_space = old_gym.spaces.Dict({"frame": old_gym.spaces.Box(0, np.inf, (1,))})
        action_space = old_gym.spaces.Discrete(29)

        def __init__(self):
            self.client = connect(endpoint)
            self.world = self.client.get_world()
            self.manager = self.client.get_trafficmanager(traffic_manager_port(endpoint))

        def reset(self):
            return {"frame": np.array([self.world.wait_for_tick().frame], np.float32)}

        def step(self, action):
            return self.reset(), 1.0, False, {}

    return Old()


class Endless(LaneKeeping):
    def is_terminated(self):
        return False
