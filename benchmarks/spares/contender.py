"""Trains until it is ended, and notes each iteration. Usage: contender NAME FOLDER"""

import contextlib
import json
import sys
import time
from pathlib import Path

import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.tune import register_env

from benchmarks.spares.clients import SIMULATOR, Client, Launcher, probe
from envpool_mgr import Command, Pool
from envpool_mgr_adapters.ray import local_ray
from envpool_mgr_adapters.rllib import configure

RUNNERS = 2
DEADLINE = 1.0


class Counter(ConnectorV2):
    """Counts the real and the false transitions that reach the learner."""

    real = false = 0

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:  # PPO has added one masked step to each
            changed = np.diff(episode.get_observations()[:-1, 0]) != 0
            Counter.real += int(changed.sum())
            Counter.false += int((~changed).sum())
        return batch


def main(name, folder):
    config = (
        PPOConfig()
        .env_runners(num_env_runners=RUNNERS)
        .training(train_batch_size_per_learner=200, minibatch_size=100, num_epochs=1)
        .training(learner_connector=lambda *_: Counter())
        .rl_module(model_config={"fcnet_hiddens": [16]})
    )
    with local_ray(num_cpus=RUNNERS + 1), contextlib.ExitStack() as stack:
        if name in ("defaults", "tuned"):
            timeout = DEADLINE if name == "tuned" else None
            register_env("own", lambda _: Launcher(folder, timeout))
            config.environment("own", disable_env_checking=name == "tuned")
            if name == "tuned":
                config.fault_tolerance(
                    restart_failed_sub_environments=True, delay_between_env_runner_restarts_s=0
                )
        else:
            backend = Command([*SIMULATOR, "{port}", folder], probe=probe)
            pool = stack.enter_context(Pool(backend, size=RUNNERS + (name != "bare")))
            options = {
                "step_timeout": None if name == "untuned" else "auto",
                "resume": name == "resume",
            }
            configure(config, lambda at: Client(at.port, folder), pool=pool, **options)
        algorithm = config.build_algo()
        for _ in range(10_000):
            algorithm.train()
            row = [time.time(), Counter.real, Counter.false, Path(folder, "steps").stat().st_size]
            with Path(folder, "iterations").open("a") as file:
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
