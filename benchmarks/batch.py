"""Cheap envs, several to a process and one to a process, beside the unguarded tools.

Contenders take turns within one run, and each figure is the median of the rounds' ratios.
"""

import argparse
import contextlib
import functools
import itertools
import statistics

import gymnasium as gym

from benchmarks.speed import WARM_UP_SECONDS, judge, puffer, rate
from benchmarks.workloads import OBSERVATIONS, Workload
from envpool_mgr import ResilientBatchEnv, ResilientVectorEnv


def stepping(stack, envs, use=lambda observations: None):
    """A function that steps for so many seconds, and gives the rows a second."""
    stack.callback(envs.close)
    envs.reset(seed=0)
    actions = itertools.cycle([envs.action_space.sample() for _ in range(100)])
    return lambda seconds: envs.num_envs * rate(lambda: use(envs.step(next(actions))[0]), seconds)


def race(contenders, comparisons, args):
    """Each comparison names ours, the contenders whose best is its rival, and a target."""
    for run in contenders.values():  # meanwhile the warm processes do their imports
        run(WARM_UP_SECONDS / len(contenders) / 2)
    rounds = []
    for number in range(args.rounds):
        order = list(contenders)[:: -1 if number % 2 else 1]
        rounds.append({name: contenders[name](args.seconds) for name in order})
    medians = {name: statistics.median(rates[name] for rates in rounds) for name in contenders}
    for name, median in medians.items():
        print(f"  {name:44}{median:12,.0f} steps a second")
    for ours, rivals, target in comparisons:
        theirs = max(rivals, key=medians.get)
        low, ratio, high = statistics.quantiles(rates[ours] / rates[theirs] for rates in rounds)
        verdict = "" if target is None else f"  target {target}: {judge(ratio >= target)}"
        print(f"  {ours} over {theirs}: {ratio:.2f} ({low:.2f} to {high:.2f}){verdict}", flush=True)


def cartpoles(stack, args):
    print("64 CartPoles")
    make = functools.partial(gym.make_vec, "CartPole-v1")
    contenders = {
        "AsyncVectorEnv": stepping(stack, make(64, "async")),
        "SyncVectorEnv": stepping(stack, make(64, "sync")),
        "2 batches": stepping(stack, ResilientBatchEnv(lambda: make(32, "sync"), num_batches=2)),
        "the batched CartPole, guarded": stepping(stack, ResilientBatchEnv(lambda: make(64))),
    }
    comparisons = [("2 batches", ["AsyncVectorEnv"], 10), ("2 batches", ["SyncVectorEnv"], None)]
    if args.puffer:
        theirs = {
            f"PufferLib, {workers} workers, {batch} at once": puffer(
                stack, args.puffer, "CartPole-v1", 64, workers, batch
            )
            for workers, batch in ((1, 64), (2, 64), (2, 32))
        }
        contenders |= theirs
        comparisons += [("2 batches", theirs, 0.7), ("the batched CartPole, guarded", theirs, None)]
    race(contenders, comparisons, args)


def rows(stack, args):
    print("4,096 rows of Gymnasium's batched CartPole")
    make = functools.partial(gym.make_vec, "CartPole-v1", 4096)
    contenders = {
        "bare": stepping(stack, make()),
        "guarded": stepping(stack, ResilientBatchEnv(make)),
    }
    race(contenders, [("guarded", ["bare"], 0.6)], args)


def four(size, stack, args):
    print(f"ResilientVectorEnv, 4 envs that do no work: {size}")
    factory = functools.partial(Workload, size)
    kinds = {"AsyncVectorEnv": gym.vector.AsyncVectorEnv, "ours": ResilientVectorEnv}
    both = {name: kind([factory] * 4) for name, kind in kinds.items()}
    contenders = {name: stepping(stack, envs) for name, envs in both.items()}
    comparisons = [("ours", ["AsyncVectorEnv"], 2 if size == "camera" else 3)]
    if size == "camera":  # shared frames cost their reader something, and a copy does not
        for name, envs in both.items():
            contenders[f"{name}, read"] = stepping(stack, envs, lambda seen: seen["rgb"].max())
        comparisons.append(("ours, read", ["AsyncVectorEnv, read"], None))
    race(contenders, comparisons, args)


def main():
    parts = {"cartpoles": cartpoles, "rows": rows}
    parts |= {size: functools.partial(four, size) for size in OBSERVATIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+")
    parser.add_argument("--puffer", help="a Python that has PufferLib")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.15, help="for each contender's turn")
    args = parser.parse_args()
    for name in args.only or parts:
        with contextlib.ExitStack() as stack:
            parts[name](stack, args)


if __name__ == "__main__":
    main()
