"""Envs that need no server."""

import copy
import ctypes
import os
import signal
import threading

import gymnasium as gym
import numpy as np
from gymnasium import spaces

BOX = spaces.Box(-1, 1, (2, 3), np.float32)
SPACES = {
    "box": BOX,
    "box-scalar": spaces.Box(0, 1, (), np.float64),
    "box-bounds": spaces.Box(np.array([0, -np.inf]), np.array([1, np.inf]), dtype=np.float64),
    "image": spaces.Box(0, 255, (84, 84, 3), np.uint8),
    "discrete": spaces.Discrete(5, start=-2),
    "multi-binary": spaces.MultiBinary(4),
    "multi-binary-2d": spaces.MultiBinary([2, 3]),
    "multi-discrete": spaces.MultiDiscrete([3, 4], start=[1, -1], dtype=np.int32),
    "text": spaces.Text(8, min_length=0, charset="abcé"),
    "tuple": spaces.Tuple([BOX, spaces.Discrete(3)]),
    "dict": spaces.Dict([("z", BOX), ("a", spaces.Dict({"n": spaces.Discrete(2)}))]),
    "sequence": spaces.Sequence(spaces.Discrete(4)),
    "stacked": spaces.Sequence(BOX, stack=True),
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    "one-of": spaces.OneOf([spaces.Discrete(3), BOX]),
}


class Echo(gym.Env):
    """Observes its action."""

    def __init__(self, space):
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {"options": options}

    def step(self, action):
        return action, 0.0, False, False, {}


class Puppet(gym.Env):
    """Observes its step count and a random number. A callable action is called with the env.

    What the call returns, if anything, is the step's result.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.observation_space = spaces.Box(0, 1000, (2,), np.float64)
        self.action_space = spaces.Discrete(2)
        self.render_mode = render_mode
        self.gravity = 9.8
        self.buffer = np.zeros(2)

    def observe(self):
        self.buffer[:] = self.steps, self.np_random.random()
        return self.buffer  # the same array each time, as careless envs do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        if options and (result := options["do"](self)) is not None:
            return result
        return self.observe(), {"pid": os.getpid(), "seed": seed, "frame": 0}

    def step(self, action):
        self.steps += 1
        if callable(action) and (result := action(self)) is not None:
            return result
        return self.observe(), 1.0, self.steps >= 5, False, {"frame": self.steps}

    def render(self):
        return np.full((2, 2, 3), self.steps, np.uint8)

    def scale_gravity(self, factor):
        self.gravity *= factor
        return self.gravity


class Buggy(Puppet):
    def step(self, action):
        return {}["speed"] if self.steps == 3 else super().step(action)


class Unlucky(Puppet):
    """A whole episode returns 10. Three in ten are cut at their second step. Carry `episodes`."""

    episodes = 0

    def reset(self, **kwargs):
        self.episodes += 1
        return super().reset(**kwargs)

    def step(self, action):
        if self.steps == 1 and self.episodes % 10 in (2, 5, 8):
            raise ConnectionResetError
        return super().step(0)[0], 1.0, self.steps == 10, False, {}


def segfault(env=None):
    ctypes.string_at(0)


def hang_with_gil(env=None):
    ctypes.PyDLL(None).sleep(3600)


def hang(env=None):
    threading.Event().wait()


def stop_self(env=None):
    os.kill(os.getpid(), signal.SIGSTOP)


def raising(error):
    def action(env):
        raise error

    return action


def once(marker, action):
    """Does `action` only the first time, in whichever process that is."""

    def first_time(*args):
        if not marker.exists():
            marker.touch()
            return action(*args)
        return None

    return first_time
