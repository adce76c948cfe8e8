"""Requests a second of `ServicePool` beside bare aiohttp, and the cost of a queue of pinned calls.

Run it with `make bench-services`. The server is a stand-in that answers in 20 ms. The contenders
take turns, and each result is the median of paired ratios.
"""

import asyncio
import itertools
import multiprocessing
import statistics
import sys
import time

import aiohttp
from aiohttp import web

from envpool_mgr import Command, HttpProbe, Pool, ServicePool

REQUESTS, ROUNDS = 6000, 15
QUEUES = (500, 5000)
JOB = {"prompt": "x" * 200}


def serve(port):
    async def handle(request):
        await request.read()
        await asyncio.sleep(0.02 if request.path == "/slow" else 0)
        return web.json_response({"score": 1.0})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, backlog=2048, print=None)


async def rate(call, at_once):
    """Requests for each second, and for each second of this process's CPU."""

    async def caller(numbers):
        for _ in numbers:
            assert (await call())["score"] == 1

    async def run(requests):
        numbers, started, used = iter(range(requests)), time.perf_counter(), time.process_time()
        await asyncio.gather(*(caller(numbers) for _ in range(at_once)))
        return requests / (time.perf_counter() - started), requests / (time.process_time() - used)

    await run(at_once)  # opens the connections
    return await run(REQUESTS)


def bare_session():
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=30))


async def post(session, url):
    async with session.post(url, json=JOB) as reply:
        return await reply.json()


async def compare(pool, at_once):
    """The rates of bare aiohttp and of the pool, in each round."""
    url = pool.status().slots[0].endpoint.url + "/slow"

    async def pooled():
        return (await services.post("/slow", json=JOB, idempotent=True)).json()

    async with bare_session() as session, ServicePool(pool) as services:
        calls = (lambda: post(session, url), pooled)
        return [[await rate(call, at_once) for call in calls] for _ in range(ROUNDS)]


def measure(pool, at_once):
    return asyncio.run(compare(pool, at_once))


async def pinned_cost(pool, queue):
    """Microseconds of this process's CPU for each call, while so many wait."""
    numbers = itertools.count()

    async def pinned():
        return (await services.post("/", json=JOB, pin=str(next(numbers) % queue))).json()

    async with ServicePool(pool) as services:
        began = time.process_time()
        await rate(pinned, queue)
        return (time.process_time() - began) / next(numbers) * 1e6


def main():
    backend = Command([sys.executable, "-m", "benchmarks.services", "{port}"], probe=HttpProbe())
    with (
        Pool(backend, capacity=512) as pool,
        multiprocessing.get_context("spawn").Pool(1) as elsewhere,
    ):
        pool.wait_ready(60)
        print("pool    at once  aiohttp  ServicePool  ratio  by CPU")
        for at_once in (128, 512):
            for name, run in (
                ("local", measure),
                ("handle", lambda *a: elsewhere.apply(measure, a)),
            ):
                rounds = run(pool, at_once)
                bare, ours = (statistics.median(r[side][0] for r in rounds) for side in (0, 1))
                ratio, by_cpu = (statistics.median(b[n] / a[n] for a, b in rounds) for n in (0, 1))
                rates = f"{bare:9.0f}{ours:13.0f}{ratio:7.2f}{by_cpu:8.2f}"
                print(f"{name:8}{at_once:7}{rates}", flush=True)

    with Pool(backend, size=3, capacity=8) as pool:
        pool.wait_ready(60)
        rounds = [[asyncio.run(pinned_cost(pool, queue)) for queue in QUEUES] for _ in range(5)]
    costs = [round(statistics.median(each)) for each in zip(*rounds, strict=True)]
    ratio = statistics.median(long / short for short, long in rounds)
    print(f"Pinned calls, with {QUEUES} waiting: {costs} us each, a ratio of {ratio:.2f}.")


if __name__ == "__main__":
    serve(int(sys.argv[1])) if sys.argv[1:] else main()
