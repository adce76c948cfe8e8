"""Trains PPO, and goes on from its checkpoint when it is started again.

However often it is killed, it ends with the weights of a run that never was. train.sbatch runs it
as a Slurm job that may be requeued.
"""

import argparse
import contextlib
import hashlib
import io
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

import envpool_mgr
from envpool_mgr_adapters.sb3 import ResilientVecEnv

NUM_ENVS, STEPS_PER_UPDATE = 2, 128


@contextlib.contextmanager
def open_envs(name):
    with contextlib.ExitStack() as stack:
        factory, pool = name, None
        if name == "sumo":
            sys.path.append(str(Path(__file__).parents[1]))
            from traffic_light import TrafficLight, write_scenario

            from envpool_mgr_adapters.sumo import SumoServer

            scenario = write_scenario(stack.enter_context(tempfile.TemporaryDirectory()))
            pool = stack.enter_context(envpool_mgr.Pool(SumoServer(scenario), size=NUM_ENVS))

            def factory(endpoint):
                return TrafficLight(endpoint, scenario)

        envs = ResilientVecEnv(factory, num_envs=NUM_ENVS, pool=pool, resume=True)
        yield stack.enter_context(contextlib.closing(VecNormalize(VecMonitor(envs))))


def write_checkpoint(path, model, envs):
    model.save(zipped := io.BytesIO())
    checkpoint = {
        "model": zipped.getvalue(),
        "envs": envpool_mgr.save(envs),  # in mid-episode, with the statistics of VecNormalize
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    # The job may be killed while it writes, so the last checkpoint stays until this one is whole.
    with (draft := path.with_suffix(".draft")).open("wb") as file:
        pickle.dump(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read_checkpoint(path, envs):
    checkpoint = pickle.loads(path.read_bytes())
    # This seeds the envs and the generators, so it comes first.
    model = PPO.load(io.BytesIO(checkpoint["model"]), envs, device="cpu", force_reset=False)
    envpool_mgr.restore(envs, checkpoint["envs"])
    np.random.set_state(checkpoint["numpy"])
    torch.set_rng_state(checkpoint["torch"])
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", help="a Gymnasium id, such as HalfCheetah-v5, or sumo")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pickle"))
    args = parser.parse_args()
    torch.set_num_threads(1)  # sums are rounded differently on another number of threads
    with open_envs(args.env) as envs:
        if args.checkpoint.exists():
            model = read_checkpoint(args.checkpoint, envs)
            print(f"Going on from step {model.num_timesteps}")
        else:
            model = PPO("MlpPolicy", envs, n_steps=STEPS_PER_UPDATE, seed=0, device="cpu")
        while model.num_timesteps < args.steps:
            model.learn(NUM_ENVS * STEPS_PER_UPDATE, reset_num_timesteps=False)
            write_checkpoint(args.checkpoint, model, envs)
            print(f"Saved step {model.num_timesteps}")
    print("Weights:", hashlib.sha256(model.policy.parameters_to_vector()).hexdigest())


if __name__ == "__main__":
    main()
