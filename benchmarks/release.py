"""This checkout against a release, in one run. Usage: python -m benchmarks.release [COMMIT]

Each has a process of its own. They take turns, and a figure is the median of the rounds' ratios.
"""

import contextlib
import functools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.speed import ACTION, WARM_UP_SECONDS, rate
from benchmarks.workloads import Hanging, Workload
from envpool_mgr import ResilientEnv, ResilientVectorEnv

ROOT = Path(__file__).parents[1]
ROUNDS, SECONDS = 61, 0.04


def single(stack, factory, action, **options):
    env = stack.enter_context(ResilientEnv(factory, **options))
    env.reset()
    return lambda: rate(lambda: any(env.step(action)[2:4]) and env.reset(), SECONDS)


def vector(stack, factory, action, **options):
    envs, actions = ResilientVectorEnv(factory, num_envs=4, **options), np.stack([action] * 4)
    stack.enter_context(envs).reset()
    return lambda: rate(lambda: envs.step(actions), SECONDS)


def recovery(stack):
    env = stack.enter_context(ResilientEnv(Hanging, step_timeout=0.8, fault_budget=None))
    env.reset()

    def measure():
        time.sleep(WARM_UP_SECONDS)
        started = time.perf_counter() + 0.8
        env.step(ACTION)
        own = env.reset()[1]["own_seconds"]
        return 1 / (time.perf_counter() - started - own)

    return measure


def memory(stack):
    vector(stack, Workload, ACTION)
    ours = psutil.Process()
    return lambda: 1 / sum(p.memory_full_info().uss for p in [ours, *ours.children(recursive=True)])


def workload(**options):
    return functools.partial(Workload, **options)


# Each gives a function that measures one round. More is better.
CASES = {
    "memory of 4 envs": memory,
    "small": lambda s: single(s, Workload, ACTION),
    "small, no isolation": lambda s: single(s, Workload, ACTION, isolation="none"),
    "CartPole, short episodes": lambda s: single(s, "CartPole-v1", 0),
    "small, 4 envs": lambda s: vector(s, Workload, ACTION),
    "small, 4 envs, no isolation": lambda s: vector(s, Workload, ACTION, isolation="none"),
    "CartPole, 4 envs": lambda s: vector(s, "CartPole-v1", 0),
    "image, 4 envs": lambda s: vector(s, workload(size="image"), ACTION),
    "camera, 4 envs": lambda s: vector(s, workload(size="camera"), ACTION),
    "three-key info, 4 envs": lambda s: vector(s, workload(has_info=True), ACTION),
    "20 ms a step, 4 envs": lambda s: vector(s, workload(seconds=0.02), ACTION),
    "recovery from a hang": recovery,
}


def serve():
    """Measures one round of the case that each line names."""
    logging.getLogger("envpool_mgr").addHandler(logging.NullHandler())
    with contextlib.ExitStack() as stack:
        case = measure = None
        for line in sys.stdin:
            if line != case:
                stack.close()
                case, measure = line, CASES[line.strip()](stack)
                time.sleep(WARM_UP_SECONDS)
            print(measure(), flush=True)


def start(folder):
    argv = [sys.executable, "-c", "from benchmarks.release import serve; serve()"]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}  # the working directory comes first
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(argv, cwd=folder, env=env, **pipes)


def ask(contender, case):
    print(case, file=contender.stdin, flush=True)
    return float(contender.stdout.readline())


def main(commit="3a2d876"):
    archive = subprocess.check_output(["git", "archive", commit, "envpool_mgr"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder, ROOT / "envpool_mgr"])
        print(f"Against {commit}. Over 1 is better; the quartiles are in brackets")
        with start(ROOT) as ours, start(folder) as theirs:
            for case in CASES:
                ratios = []
                for number in range(11 if case.startswith("recovery") else ROUNDS):
                    order = [ours, theirs][:: -1 if number % 2 else 1]
                    scores = {contender: ask(contender, case) for contender in order}
                    ratios.append(scores[ours] / scores[theirs])
                low, median, high = statistics.quantiles(ratios)
                print(f"  {case:28} {median:5.2f} ({low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
