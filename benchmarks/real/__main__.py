"""RLlib's PPO on SUMO, a browser and a game, whose processes are killed and frozen as it trains."""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.real.chart import draw
from benchmarks.real.envs import SIMULATORS
from benchmarks.real.logs import figures, read
from envpool_mgr._backends.process import Log
from envpool_mgr.extend import Process

CONTENDERS = {
    "undisturbed": "No faults",
    "alone": "Faults, RLlib tuned",
    "guarded": "Faults, envpool-mgr",
}
FAULT_EVERY = 15


def schedule(seconds, seed):
    """The time, the signal and the choice of victim for each fault."""
    rng, kinds = random.Random(seed), (signal.SIGKILL, signal.SIGSTOP)
    starts = enumerate(range(0, seconds - FAULT_EVERY + 1, FAULT_EVERY))
    return [(start + rng.uniform(2, 8), kinds[n % 2], rng.random()) for n, start in starts]


def simulators_in_use(program):
    """Leaves out a simulator's own helpers, frozen ones, and those outside Ray's runners."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if (
                process.name() == program != process.parent().name()
                and process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
                and any(parent.name() == "raylet" for parent in process.parents())
            ):
                found.append(process)
    return sorted(found, key=lambda process: process.pid)


def strike(program, number, choice):
    """Waits a little for a victim, since SUMO starts anew for each episode."""
    for _ in range(20):
        with contextlib.suppress(psutil.Error, IndexError):
            victims = simulators_in_use(program)
            victims[int(choice * len(victims))].send_signal(number)
            return True
        time.sleep(0.1)
    return False


def run(name, contender, seed, seconds, folder):
    """The figures of one run. Its time begins when the first iteration has ended."""
    argv = [sys.executable, "-m", "benchmarks.real.contender", name, contender, str(seed), folder]
    scratch = tempfile.TemporaryDirectory()  # a browser that is killed leaves its profile
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    variables = {**os.environ, "PYTHONPATH": path, "TMPDIR": scratch.name}
    log = Log(folder / "log", 2**24, name, print)
    process = Process(list(map(str, argv)), log=log, cwd=str(folder), env=variables)
    try:
        deadline = time.monotonic() + 300
        while not read(folder / "iterations"):
            if (ending := process.wait(0.05)) or time.monotonic() > deadline:
                sys.exit(f"{contender} did not start on {name}: {ending and ending.log_tail}")
        began, faults = time.time(), 0
        for at, number, choice in schedule(seconds, seed) * (contender != "undisturbed"):
            time.sleep(max(0, began + at - time.time()))
            faults += strike(SIMULATORS[name].program, number, choice)
        ending = process.wait(max(0, began + seconds - time.time()))
    finally:
        process.stop()
        scratch.cleanup()
    return {**figures(folder, began, seconds), "faults": faults, "crashed": ending is not None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=90, help="of training, for each run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=SIMULATORS, default=list(SIMULATORS))
    parser.add_argument(
        "--logs", type=Path, help="keeps each run here, and repeats no finished one"
    )
    parser.add_argument("--chart", help="a PNG file to draw")
    args = parser.parse_args()
    results = {SIMULATORS[name].title: {t: [] for t in CONTENDERS.values()} for name in args.only}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            for seed in range(args.seeds):
                for contender, title in CONTENDERS.items():
                    label = f"{name}-{contender}-{seed}"
                    done = Path(args.logs or scratch, f"{label}-{args.seconds}s.json").absolute()
                    if not done.exists():
                        done.parent.mkdir(parents=True, exist_ok=True)
                        folder = Path(tempfile.mkdtemp(prefix=f"{label}-", dir=done.parent))
                        done.write_text(
                            json.dumps(run(name, contender, seed, args.seconds, folder))
                        )
                    print(label, done.read_text(), flush=True)
                    results[SIMULATORS[name].title][title].append(json.loads(done.read_text()))
    for simulator, contenders in results.items():
        calm = contenders[CONTENDERS["undisturbed"]]
        for title, runs in contenders.items():
            for each, undisturbed in zip(runs, calm, strict=True):
                each["kept"] = each["steps"] / undisturbed["steps"]
            spreads = (
                f"{key} {np.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
                for key in ("return", "kept", "lost", "faults")
                for values in [[each[key] for each in runs]]
            )
            print(f"{simulator:22} {title:20}", *spreads, sep="  ")
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
