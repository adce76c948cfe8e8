"""Trains RLlib's PPO until it is ended. Usage: contender SIMULATOR CONTENDER SEED FOLDER

The file `iterations` gets the steps that have reached the learner, and `episodes` gets what the
envs themselves saw.
"""

import sys
from pathlib import Path

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.tune import register_env

from benchmarks.real.envs import SIMULATORS
from benchmarks.real.logs import EpisodeLog, note
from envpool_mgr_adapters.ray import local_ray
from envpool_mgr_adapters.rllib import configure


class Counter(ConnectorV2):
    steps = 0

    def __call__(self, *, batch, episodes, **kwargs):
        Counter.steps += sum(len(episode) - 1 for episode in episodes)  # PPO has added one to each
        return batch


def main(name, contender, seed, folder):
    simulator = SIMULATORS[name]

    def make_env(env_config):
        env = simulator.make(has_timeout=contender == "alone")
        return EpisodeLog(env, Path(folder, "episodes"), env_config.worker_index)

    config = (
        PPOConfig()
        .env_runners(num_env_runners=2)
        .training(train_batch_size_per_learner=simulator.batch, minibatch_size=simulator.batch // 2)
        .training(num_epochs=6, lr=simulator.lr, gamma=0.95, lambda_=0.9, use_kl_loss=False)
        .learners(learner_connector=lambda *_: Counter())
        .rl_module(model_config={"fcnet_hiddens": [64]})
        .debugging(seed=int(seed))
        .environment(disable_env_checking=True)
    )
    with local_ray(num_cpus=3):
        if contender == "guarded":
            configure(config, make_env)
        else:
            register_env(name, make_env)
            config.environment(name)
        if contender == "alone":
            config.env_runners(sample_timeout_s=simulator.sample_timeout)
            config.fault_tolerance(
                restart_failed_sub_environments=True, delay_between_env_runner_restarts_s=0
            )
        algorithm = config.build_algo()
        for _ in range(100_000):
            algorithm.train()
            note(Path(folder, "iterations"), Counter.steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
