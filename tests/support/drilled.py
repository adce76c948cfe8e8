"""Envs for the drill's comparison."""

import os
import random
import sys
import types

import gymnasium as gym


def cartpole():
    return gym.make("CartPole-v1")


class Curriculum(gym.Wrapper):
    """Its infos have a time in them, too."""

    def __init__(self):
        super().__init__(gym.wrappers.RecordEpisodeStatistics(cartpole()))
        self.level, self.task = 0, types.SimpleNamespace(threshold=1.0)

    def reset(self, **arguments):
        self.level += 1
        self.task.threshold *= 0.9
        return super().reset(**arguments)[0], {"task": (self.level, self.task.threshold)}


def is_bare():
    return "from envpool_mgr._cli.drill.bare" in " ".join(sys.orig_argv)


def two_faced():
    return gym.wrappers.TransformReward(cartpole(), lambda reward: reward + is_bare())


def unseeded():
    return gym.wrappers.TransformReward(cartpole(), lambda reward: random.random())


def fragile():
    if is_bare():
        os._exit(3)
    return cartpole()
