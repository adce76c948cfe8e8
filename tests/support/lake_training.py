"""A user's script, which needs only the base install and gives no option.

Q-learning on a frozen lake, while a server and an env's process get each kind of fault
that the command line names. It fails unless it has learned the shortest way across.
"""

import os
import signal
import sys

import gymnasium as gym
import numpy as np

from envpool_mgr import GrpcEnv, GrpcServer, Pool, ResilientVectorEnv
from envpool_mgr.testing import FaultInjector


def lake():
    return gym.make("FrozenLake-v1", is_slippery=False)


class Client(GrpcEnv):
    def __init__(self, endpoint):
        super().__init__(endpoint)
        self.server_port, self.process_id = endpoint.port, os.getpid()


def hit(pool, envs, kind):
    """The first env's server, and the second env's own process."""
    port, process = envs.get_attr("server_port")[0], envs.get_attr("process_id")[1]
    [slot] = (s.slot for s in pool.status().slots if s.endpoint and s.endpoint.port == port)
    FaultInjector(pool).inject(kind, slot)
    os.kill(process, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)


def train(pool, envs, kinds):
    values, rng = np.ones((16, 4)), np.random.default_rng(0)  # optimism makes it explore
    seen, starts, faults = envs.reset(seed=0)[0], np.zeros(2, bool), []
    for step in range(1000):
        is_hit = kinds and step >= 50 * (len(faults) + 1) and not starts.any()
        if is_hit:
            hit(pool, envs, kinds.pop(0))
        actions = (values[seen] + rng.normal(0, 0.01, (2, 4))).argmax(axis=1)
        after, rewards, terminated, truncated, info = envs.step(actions)
        is_invented = info.get("_envpool_fault", False) & truncated
        if is_hit:
            assert is_invented.all(), info
            faults.append([fault.kind for fault in envs.last_faults])
        is_real = ~starts & ~is_invented
        targets = rewards + 0.9 * values[after].max(axis=1) * ~terminated
        values[seen[is_real], actions[is_real]] = targets[is_real]
        seen, starts = after, terminated | truncated
    assert np.isclose(values[0].max(), 0.9**5), values[0]
    print("learned through", faults)


if __name__ == "__main__":
    with (
        Pool(GrpcServer("lake_training:lake"), size=3) as pool,
        ResilientVectorEnv(Client, pool=pool, num_envs=2) as envs,
    ):
        train(pool, envs, sys.argv[1:])
