"""PufferLib, in a venv of its own. Usage: python -m benchmarks.puffer ENV ENVS WORKERS BATCH

For each line that it reads, it runs for so many seconds, and prints its steps a second.
"""

import sys
import time

import gymnasium as gym
import numpy as np
import pufferlib.emulation
import pufferlib.vector

from benchmarks.workloads import Uneven


def make(**_):
    env = Uneven() if sys.argv[1] == "uneven" else gym.make(sys.argv[1])
    return pufferlib.emulation.GymnasiumPufferEnv(env=env)


if __name__ == "__main__":
    number, workers, batch = map(int, sys.argv[2:])
    sizes = {"num_envs": number, "num_workers": workers, "batch_size": batch}
    envs = pufferlib.vector.make(
        make, backend=pufferlib.vector.Multiprocessing, overwork=True, zero_copy=False, **sizes
    )
    actions = [np.array(envs.action_space.sample()) for _ in range(100)]
    envs.async_reset(0)
    for line in sys.stdin:
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < float(line):
            rewards = envs.recv()[1]
            steps += rewards.sum() if sys.argv[1] == "uneven" else batch
            envs.send(actions[int(steps) // batch % 100])
        print(steps / elapsed, flush=True)
    envs.close()
