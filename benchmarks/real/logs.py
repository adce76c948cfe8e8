"""What a run writes down as it trains, and the figures that follow from it."""

import itertools
import json
import time

import gymnasium as gym
import numpy as np


def note(path, *values):
    with path.open("a") as file:
        file.write(json.dumps([time.time(), *values]) + "\n")


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class EpisodeLog(gym.Wrapper):
    """Notes each episode's first step with no return, and its last step with the return."""

    def __init__(self, env, path, runner):
        super().__init__(env)
        self.path, self.runner, self.total = path, runner, None

    def reset(self, *, seed=None, options=None):
        self.total = None
        return super().reset(seed=seed, options=options)

    def step(self, action):
        if self.total is None:
            self.total = 0.0
            note(self.path, self.runner, None)
        result = _, reward, terminated, truncated, _ = super().step(action)
        self.total += float(reward)
        if terminated or truncated:
            note(self.path, self.runner, self.total)
        return result


def figures(folder, began, seconds):
    """The steps learned in that time, the returns at first and at last, and the episodes lost."""
    steps = [count for at, count in read(folder / "iterations") if at <= began + seconds]
    before = [count for at, count in read(folder / "iterations") if at <= began]
    episodes = [row for row in read(folder / "episodes") if row[0] <= began + seconds]
    returns = [total for _, _, total in episodes if total is not None]
    lost = 0
    for runner in {runner for _, runner, _ in episodes}:
        totals = [total for _, whose, total in episodes if whose == runner]
        lost += sum(pair == (None, None) for pair in itertools.pairwise(totals))
    fifth = max(1, len(returns) // 5)
    return {
        "steps": steps[-1] - before[-1],
        "first return": float(np.mean(returns[:fifth])),
        "return": float(np.mean(returns[-fifth:])),
        "episodes": len(returns),
        "lost": lost,
    }
