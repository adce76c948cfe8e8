"""Envs for the tests of `resume`, whose troubles are counted outside their process."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from tests.support.envs import hang, segfault


class Troubled(gym.Wrapper):
    """Meets each trouble once, at the step with that number since the first env's start.

    Replayed steps count too. Those of all its envs are the size of the file `steps`.
    """

    def __init__(self, env, folder, troubles):
        super().__init__(env)
        self.path, self.troubles = Path(folder, "steps"), troubles

    def step(self, action):
        with self.path.open("ab") as file:
            file.write(b".")
            number = file.tell()
        self.troubles.get(number, lambda: None)()
        return super().step(action)


def troubled(env_id, folder, *, crashes=(), hangs=()):
    troubles = dict.fromkeys(crashes, segfault) | dict.fromkeys(hangs, hang)
    return lambda: Troubled(gym.make(env_id), folder, troubles)


class Walk(gym.Env):
    """A random walk that its actions push. The action 13 crashes it, and 7 pauses for a second."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)
    wind = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.array([(options or {}).get("start", 0.0)], float).reshape(1)
        return self.place, {}

    def step(self, action):
        if action == 13:
            segfault()
        time.sleep(float(action == 7))
        self.place = self.place + self.np_random.normal() + action + self.wind
        return self.place, float(self.place[0]), False, False, {"pid": os.getpid()}

    def jump(self, by):
        self.place = self.place + by


class SavingWalk(Walk):
    def envpool_snapshot(self):
        return self.place, self.np_random

    def envpool_restore(self, snapshot):
        self.place, self.np_random = snapshot
