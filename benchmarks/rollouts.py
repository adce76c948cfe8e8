"""Requests a second through `server.url`, beside the same aiohttp client sent to the server itself.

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

ROUNDS = 5


async def one_round(service, direct, at_once):
    """The rates of aiohttp alone, of aiohttp through `server.url`, and of `server.post`."""
    async with bare_session() as session, contextlib.AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(rollout(service)) for _ in range(at_once)]
        turns = itertools.cycle(servers)

        async def own():
            return (await next(turns).post("/slow", json=JOB)).json()

        return [
            await rate(lambda: post(session, f"{direct}/slow"), at_once),
            await rate(lambda: post(session, f"{next(turns).url}/slow"), at_once),
            await rate(own, at_once),
        ]


def main():
    backend = Command([sys.executable, "-m", "benchmarks.services", "{port}"], probe=HttpProbe())
    with Pool(backend, capacity=128) as pool:
        pool.wait_ready(60)
        service, direct = Service(pool), pool.status().slots[0].endpoint.url
        print("at once  aiohttp  server.url  ratio  server.post  ratio")
        for at_once in (32, 128):
            rounds = [asyncio.run(one_round(service, direct, at_once)) for _ in range(ROUNDS)]
            bare, url, own = (statistics.median(rates) for rates in zip(*rounds, strict=True))
            by_url, by_own = (statistics.median(r[n] / r[0] for r in rounds) for n in (1, 2))
            print(f"{at_once:7}{bare:9.0f}{url:12.0f}{by_url:7.2f}{own:13.0f}{by_own:7.2f}")


if __name__ == "__main__":
    main()
