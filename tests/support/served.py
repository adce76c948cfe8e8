"""Factories for `serve-env`."""

import copy
import pathlib

import numpy as np
from gymnasium import spaces

from tests.support.envs import SPACES, Echo, Puppet, hang, segfault
from tests.support.owning import Severed


def every_space():
    return Echo(spaces.Dict([(name, copy.deepcopy(space)) for name, space in SPACES.items()]))


class Obedient(Puppet):
    """Takes its orders as text, since functions do not travel over gRPC."""

    def step(self, action):
        class Stuck(Exception):
            pass

        if action == "bug":
            raise KeyError("speed")
        if action == "stuck":
            raise Stuck("in the mud")
        if action == "hang":
            hang()
        if action == "segfault":
            segfault()
        if action == "severed":
            raise Severed("the line is dead")
        if action == "odd info":
            return self.observe(), 0, False, False, {"map": pathlib.PurePath("a"), 3: {"n": [1]}}
        if isinstance(action, dict):
            return np.zeros(action["bytes"], np.uint8), 0, False, False, {}
        return super().step(action)


class Buggy(Puppet):
    def step(self, action):
        raise KeyError("speed")
