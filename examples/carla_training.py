"""Trains DQN to keep its lane in CARLA.

With addresses it attaches to servers that you run. Otherwise it launches CARLA from CARLA_ROOT, or
without that the stand-in, and kills and freezes the servers as it goes.
"""

import argparse
import contextlib
import logging
import os
import tempfile
import warnings

from lane_keeping import LaneKeeping
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.connectors.env_to_module import FlattenObservations

from envpool_mgr import Attached, Pool
from envpool_mgr.testing import FaultInjector
from envpool_mgr_adapters.carla import CarlaProbe, CarlaServer, standin
from envpool_mgr_adapters.ray import local_ray
from envpool_mgr_adapters.rllib import configure


def train(pool, iterations, injector, **timeouts):
    config = (
        DQNConfig()
        # RLlib's stock models take no Dict.
        .env_runners(env_to_module_connector=lambda *_: FlattenObservations())
        .env_runners(num_env_runners=1, rollout_fragment_length=8)
        .training(
            lr=1e-3,
            gamma=0.95,
            n_step=3,
            epsilon=[(0, 1.0), (6000, 0.05)],
            train_batch_size_per_learner=64,
            num_steps_sampled_before_learning_starts=500,
        )
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .reporting(metrics_num_episodes_for_smoothing=15)
        .debugging(seed=0, log_level="ERROR")
    )
    algorithm = configure(config, LaneKeeping, pool=pool, **timeouts).build_algo()
    for iteration in range(1, iterations + 1):
        if injector and iteration % 3 == 0:
            injector.inject("freeze" if len(injector.injected) % 2 else "kill")
        ours = algorithm.train()["env_runners"]["envpool"]
        mean = ours.get("episode_return_mean", float("nan"))
        print(f"{iteration:3}: return {mean:6.1f}, {ours['faults']:.0f} episodes cut")
    algorithm.stop()
    status = pool.status()
    print(f"\n{status.counts.steps} steps, {status.restarts} restarts, uptime {status.uptime:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("addresses", nargs="*", metavar="HOST:PORT")
    parser.add_argument("--iterations", type=int, default=12)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("ray").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        timeouts = {}
        if args.addresses:
            pool = stack.enter_context(Pool(Attached(args.addresses, probe=CarlaProbe())))
        elif "CARLA_ROOT" in os.environ:
            pool = stack.enter_context(Pool(CarlaServer(), size=2))
        else:
            print("CARLA_ROOT is not set, so this runs on the stand-in, which is not CARLA.")
            root = standin.install(stack.enter_context(tempfile.TemporaryDirectory()))
            pool = stack.enter_context(Pool(CarlaServer(root, allow_root=True), size=2))
            timeouts = {"step_timeout": "auto"}
        stack.enter_context(local_ray(num_cpus=2, log_to_driver=False, logging_level="ERROR"))
        injector = None if args.addresses else FaultInjector(pool, seed=0)
        train(pool, args.iterations, injector, **timeouts)


if __name__ == "__main__":
    main()
