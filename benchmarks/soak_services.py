"""Replicas behind the gateway fail in every way while weights change: is any reply wrong?

Run it with `make soak`. The replicas are stand-ins that say which weights they have, and note each
request that they run. Exits with 1 if a reply is wrong, stale or missing, if a request that is not
repeatable has run twice, if a healthy replica was restarted, or if memory has grown.
"""

import argparse
import asyncio
import itertools
import logging
import random
import secrets
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from envpool_mgr import Gateway, Pool
from tests.support import freeze, kill
from tests.support.services import backend, eventually, pids

CALLERS, ROUNDS, ALLOWED_GROWTH_MB = 12, 10, 10
TOKEN = secrets.token_hex()
# The file that steers a replica, and its text.
ORDERS = {
    "answers 500": ("fail", "500"),
    "answers 502": ("fail", "502"),
    "aborts": ("fail", "abort"),
    "drops connections": ("fail", "drop"),
    "work hangs": ("hang", ""),
    "refuses updates": ("refuse", "500"),
}
SIGNALS = {"killed": kill, "frozen": freeze}
# After these, every replica is as healthy as it was.
HARMLESS = {"all answer 502": {"do": "502"}, "all answer 429": {"busy": "429 60"}}
MUST_BE_NONE = ("wrong", "stale", "failed", "run twice", "healthy restarted")


class Soak:
    def __init__(self, pool, folder, session, url):
        self.pool, self.folder, self.session, self.url = pool, folder, session, url
        self.counts, self.weights, self.numbers = Counter(), 0, itertools.count()

    async def post(self, path, **job):
        async with self.session.post(self.url + path, json=job) as reply:
            return await reply.json() if reply.ok else None

    async def complete(self, text, **job):
        messages = [{"content": text}]
        return await self.post("/v1/chat/completions", model="m", messages=messages, **job)

    async def call(self):
        for number in self.numbers:
            least = self.weights
            if number % 4:
                reply = await self.complete(f"text {number}", sleep=0.03)
                self.counts["failed"] += reply is None
                is_right = reply and reply["choices"][0]["message"]["content"] == f"text {number}"
            else:
                reply = await self.post("/work", x=number, id=number, sleep=0.03)
                self.counts["not repeatable, and lost"] += reply is None
                is_right = reply and reply["y"] == 2 * number
            if reply is not None:
                self.counts.update(replies=1, wrong=not is_right, stale=reply["weights"] < least)

    async def train(self):
        for number in itertools.count(1):
            for path in ("/pause?mode=keep", "/update_weights", "/resume"):
                self.counts["failed"] += await self.post(path, weight_dir=number) is None
                self.weights = number if path == "/update_weights" else self.weights
                self.counts["updates"] += 1
            await asyncio.sleep(0.2)

    def is_whole(self):
        return all(s.state == "ready" and not s.on_trial for s in self.pool.status().slots)

    async def harm(self, fault, slot):
        before, restarts = pids(self.pool), self.pool.status().restarts
        if fault in HARMLESS:
            calls = [asyncio.ensure_future(self.complete("", **HARMLESS[fault])) for _ in range(4)]
            for call in (await asyncio.wait(calls, timeout=1))[1]:
                call.cancel()
        else:
            if fault in SIGNALS:
                SIGNALS[fault](before[slot])
            else:
                name, text = ORDERS[fault]
                Path(self.folder, f"{name}-{before[slot]}").write_text(text)
            await eventually(lambda: pids(self.pool)[slot] != before[slot], what=lambda: fault)
        await eventually(self.is_whole, timeout=120, what=self.pool.status)
        due = restarts + (fault not in HARMLESS)
        self.counts.update({"faults": 1, "healthy restarted": self.pool.status().restarts - due})

    def count_repeats(self):
        """Then starts the list afresh, or it would be what grows."""
        runs = Path(self.folder, "runs").rename(Path(self.folder, "counted"))
        numbers = [line.split()[0] for line in runs.read_text().splitlines()]
        self.counts["run twice"] += len(numbers) - len(set(numbers))


async def run(pool, folder, url, faults):
    rng, sizes, kinds = random.Random(0), [], itertools.cycle([*ORDERS, *SIGNALS, *HARMLESS])
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as session:
        soak = Soak(pool, folder, session, url)
        tasks = [asyncio.ensure_future(soak.call()) for _ in range(CALLERS)]
        tasks.append(asyncio.ensure_future(soak.train()))
        for _ in range(ROUNDS):
            for _ in range(-(-faults // ROUNDS)):
                await soak.harm(next(kinds), rng.randrange(pool.size))
            soak.count_repeats()
            sizes.append(round(psutil.Process().memory_info().rss / 1e6))
            print(f"{sizes[-1]} MB: {dict(soak.counts)}", flush=True)
        for task in tasks:
            assert task.cancel(), task.exception()
    return any(soak.counts[n] for n in MUST_BE_NONE) or sizes[-1] - sizes[0] > ALLOWED_GROWTH_MB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=150)
    faults, began = parser.parse_args().faults, time.monotonic()
    logging.disable()
    # Only so that a fault takes seconds, and not minutes.
    quick = {"probe_interval": 0.3, "probe_timeout": 1, "max_backoff": 0.1, "backoff": 0.05}
    with (
        tempfile.TemporaryDirectory() as folder,
        Pool(backend(folder), size=3, capacity=16, log_dir=folder, **quick) as pool,
        Gateway(pool, timeout=1.5, token=TOKEN) as gateway,
    ):
        pool.wait_ready(60)
        has_failed = asyncio.run(run(pool, folder, gateway.url, faults))
    print(f"{time.monotonic() - began:.0f} s")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
