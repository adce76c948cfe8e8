"""Q-learning on a frozen lake, from whichever envs are ready first.

The envs have uneven steps, and now and then lose their connection. It exits with 1 unless it has
learned the shortest way across.
"""

import logging
import random
import sys
import time

import gymnasium as gym
import numpy as np

from envpool_mgr import ResilientVectorEnv

ENVS, BATCH = 4, 2


class Unsteady(gym.Wrapper):
    def step(self, action):
        time.sleep(random.expovariate(2000))
        if random.random() < 0.0005:
            raise ConnectionResetError("the lake has gone")
        return super().step(action)


def make():
    return Unsteady(gym.make("FrozenLake-v1", is_slippery=False))


def main():
    logging.getLogger("envpool_mgr").setLevel(logging.ERROR)
    values, rng = np.ones((16, 4)), np.random.default_rng(0)  # optimism makes it explore
    # For each env: what it saw and did last, and whether its next row starts an episode.
    seen, done, starts = np.zeros(ENVS, int), np.zeros(ENVS, int), np.ones(ENVS, bool)
    with ResilientVectorEnv(make, num_envs=ENVS, step_timeout="auto") as envs:
        envs.async_reset(seed=0)
        for _ in range(3000):
            observations, rewards, terminated, truncated, info = envs.recv(BATCH)
            ids = info["env_id"]
            is_real = ~starts[ids] & ~(info.get("_envpool_fault", False) & truncated)
            targets = rewards + 0.9 * values[observations].max(axis=1) * ~terminated
            values[seen[ids][is_real], done[ids][is_real]] = targets[is_real]

            actions = (values[observations] + rng.normal(0, 0.01, (BATCH, 4))).argmax(axis=1)
            seen[ids], done[ids], starts[ids] = observations, actions, terminated | truncated
            envs.send(actions, ids)
    print(f"The start is worth {values[0].max():.3f}. The shortest way gives {0.9**5:.3f}.")
    sys.exit(not np.isclose(values[0].max(), 0.9**5))


if __name__ == "__main__":
    main()
