"""PufferLib on the uneven workload, in a venv of its own.

For each line that it reads, it runs for so many seconds, and prints its steps a second.
"""

import sys
import time

import numpy as np
import pufferlib.emulation
import pufferlib.vector

from benchmarks.workloads import Uneven


def make(**_):
    return pufferlib.emulation.GymnasiumPufferEnv(env=Uneven())


if __name__ == "__main__":
    sizes = {"num_envs": 8, "num_workers": 8, "batch_size": 2}
    envs = pufferlib.vector.make(
        make, backend=pufferlib.vector.Multiprocessing, overwork=True, zero_copy=False, **sizes
    )
    envs.async_reset(0)
    for line in sys.stdin:
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < float(line):
            steps += envs.recv()[1].sum()
            envs.send(np.zeros((2, 2), np.float32))
        print(steps / elapsed, flush=True)
    envs.close()
