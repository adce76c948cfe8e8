"""The driver for the partition. It prints what it sees, and waits for the test's files."""

from pathlib import Path

import gymnasium as gym
import ray

from envpool_mgr import GrpcEnv, GrpcServer, ResilientEnv
from envpool_mgr_adapters.ray import RayPool
from tests.adapters.cluster.conftest import node_of_coordinator
from tests.adapters.cluster.ray_nodes import HEAD
from tests.support import until

BACKEND = GrpcServer("MountainCar-v0")  # its episodes last 200 steps


def place_coordinators():
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    for detached in (False, True) * 4:
        pool = RayPool(BACKEND, resources={"absent": 1}, detached=detached)
        yield addresses[node_of_coordinator(pool)]
        pool.shutdown()


def step_beside(env, bare):
    for action in (0, 1, 2) * 10:
        (seen, *rest), (expected, *expected_rest) = env.step(action), bare.step(action)
        assert (list(seen), rest) == (list(expected), expected_rest)


def survive_a_partition(pool, env):
    pool.wait_ready(200)
    bare, started_at = gym.make("MountainCar-v0"), pool.status().started_at
    assert list(env.reset(seed=0)[0]) == list(bare.reset(seed=0)[0])
    step_beside(env, bare)

    [held] = (slot for slot in pool.status().slots if slot.holders)
    print("DRIVER", held.endpoint.host, held.pid)
    until(Path("is cut off").exists)
    step_beside(env, bare)
    until(lambda: pool.status().counts.resumes["resumed"] >= 1)

    pool.wait_ready(400)  # Ray takes a minute to declare a silent node dead
    print("DRIVER", *(slot.endpoint.host for slot in pool.status().slots))
    until(Path("is mended").exists, timeout=300)
    step_beside(env, bare)
    assert (pool.status().started_at, pool.status().ready) == (started_at, 2)


if __name__ == "__main__":
    ray.init(address=f"{HEAD}:6379", log_to_driver=False)
    print("DRIVER", *place_coordinators())
    with (
        RayPool(BACKEND, size=2, resources={"sim": 1}) as pool,
        ResilientEnv(GrpcEnv, pool=pool, resume=True) as env,
    ):
        survive_a_partition(pool, env)
