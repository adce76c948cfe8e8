"""PPO under seeded schedules of kills, freezes and hangs, on servers that take 5 s to boot.

Each contender first runs undisturbed, which gives its own fault-free rate.
"""

import argparse
import contextlib
import json
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from envpool_mgr._backends.process import Log
from envpool_mgr.extend import Process

CONTENDERS = {
    "defaults": "RLlib, defaults",
    "tuned": "RLlib, tuned",
    "untuned": "envpool-mgr, a spare, no option",
    "bare": "envpool-mgr, no spare, auto",
    "spare": "envpool-mgr, a spare, auto",
    "resume": "envpool-mgr, that and resume",
}
CALM_SECONDS = 25


def schedule(seconds, seed):
    """The time, the signal and the choice of victim for each fault."""
    rng, kinds = (
        random.Random(seed),
        (signal.SIGKILL, signal.SIGUSR1, signal.SIGSTOP, signal.SIGUSR1),
    )
    slots = enumerate(range(0, seconds - 14, 15))
    return [(start + rng.uniform(2, 8), kinds[n % 4], rng.random()) for n, start in slots]


def strike(folder, number, choice):
    in_use = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_well = process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
            if is_well and (folder / f"in-use-{process.pid}").exists() and has_client(process):
                in_use.append(process)
    if in_use:
        victim = sorted(in_use, key=lambda p: p.pid)[int(choice * len(in_use))]
        victim.send_signal(number)
        (folder / f"in-use-{victim.pid}").unlink()
    return bool(in_use)


def has_client(process):
    return any(c.status == psutil.CONN_ESTABLISHED for c in process.net_connections())


def iterations(folder):
    path = folder / "iterations"
    return np.array([json.loads(line) for line in path.open()] if path.exists() else [])


def run(name, seconds, seed):
    """Rows of time, real and false steps learned, and steps made; and how many faults hit."""
    with tempfile.TemporaryDirectory() as where:
        folder = Path(where)
        argv = [sys.executable, "-m", "benchmarks.spares.contender", name, where]
        process = Process(argv, log=Log(folder / "log", 2**24, name, print))
        try:
            deadline = time.monotonic() + 300
            while len(iterations(folder)) < 3:
                if (ending := process.wait(0.2)) or time.monotonic() > deadline:
                    sys.exit(f"{name} did not start: {ending and ending.log_tail}")
            time.sleep(CALM_SECONDS)
            began, hits = time.time(), 0
            for at, number, choice in schedule(seconds, seed):
                time.sleep(max(0, began + at - time.time()))
                hits += strike(folder, number, choice)
            time.sleep(max(0, began + seconds - time.time()))
            return iterations(folder)[2:] - [began, 0, 0, 0], hits
        finally:
            process.stop()


def figures(rows, hits, seconds):
    """Calm steps a second, the share of that kept, faults, steps lost, and false transitions."""
    calm = rows[rows[:, 0] <= 0]
    rate = (calm[-1, 1] - calm[0, 1]) / (calm[-1, 0] - calm[0, 0])
    kept = (rows[-1, 1] - calm[-1, 1]) / (rate * (seconds - calm[-1, 0]))
    lost = (rows[-1, 3] - rows[-1, 1]) - (calm[-1, 3] - calm[-1, 1])
    return rate, kept, hits, lost, rows[-1, 2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=300, help="under faults, for each run")
    parser.add_argument("--schedules", type=int, default=3, help="a figure is their median")
    parser.add_argument("--at-once", type=int, default=1, help="how many runs go side by side")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    args = parser.parse_args()
    print(f"{'':32} calm steps/s  kept  faults  steps lost  false transitions  kept in each")
    with ThreadPoolExecutor(args.at_once) as threads:
        seeds = range(args.schedules)
        runs = {
            n: [threads.submit(run, n, args.seconds, seed) for seed in seeds] for n in args.only
        }
        for name, futures in runs.items():
            each = np.array([figures(*future.result(), args.seconds) for future in futures])
            rate, kept, hits, lost, _ = np.median(each, axis=0)
            row = f"{rate:12.0f} {kept:5.0%} {hits:7.0f} {lost:11.0f} {each[:, 4].max():18.0f} "
            print(f"{CONTENDERS[name]:32} {row}", *(f"{k:.1%}" for k in each[:, 1]), flush=True)


if __name__ == "__main__":
    main()
