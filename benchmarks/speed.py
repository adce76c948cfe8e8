"""The guard against the unguarded tools, with its deadlines, checks and metrics on.

Contenders take turns within one run, and each figure is the median of the rounds' ratios.
"""

import argparse
import contextlib
import functools
import logging
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil
from gymnasium.vector import AsyncVectorEnv

from benchmarks.workloads import OBSERVATIONS, Hanging, Workload
from envpool_mgr import Command, Pool, ResilientEnv, ResilientVectorEnv, TcpProbe

ACTION = np.zeros(2, np.float32)
# Time for a warm process to do its imports, also on a slow machine.
WARM_UP_SECONDS = 2.5


def rate(step, seconds):
    steps, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        step()
        steps += 1
    return steps / elapsed


def race(name, ours, theirs, args, target=None):
    rate(ours, 0.5), rate(theirs, 0.2)  # meanwhile the warm process does its imports
    rounds = []
    for number in range(args.rounds):
        order = [ours, theirs][:: -1 if number % 2 else 1]
        rates = {step: rate(step, args.seconds) for step in order}
        rounds.append((rates[ours] / rates[theirs], rates[ours], rates[theirs]))
    ratio, our_rate, their_rate = map(statistics.median, zip(*rounds, strict=True))
    verdict = "" if target is None else f"  target {target}: {judge(ratio >= target)}"
    print(f"  {name:28} {ratio:5.2f} times ({our_rate:6.0f} and {their_rate:6.0f} a s){verdict}")


def judge(is_met):
    return "met" if is_met else "MISSED"


def puffer(stack, python, *arguments):
    """A function that runs PufferLib for so many seconds, and gives its steps a second."""
    argv, pipe = [python, "-m", "benchmarks.puffer", *map(str, arguments)], subprocess.PIPE
    process = stack.enter_context(subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True))

    def each(action):
        for worker in psutil.Process(process.pid).children():
            action(worker)

    def run(seconds):
        each(psutil.Process.resume)
        print(seconds, file=process.stdin, flush=True)
        rate = float(process.stdout.readline())
        each(psutil.Process.suspend)  # they spin, which would slow the other contenders
        return rate

    stack.callback(each, psutil.Process.resume)
    run(0.01)  # so that no other contender runs beside its start
    return run


def vector(args):
    print("Vector steps, against AsyncVectorEnv with shared memory")
    cases = [(size, {"size": size}, 2 if size == "camera" else 3) for size in OBSERVATIONS]
    cases += [("small, three-key info", {"has_info": True}, None)]
    cases += [(f"small, {ms} ms a step", {"seconds": ms / 1000}, None) for ms in (1, 20)]
    for name, options, target in cases:
        for number in (1, 4):
            factory, actions = functools.partial(Workload, **options), np.stack([ACTION] * number)
            with (
                contextlib.closing(AsyncVectorEnv([factory] * number)) as theirs,
                ResilientVectorEnv(factory, num_envs=number, step_timeout=5) as ours,
            ):
                ours.serve_metrics()
                ours.reset(), theirs.reset()
                steps = [functools.partial(envs.step, actions) for envs in (ours, theirs)]
                race(f"{name}, {number}", *steps, args, target)


def recording(args):
    print("Steps with resume=True, against steps without")
    for size in OBSERVATIONS:
        factory = functools.partial(Workload, size)
        with ResilientEnv(factory, resume=True) as ours, ResilientEnv(factory) as plain:
            ours.reset(), plain.reset()
            steps = [functools.partial(play, env) for env in (ours, plain)]
            race(size, *steps, args, 0.91 if size == "small" else None)


def play(env):
    if env.step(ACTION)[3]:
        env.reset()


def remote(args):
    import grpc
    from dm_env_rpc.v1 import connection, dm_env_adaptor

    from envpool_mgr import GrpcEnv, GrpcServer

    print("A guarded GrpcEnv, against dm_env_rpc")
    for size in OBSERVATIONS:
        argv = [sys.executable, "-m", "benchmarks.dm_server", "{port}", size]
        with (
            Pool(GrpcServer(f"benchmarks.workloads:{size}")) as pool,
            Pool(Command(argv, probe=TcpProbe())) as other,
            other.lease() as lease,
            grpc.insecure_channel(lease.endpoint.address, [("grpc.enable_http_proxy", 0)]) as wire,
            connection.Connection(wire) as link,
            ResilientEnv(GrpcEnv, pool=pool, step_timeout=5, isolation="none") as ours,
        ):
            theirs, _ = dm_env_adaptor.create_and_join_world(link, {}, {})
            ours.reset(), theirs.reset()
            steps = (
                functools.partial(play, ours),
                functools.partial(theirs.step, {"action": ACTION}),
            )
            race(size, *steps, args, 3 if size == "camera" else 1.7)


def recovery(args):
    print("Recovery from a step that hangs, with a deadline of 1 s")
    for spares in (1, 0):
        late, ready = [], []
        with ResilientEnv(Hanging, step_timeout=1.0, fault_budget=None, warm_spares=spares) as env:
            env.reset()
            for _ in range(args.rounds):
                time.sleep(WARM_UP_SECONDS if spares else 0)
                started = time.perf_counter()
                env.step(ACTION)
                returned = time.perf_counter()
                own = env.reset()[1]["own_seconds"]
                ready.append(1000 * (time.perf_counter() - returned - own))
                late.append(1000 * (returned - started - 1.0))
        rows = [
            ("return after the deadline", late, 20),
            ("to ready, with a warm process", ready, 10),
        ]
        for name, times, target in rows if spares else [("to ready, without", ready, None)]:
            median = statistics.median(times)
            verdict = "" if target is None else f"  target {target}: {judge(median <= target)}"
            print(f"  {name:28} {median:5.1f} ms (longest {max(times):.1f}){verdict}")


def growth(args):
    print(
        "From 4 to 40 envs. Memory is what each process has alone; keepers and the warm one count"
    )
    with contextlib.ExitStack() as stack:
        steps, memory = {}, {}

        def add(name, envs):
            stack.callback(envs.close)
            envs.reset()
            step = functools.partial(envs.step, np.stack([ACTION] * envs.num_envs))
            steps[name, envs.num_envs] = step
            rate(step, 1.0)

        for number in (4, 40):  # it shows how much of the growth is the machine's
            add("AsyncVectorEnv", AsyncVectorEnv([Workload] * number))
        for number in (4, 40):
            before = set(psutil.Process().children(recursive=True))
            add("ours", ResilientVectorEnv(Workload, num_envs=number))
            tree = set(psutil.Process().children(recursive=True)) - before
            memory[number] = [process.memory_full_info() for process in tree]
        rounds = [
            {key: 1e6 / key[1] / rate(step, args.seconds) for key, step in steps.items()}
            for _ in range(args.rounds)
        ]
    for name in ("ours", "AsyncVectorEnv"):
        few, many = (statistics.median(r[name, number] for r in rounds) for number in (4, 40))
        ratio = statistics.median(r[name, 40] / r[name, 4] for r in rounds)
        verdict = f"  target 1: {judge(ratio <= 1)}" if name == "ours" else ""
        print(f"  {name:15} {few:5.1f} to {many:5.1f} µs for each, {ratio:.2f} times{verdict}")
    few, many = (sum(m.uss for m in memory[number]) / number / 1e6 for number in (4, 40))
    print(f"  memory: {few:.1f} to {many:.1f} MB for each  target 1: {judge(many <= few)}")
    own, resident = max((m.uss / 1e6, m.rss / 1e6) for m in memory[4])
    print(f"  one child: {own:.1f} MB ({resident:.1f} resident)  target 45: {judge(own <= 45)}")


def main():
    # `remote` is last, since AsyncVectorEnv forks, which is not safe once gRPC is loaded.
    parts = {part.__name__: part for part in (vector, recording, recovery, growth, remote)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.25, help="for each contender's turn")
    args = parser.parse_args()
    logging.getLogger("envpool_mgr").addHandler(logging.NullHandler())
    for name in [args.only] if args.only else parts:
        parts[name](args)


if __name__ == "__main__":
    main()
