"""Envs that take time: uneven steps and slow resets, real SUMO, RLlib, and faults with no spare.

The contenders of each part take turns, and a ratio is the median over the rounds.
"""

import argparse
import contextlib
import functools
import itertools
import logging
import os
import signal
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from benchmarks.spares.__main__ import schedule, strike
from benchmarks.spares.clients import SIMULATOR, Client, probe
from benchmarks.speed import puffer
from benchmarks.workloads import Uneven, Workload
from envpool_mgr import FAULT_KEY, Command, Pool, ResilientVectorEnv
from tests.support.others import crossing


def rate_of(step, seconds):
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        steps += step()
    return steps / elapsed


def lock_step(envs):
    """A function of some seconds, which gives the real steps in each. An autoreset is none."""
    envs.reset()
    actions, ended = envs.action_space.sample(), 0

    def step():
        nonlocal ended
        _, _, terminated, truncated, _ = envs.step(actions)
        real, ended = envs.num_envs - ended, (terminated | truncated).sum()
        return real

    return functools.partial(rate_of, step)


def first_ready(envs, n):
    envs.async_reset()
    actions, starts = envs.action_space.sample()[:n], np.ones(envs.num_envs, bool)

    def step():
        _, _, terminated, truncated, info = envs.recv(n)
        envs.send(actions, ids := info["env_id"])
        real = (~starts[ids] & ~info.get(f"_{FAULT_KEY}", np.False_)).sum()
        starts[ids] = terminated | truncated
        return real

    return functools.partial(rate_of, step)


def race(contenders, args):
    """The first is the one to compare with."""
    for run in contenders.values():
        run(args.seconds / 2)
    rounds = [[run(args.seconds) for run in contenders.values()] for _ in range(args.rounds)]
    for place, name in enumerate(contenders):
        ratio = statistics.median(rates[place] / rates[0] for rates in rounds)
        rate = statistics.median(rates[place] for rates in rounds)
        print(f"  {name:28}{rate:6.0f} steps a second, {ratio:.2f} times", flush=True)


def ours_and_async(stack, factory, number, standby):
    theirs = stack.enter_context(contextlib.closing(AsyncVectorEnv([factory] * number)))
    plain, ready, traded = (
        stack.enter_context(ResilientVectorEnv(factory, num_envs=number, standby=spare))
        for spare in (0, 0, standby)
    )
    return {
        "AsyncVectorEnv": lock_step(theirs),
        "whole batches": lock_step(plain),
        f"whole batches, standby={standby}": lock_step(traded),
        "recv(2)": first_ready(ready, 2),
    }


def uneven(args):
    print("8 uneven envs")
    with contextlib.ExitStack() as stack:
        contenders = ours_and_async(stack, Uneven, 8, standby=4)
        if args.puffer:
            contenders["PufferLib, the first 2"] = puffer(stack, args.puffer, "uneven", 8, 8, 2)
        race(contenders, args)


def quiet_crossing(parent):
    if os.getpid() != parent:  # AsyncVectorEnv builds one in our own process too
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # SUMO prints its progress
    return crossing()


def sumo(args):
    print("4 envs of sumo-rl")
    with contextlib.ExitStack() as stack:
        factory = functools.partial(quiet_crossing, os.getpid())
        race(ours_and_async(stack, factory, 4, standby=4), args)


def no_spare(args):
    print("A fault every 15 s on 2 envs with no spare server, in a recv(1) loop")
    faults = schedule(120, seed=0)
    ends = itertools.cycle((signal.SIGKILL, signal.SIGSTOP))
    plain = [(at, next(ends), victim) for at, _, victim in faults]
    with ThreadPoolExecutor() as threads:  # they sleep nearly all of the time
        shares = list(threads.map(share_kept, (plain, faults), (1, "auto")))
    print(f"  kills and freezes, step_timeout=1: {shares[0]:.0%} of its calm rate")
    print(f"  half of them hangs, auto: {shares[1]:.0%} of its calm rate")


def share_kept(faults, step_timeout):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend = Command([*SIMULATOR, "{port}", folder], probe=probe)
        pool = stack.enter_context(Pool(backend, size=2, log_dir=folder))
        options = {"num_envs": 2, "pool": pool, "step_timeout": step_timeout}
        envs = ResilientVectorEnv(lambda at: Client(at.port, folder), **options)
        run = first_ready(stack.enter_context(envs), 1)
        calm = [run(seconds) for seconds in (2, 10)][1]
        for at, *fault in faults:
            threading.Timer(at, strike, (folder, *fault)).start()
        return run(120) / calm


def rllib(args):
    from ray.rllib.algorithms.ppo import PPOConfig

    from envpool_mgr_adapters.ray import local_ray
    from envpool_mgr_adapters.rllib import configure

    def sampler(envs):
        config = PPOConfig().env_runners(num_env_runners=0, num_envs_per_env_runner=envs)
        algorithm = configure(config, functools.partial(Workload, seconds=0.02)).build_algo()
        stack.callback(algorithm.stop)
        sample = functools.partial(algorithm.env_runner.sample, num_timesteps=25 * envs)
        return functools.partial(rate_of, lambda: sum(map(len, sample())))

    print("One RLlib runner, with envs of 20 ms a step")
    with local_ray(num_cpus=1), contextlib.ExitStack() as stack:
        race({"1 env": sampler(1), "8 envs": sampler(8)}, args)


def main():
    # `rllib` is last, since AsyncVectorEnv forks.
    parts = {part.__name__: part for part in (uneven, sumo, no_spare, rllib)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--puffer", help="a Python that has PufferLib")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="for each contender's turn")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in [args.only] if args.only else parts:
        parts[name](args)


if __name__ == "__main__":
    main()
