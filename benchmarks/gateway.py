"""The gateway beside vllm-router, each with its defaults: speed, and replicas that are wrong.

Run it with `make bench-services`. Usage: gateway.py PATH-OF-VLLM-ROUTER. The three replicas are
stand-ins. For speed the contenders take turns, and each case gets fresh replicas.
"""

import asyncio
import contextlib
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import aiohttp

from tests.support import until
from tests.support.pages import fetch
from tests.support.services import in_parallel, noted, running

ROUNDS = 9


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def argv_of(name, urls, port):
    if name == "gateway":
        return [sys.executable, "-m", "envpool_mgr", "gateway", *urls, "--port", str(port)]
    ports = ["--port", str(port), "--prometheus-port", str(free_port())]
    return [sys.argv[1], "--worker-urls", *urls, *ports, "--log-level", "warning"]


def is_up(url):
    with contextlib.suppress(OSError):
        return fetch(f"{url}/health") is not None


@contextlib.contextmanager
def front(name):
    """Gives its address, that of a replica, the replicas' folder, and that replica's process id."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes, urls = zip(*(stack.enter_context(running(folder)) for _ in "abc"), strict=True)
        port, quiet = free_port(), subprocess.DEVNULL
        proxy = subprocess.Popen(argv_of(name, urls, port), stdout=quiet, stderr=quiet)
        stack.callback(proxy.wait)
        stack.callback(proxy.kill)
        until(lambda: is_up(f"http://127.0.0.1:{port}"), timeout=60)
        yield f"http://127.0.0.1:{port}", urls[0], folder, processes[0].pid


async def complete(session, url, **job):
    """The finish reason, or the status of a failure."""
    job |= {"model": "m", "messages": [{"role": "user", "content": uuid.uuid4().hex}]}
    async with session.post(f"{url}/v1/chat/completions", json=job) as reply:
        if reply.status != 200:
            return reply.status
        return (await reply.json())["choices"][0]["finish_reason"]


async def batch(session, url, total, at_once=16, **job):
    """How the requests have ended, and the seconds that they took."""
    began = time.perf_counter()
    ends = await in_parallel(lambda _: complete(session, url, **job), total=total, at_once=at_once)
    return Counter(ends), time.perf_counter() - began


async def speed(session):
    with front("gateway") as (ours, direct, *_), front("vllm-router") as (theirs, *_):
        for label, total, at_once, sleep in (
            ("one at a time, no work", 500, 1, 0),
            ("128 at once, no work", 3000, 128, 0),
            ("128 at once, 500 ms each", 512, 128, 0.5),
        ):
            rounds = []
            for _ in range(ROUNDS):
                urls = (ours, theirs, direct)
                runs = [await batch(session, url, total, at_once, sleep=sleep) for url in urls]
                assert all(ends == {"stop": total} for ends, _ in runs), runs
                rounds.append([total / seconds for _, seconds in runs])
            rates = [round(statistics.median(each)) for each in zip(*rounds, strict=True)]
            ratio = statistics.median(one / other for one, other, _ in rounds)
            print(f"{label}: gateway, router, direct {rates} a second; {ratio:.2f} of the router")


async def one_fails(session, name, how, total):
    with front(name) as (url, _, folder, pid):
        (folder / f"fail-{pid}").write_text(how)
        ends, seconds = await batch(session, url, total, sleep=0.02)
        return f"{dict(ends)} in {seconds:.1f} s"


async def others_after(session, name, requests, **job):
    """What becomes of other requests, once every replica has failed or refused a few."""
    with front(name) as (url, _, folder, _):
        bad = [asyncio.ensure_future(complete(session, url, id=0, **job)) for _ in range(requests)]
        ended, waiting = await asyncio.wait(bad, timeout=5)
        sent = len(noted(folder)) + len(noted(folder, "busy"))
        ends, seconds = await batch(session, url, 100, sleep=0.02)
        for call in waiting:
            call.cancel()
        theirs = [call.result() for call in ended] + ["waits"] * len(waiting)
        return f"{theirs}, sent {sent} times; then {dict(ends)} in {seconds:.1f} s"


async def main():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await speed(session)
        for name in ("gateway", "vllm-router"):
            print(name)
            print("  one answers 500:", await one_fails(session, name, "500", 1000))
            print("  one aborts:", await one_fails(session, name, "abort", 80))
            print("  four get 502 from all:", await others_after(session, name, 4, do="502"))
            print("  one gets 429 from all:", await others_after(session, name, 1, busy="429 60"))


if __name__ == "__main__":
    asyncio.run(main())
