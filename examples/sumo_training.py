"""Trains PPO to run a traffic light in real SUMO, while SUMO is killed and frozen.

Run it with `make sumo-demo`. It exits with 1 unless the return has risen.
"""

import argparse
import logging
import sys
import tempfile
import warnings

from ray.rllib.algorithms.ppo import PPOConfig
from traffic_light import TrafficLight, write_scenario

from envpool_mgr import Pool
from envpool_mgr.testing import FaultInjector
from envpool_mgr_adapters.ray import local_ray
from envpool_mgr_adapters.rllib import configure
from envpool_mgr_adapters.sumo import SumoServer


def train(pool, scenario, iterations):
    config = (
        PPOConfig()
        .env_runners(num_env_runners=2)
        .training(
            train_batch_size_per_learner=1000,
            minibatch_size=125,
            num_epochs=8,
            lr=1e-3,
            gamma=0.9,
            lambda_=0.9,
        )
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .debugging(seed=0, log_level="ERROR")
        .reporting(metrics_num_episodes_for_smoothing=30)
    )
    configure(
        config,
        lambda endpoint: TrafficLight(endpoint, scenario),
        pool=pool,
        step_timeout="auto",
        tick="time",
    )
    algorithm = config.build_algo()
    returns, injector = [], FaultInjector(pool, seed=0)
    for iteration in range(1, iterations + 1):
        if iteration % 2 == 0:  # by the clock, faults would outrun the repairs on a busy machine
            injector.inject("freeze" if len(injector.injected) % 2 else "kill")
        result = algorithm.train()
        ours = result["env_runners"]["envpool"]
        returns.append(ours["episode_return_mean"])
        print(f"{iteration:3}: return {returns[-1]:6.1f}, {ours['faults']:.0f} episodes cut")
    algorithm.stop()

    status, kinds = pool.status(), [injection.kind for injection in injector.injected]
    episodes = status.counts.episodes
    print(
        f"\nReturn:          {returns[0]:.1f} -> {returns[-1]:.1f} in {iterations} iterations\n"
        f"Steps:           {status.counts.steps}\n"
        f"Faults injected: {kinds.count('kill')} kills, {kinds.count('freeze')} freezes\n"
        f"Episodes cut:    {episodes['fault']} of {sum(episodes.values())}\n"
        f"Runner restarts: {result['fault_tolerance']['num_remote_worker_restarts']}\n"
        f"Uptime:          {status.uptime:.1%}"
    )
    return returns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=20)
    iterations = parser.parse_args().iterations
    warnings.simplefilter("ignore")
    logging.getLogger("ray").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        scenario = write_scenario(folder)
        with (
            Pool(SumoServer(scenario), size=3, name="sumo") as pool,
            local_ray(num_cpus=3, log_to_driver=False, logging_level="ERROR"),
        ):
            returns = train(pool, scenario, iterations)
    if returns[-1] <= returns[0]:
        sys.exit("The return has not risen.")


if __name__ == "__main__":
    main()
