"""Runs the crystal environment twice: undisturbed, and while its servers are killed.

Run it with `make crystal-demo`. The policy is scripted, and it exits with 1 unless both runs give
the same rewards. With --base-url the policy is a real model, which is not killed.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import secrets
import statistics
import sys
from pathlib import Path

import verifiers.v1 as vf
from crystal_services import crystal_pool, rubric_pool
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from envpool_mgr import Attached, Command, Endpoint, Gateway, HttpProbe, Pool, TcpProbe
from envpool_mgr.testing import FaultInjector
from envpool_mgr_adapters.verifiers import LOST_METRIC


async def play(context, rollouts, victims):
    """Each rollout's reward, or None for an error. The victims are killed one after another."""
    env = load_environment(resolve_env_config({"taskset": {"id": "crystal-relaxation"}}))
    schedule = {rollouts * (n + 1) // (len(victims) + 2): pool for n, pool in enumerate(victims)}
    room, finished = asyncio.Semaphore(16), 0

    async def one(task):
        nonlocal finished
        async with room:
            episode = await env.run_episode(task, context)
        finished += 1
        if pool := schedule.get(finished):
            hit = await asyncio.to_thread(FaultInjector(pool).kill)
            print(f"  after {finished} rollouts: killed slot {hit.slot} of {pool.name}")
        return episode

    async with env.serving():
        episodes = await asyncio.gather(*map(one, env.taskset.take(rollouts)))
    rewards = [episode.traces[0].reward if episode.ok else None for episode in episodes]
    earned = [reward for reward in rewards if reward is not None]
    reruns = sum(trace.metrics[LOST_METRIC] for episode in episodes for trace in episode.traces)
    if not earned:
        sys.exit(f"No rollout was scored: {episodes[0].errors or episodes[0].traces[0].errors}")
    print(
        f"  {len(earned)} of {len(rewards)} scored, mean reward {statistics.fmean(earned):.4f}, "
        f"{reruns:.0f} lost and run again"
    )
    return rewards


def policy_backend(base_url):
    if base_url:
        return Attached([Endpoint.parse(base_url)], probe=TcpProbe())
    script = Path(__file__).with_name("scripted_policy.py")
    return Command([sys.executable, script, "{port}"], probe=HttpProbe())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=128, choices=range(8, 129), metavar="N")
    parser.add_argument("--base-url", help="an OpenAI-compatible server, with its /v1")
    parser.add_argument("--model", default="scripted")
    parser.add_argument("--api-key-var", default="OPENAI_API_KEY")
    args = parser.parse_args()
    logging.getLogger("envpool_mgr").setLevel(logging.ERROR)
    backend = policy_backend(args.base_url)
    # The client's one key passes through the gateway to the model, so it is the gateway's token.
    key = os.environ[args.api_key_var] = os.environ.get(args.api_key_var) or secrets.token_hex()
    with contextlib.ExitStack() as stack:
        policy = Pool(backend, name="policy", size=backend.size or 2, capacity=64)
        pools = [stack.enter_context(pool) for pool in (crystal_pool(), rubric_pool(), policy)]
        for pool in pools:
            pool.wait_ready(120)
        url = stack.enter_context(Gateway(policy, token=key)).url + ("" if args.base_url else "/v1")
        client = vf.EvalClientConfig(base_url=url, api_key_var=args.api_key_var)
        context = vf.ModelContext(args.model, client)
        print(f"Policy: {args.base_url or 'scripted, and no language model'}\nWithout faults:")
        calm = asyncio.run(play(context, args.rollouts, []))
        print("With faults:")
        stormy = asyncio.run(play(context, args.rollouts, pools[: 2 if args.base_url else 3]))
    if not args.base_url:
        if stormy != calm or None in calm:
            sys.exit("The rewards differ.")
        print(f"All {len(calm)} rewards are the same.")


if __name__ == "__main__":
    main()
