"""Requests for each second of CPU through `server.url`, beside aiohttp sent to the server itself.

Run it with `make bench-services`. The server and the method are those of `benchmarks.services`.
Each caller has a rollout of its own, on an instance that they share.
"""

import asyncio
import contextlib
import itertools
import statistics
import sys

from benchmarks.services import JOB, bare_session, post, rate
from envpool_mgr import Command, HttpProbe, Pool
from envpool_mgr_adapters.rollouts import Service, rollout

ROUNDS, AT_ONCE = 5, 128


async def one_round(service, direct, at_once):
    """The rates of aiohttp alone, of aiohttp through `server.url`, and of `server.post`."""
    async with bare_session() as session, contextlib.AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(rollout(service)) for _ in range(at_once)]
        turns = itertools.cycle(servers)

        async def own():
            return (await next(turns).post("/slow", json=JOB)).json()

        calls = [
            lambda: post(session, f"{direct}/slow"),
            lambda: post(session, f"{next(turns).url}/slow"),
            own,
        ]
        return [(await rate(call, at_once))[1] for call in calls]


def main():
    backend = Command([sys.executable, "-m", "benchmarks.services", "{port}"], probe=HttpProbe())
    with Pool(backend, capacity=128) as pool:
        pool.wait_ready(60)
        service, direct = Service(pool), pool.status().slots[0].endpoint.url
        rounds = [asyncio.run(one_round(service, direct, AT_ONCE)) for _ in range(ROUNDS)]
    for number, name in enumerate(("aiohttp", "server.url", "server.post")):
        median = statistics.median(rates[number] for rates in rounds)
        ratios = sorted(rates[number] / rates[0] for rates in rounds)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name:12}{median:6.0f}, ratio {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()
