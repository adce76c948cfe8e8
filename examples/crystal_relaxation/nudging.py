"""Trains PPO to nudge an atom back to its site, while crystal and rubric servers are killed.

The env leases a crystal server and is scored by the pooled rubric. Losing either truncates the
episode. It exits with 1 unless the return has risen.
"""

import argparse
import json
import logging
import sys
import urllib.request
import warnings

import gymnasium as gym
import numpy as np
from crystal_services import FCC, cif_of, crystal_pool, rubric_pool

from envpool_mgr import BlockingServicePool
from envpool_mgr.testing import FaultInjector
from envpool_mgr_adapters.ray import local_ray


class Nudging(gym.Env):
    """Observes how far one copper atom is from its site, in twentieths of the cell."""

    observation_space = gym.spaces.Box(-3, 3, (3,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (3,), np.float32)

    def __init__(self, endpoint, rubric):
        self.url, self.rubric = f"{endpoint.url}/relax", BlockingServicePool(rubric, timeout=2)
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.offset = np.zeros(3, np.float32)
        self.least_energy = self.measure()["energy_per_atom"]

    def measure(self):
        cif = cif_of("Cu", 3.59, [self.offset / 20, *FCC[1:]])
        with self.opener.open(self.url, json.dumps({"cif": cif, "steps": 0}).encode()) as reply:
            return json.load(reply)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset, self.steps = self.np_random.uniform(-2, 2, 3).astype(np.float32), 0
        return self.offset, {}

    def step(self, action):
        self.offset, self.steps = np.clip(self.offset + action, -3, 3), self.steps + 1
        result = self.measure()
        job = {"is_right_structure": True, "max_force": result["max_force"]}
        job["excess_energy"] = result["energy_per_atom"] - self.least_energy
        # Not marked idempotent, so that a lost rubric shows as a cut episode. Mark yours.
        reward = self.rubric.post("/score", json=job).json()["score"]
        return self.offset, reward, False, self.steps == 8, {}

    def close(self):
        self.rubric.close()


def train(crystals, rubric, iterations):
    from ray.rllib.algorithms.ppo import PPOConfig

    from envpool_mgr_adapters.rllib import configure

    config = (
        PPOConfig()
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=400, minibatch_size=100, num_epochs=10)
        .training(lr=3e-3, gamma=0.5)
        .rl_module(model_config={"fcnet_hiddens": [32]})
        .reporting(metrics_num_episodes_for_smoothing=50)
        .debugging(seed=0, log_level="ERROR")
    )
    configure(config, lambda at: Nudging(at, rubric), pool=crystals, step_timeout="auto")
    algorithm, returns = config.build_algo(), []
    with (
        FaultInjector(crystals, interval=10, kinds=["kill"], seed=0) as first,
        FaultInjector(rubric, interval=10, kinds=["freeze", "kill"], seed=1) as second,
    ):
        for iteration in range(1, iterations + 1):
            ours = algorithm.train()["env_runners"]["envpool"]
            returns.append(ours["episode_return_mean"])
            print(f"{iteration:3}: return {returns[-1]:.2f}, {ours['faults']:.0f} episodes cut")
    algorithm.stop()
    print(f"Faults: {len(first.injected)} of crystal servers, {len(second.injected)} of the rubric")
    return returns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=8)
    iterations = parser.parse_args().iterations
    warnings.simplefilter("ignore")
    logging.getLogger("ray").setLevel(logging.ERROR)
    with (
        crystal_pool(capacity=1) as crystals,
        rubric_pool() as rubric,
        local_ray(num_cpus=2, log_to_driver=False, logging_level="ERROR"),
    ):
        returns = train(crystals, rubric, iterations)
    if returns[-1] <= returns[0]:
        sys.exit("The return has not risen.")


if __name__ == "__main__":
    main()
