"""Envs that do no work of their own, so that a benchmark measures what carries them."""

import random
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

OBSERVATIONS = {
    "small": spaces.Box(-1, 1, (4,), np.float32),
    "image": spaces.Box(0, 255, (84, 84, 3), np.uint8),
    "camera": spaces.Dict(
        rgb=spaces.Box(0, 255, (600, 800, 3), np.uint8),
        road=spaces.Box(0, 1, (128, 128, 1), np.float64),
        lanes=spaces.Box(0, 1, (128, 128, 1), np.float64),
        state=spaces.Box(-1, 1, (22,), np.float32),
    ),
}
EPISODE_STEPS = 200


class Workload(gym.Env):
    def __init__(self, size="small", seconds=0.0, has_info=False):
        self.observation_space = OBSERVATIONS[size]
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.observation = self.observation_space.sample()
        self.seconds, self.has_info = seconds, has_info

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observation, {}

    def step(self, action):
        self.steps += 1
        if self.seconds:
            time.sleep(self.seconds)
        info = {"frame": self.steps, "speed": 1.5, "collided": False} if self.has_info else {}
        return self.observation, 1.0, False, self.steps >= EPISODE_STEPS, info


class Uneven(Workload):
    """A step takes 10 ms times lognormal(0, 0.5), a reset 0.5 s, and an episode 50 to 150 steps."""

    def reset(self, *, seed=None, options=None):
        time.sleep(0.5)
        self.left = random.randint(50, 150)
        return self.observation, {}

    def step(self, action):
        time.sleep(0.01 * random.lognormvariate(0, 0.5))
        self.left -= 1
        return self.observation, 1.0, False, not self.left, {}


class Hanging(Workload):
    """Its info tells how long its own construction took."""

    def __init__(self):
        started = time.perf_counter()
        super().__init__()
        self.own_seconds = time.perf_counter() - started

    def reset(self, **kwargs):
        return self.observation, {"own_seconds": self.own_seconds}

    def step(self, action):
        time.sleep(3600)


def small():
    return Workload("small")


def image():
    return Workload("image")


def camera():
    return Workload("camera")
