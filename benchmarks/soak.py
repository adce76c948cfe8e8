"""Thousands of mixed faults over several processes: is each survived, and does anything grow?

Run it with `make soak`. The servers are stand-ins that count the steps they are sent, so a lost,
repeated or misrouted step shows. Half of the holders resume, and meet further faults in
their replays. The holders change their envs in four ways, and each step shows whether all of that
is there. Exits with 1 unless all faults are survived, no step is wrong and nothing grows.
"""

import argparse
import fcntl
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from envpool_mgr import FAULT_KEY, Pool, ResilientEnv
from tests.support import envs, stub

# What is done, and the kinds of fault that may come of it.
FAULTS = {
    "server killed": {"crash", "disconnect"},
    "server frozen": {"timeout"},
    "server's work hangs": {"timeout"},
    "client segfaults": {"crash"},
    "client holds the GIL": {"timeout"},
    "connection drops": {"disconnect"},
    "frame repeats": {"stalled"},
    "NaN": {"bad_data"},
}
HOLDERS = 4
ROUNDS = 10
ALLOWED_GROWTH = {"memory, MB": 10, "threads": 0, "descriptors": 0, "processes": 0}


class Victim(stub.Client):
    """Its action is a file, whose next line names the fault to cause."""

    def __init__(self, endpoint, folder):
        super().__init__(endpoint)
        self.folder, self.level, self.stage, self.weights, self.map = folder, 0, 0, {}, None
        # Raises, and so ends the soak, if another client has this server.
        self.lock = Path(folder, f"lock-{endpoint.port}").open("w")  # noqa: SIM115
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def reset(self, **kwargs):
        observation, _ = super().reset(**kwargs)
        self.server, self.frame = int(observation[0]), 0
        return observation, {}

    def next_stage(self):
        self.stage += 1

    def set_weight(self, name, weight):
        self.weights[name] = weight

    def set_map(self, name):
        self.ask("ping")
        self.map = name

    def action_masks(self):
        return self.ask("ping")[1] >= 0

    def step(self, action):
        if action:
            action, _, rest = (plan := Path(action)).read_text().partition("\n")
            plan.write_text(rest)
        match action:
            case "server killed":
                os.kill(self.server, signal.SIGKILL)
                self.sock.recv(1)
            case "server frozen":
                os.kill(self.server, signal.SIGSTOP)
                self.sock.recv(1)
            case "server's work hangs":
                Path(self.folder, f"hang-{self.server}").touch()
            case "client segfaults":
                envs.segfault()
            case "client holds the GIL":
                envs.hang_with_gil()
            case "connection drops":
                raise ConnectionResetError("dropped")
        observation, *rest, _ = super().step(0)
        self.frame += action != "frame repeats"
        settings = {name: getattr(self, name) for name in ("level", "stage", "weights", "map")}
        info = {"frame": self.frame, "settings": settings}
        return observation * (np.nan if action == "NaN" else 1), *rest, info


def change(env, settings, rng):
    """Changes the env, and our own record of how it must be."""
    number = rng.randrange(5)
    match rng.randrange(5):
        case 0:
            env.unwrapped.level = settings["level"] = number
        case 1:
            env.get_wrapper_attr("next_stage")()
            settings["stage"] += 1
        case 2:
            env.unwrapped.set_weight(name := rng.choice("ab"), number)
            settings["weights"][name] = number
        case 3:
            env.unwrapped.set_map(f"town {number}")
            settings["map"] = f"town {number}"
        case 4:
            env.unwrapped.action_masks()


def episode(env, folder, plans, counts, settings, rng):
    """Plays one episode. `plans` has the faults for each try of a step, by its number."""
    change(env, settings, rng)
    last, _ = env.reset()
    for step in range(1, 6):
        if step == 2:
            change(env, settings, rng)
        action, known = 0, env.last_fault
        if step in plans:
            (action := Path(folder, f"plan-{os.getpid()}-{step}")).write_text(
                "\n".join(plans[step])
            )
        observation, reward, terminated, truncated, info = env.step(str(action) if action else 0)
        fault = env.last_fault if env.last_fault is not known else None
        if provoked := plans.get(step, [""])[0]:
            counts["injected"] += 1
            counts["survived"] += fault is not None and fault.kind in FAULTS[provoked]
        elif fault is not None:
            counts["unprovoked time-outs"] += 1
            counts["wrong steps"] += fault.kind != "timeout"
        if FAULT_KEY in info:
            right = np.array_equal(observation, last) and (reward, terminated) == (0, False)
            counts["wrong steps"] += not (right and truncated) or fault.resumed
            return
        counts.update({"steps": 1, "resumed": fault is not None})
        is_in_place = observation[0] == last[0] if fault is None else fault.resumed
        counts["wrong steps"] += not is_in_place or observation[1] != step
        counts["wrong settings"] += info["settings"] != settings
        last = observation


def holder(pool, folder, seed, pipe):
    logging.disable()
    rng, counts, resumes = random.Random(seed), Counter(), seed % 2 == 1
    settings = {"level": 0, "stage": 0, "weights": {}, "map": None}
    with ResilientEnv(
        lambda endpoint: Victim(endpoint, folder),
        pool=pool,
        step_timeout=0.5,
        reset_timeout=1,
        acquire_timeout=120,
        tick="frame",
        fault_budget=None,
        resume=resumes,
        resume_key=lambda observation, info: observation[1:],  # the first is its server
    ) as env:
        while (target := pipe.recv()) is not None:
            while counts["injected"] < target:
                plans = {rng.randint(2, 5): [rng.choice(list(FAULTS))]}
                if resumes and rng.random() < 0.3:
                    plans[1] = ["", rng.choice(list(FAULTS))]
                    counts["faults in a replay"] += 1
                episode(env, folder, plans, counts, settings, rng)
                episode(env, folder, {}, counts, settings, rng)
            pipe.send(counts)


def footprint(pool, holders):
    """The least of several looks, since probes come and go. Warm processes get time to start."""
    pool.wait_ready(120)
    lasting = [psutil.Process(), *(psutil.Process(holder.pid) for holder in holders)]
    looks = []
    for _ in range(60):
        time.sleep(0.05)
        looks.append(
            {
                "memory, MB": round(sum(p.memory_info().rss for p in lasting) / 1e6),
                "threads": sum(p.num_threads() for p in lasting),
                "descriptors": sum(p.num_fds() for p in lasting),
                "processes": len(lasting[0].children(recursive=True)),
            }
        )
    return {name: min(look[name] for look in looks[-20:]) for name in looks[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=2000)
    per_round = -(-parser.parse_args().faults // (HOLDERS * ROUNDS))
    logging.disable()
    context, started = multiprocessing.get_context("spawn"), time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        Pool(stub.backend(folder), size=HOLDERS + 2, log_dir=folder, max_backoff=1) as pool,
    ):
        pipes, holders, sizes = [], [], []
        for seed in range(HOLDERS):
            ours, theirs = context.Pipe()
            process = context.Process(target=holder, args=(pool, folder, seed, theirs), daemon=True)
            process.start()
            theirs.close()
            pipes.append(ours)
            holders.append(process)
        for number in range(1, ROUNDS + 1):
            for pipe in pipes:
                pipe.send(number * per_round)
            if not all(pipe.poll(120 + 10 * per_round) for pipe in pipes):
                sys.exit("A holder hangs.")
            counts = sum((pipe.recv() for pipe in pipes), Counter())
            sizes.append(footprint(pool, holders))
            print(f"{counts['injected']:5} faults: {sizes[-1]}", flush=True)
        for pipe, process in zip(pipes, holders, strict=True):
            pipe.send(None)
            process.join(30)
        restarts = pool.status().restarts

    print(f"\n{time.monotonic() - started:.0f} s, {HOLDERS} holders, {restarts} server restarts")
    for name, number in {
        "wrong steps": 0,
        "wrong settings": 0,
        "unprovoked time-outs": 0,
        **counts,
    }.items():
        print(f"{name:22}{number}")
    for name in ALLOWED_GROWTH:
        print(f"{name:22}{sizes[0][name]} -> {sizes[-1][name]}")
    grown = any(sizes[-1][name] - sizes[0][name] > most for name, most in ALLOWED_GROWTH.items())
    wrong = counts["wrong steps"] + counts["wrong settings"]
    sys.exit(bool(grown or wrong or counts["survived"] != counts["injected"]))


if __name__ == "__main__":
    main()
