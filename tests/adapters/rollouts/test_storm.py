"""Rollouts with known rewards, amid guilty inputs, outages, queues and wedged servers."""

import asyncio
import contextlib
import os
import random
import signal
from collections import Counter

import aiohttp
import pytest

from envpool_mgr import EnvPoolError
from envpool_mgr_adapters.rollouts import RolloutLost, Service, pooled_reward, rollout
from tests.support.services import in_parallel, on_a_loop

PENALTY, GUILTY_SHARE, ROLLOUTS_A_FAULT = -1, 0.01, 80
POOLS = {
    "shared": ({"size": 4, "capacity": 3}, {}),
    "cleaned": ({"size": 6}, {"clean": lambda server: server.post("/reset")}),
    "restarted": ({"size": 6}, {}),
}


async def disturb(rng, pools, folder):
    ready = [slot.pid for slot in rng.choice(pools).status().slots if slot.state == "ready"]
    fault = rng.choice(["kill", "freeze", "wedge", "outage"]) if ready else "outage"
    if fault == "outage":
        (folder / "outage").touch()
        await asyncio.sleep(rng.uniform(0.2, 2))
        (folder / "outage").unlink(missing_ok=True)
    elif fault == "wedge":
        (folder / f"status-{rng.choice(ready)}").write_text("500")
    else:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rng.choice(ready), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    return fault


@pytest.mark.long
@pytest.mark.timeout(1200)
@on_a_loop
async def test_no_rollout_is_scored_wrongly_and_few_are_lost(sandboxes, tmp_path):
    totals = {"shared": 900, "cleaned": 1000, "restarted": 100}
    storms = (storm(sandboxes, tmp_path / kind, kind, total) for kind, total in totals.items())
    counts = sum(await asyncio.gather(*storms), Counter())
    assert counts[True, "wrong"] == counts[False, "wrong"] == 0
    assert counts[True, "lost"] < 0.02 * (counts[True, "lost"] + counts[True, "right"])
    assert counts[False, "right"] > counts[False, "lost"]


async def storm(sandboxes, folder, kind, total):
    """Counts the rollouts, by whether they are innocent and by how they have ended."""
    folder.mkdir()
    (folder / "serial").touch()
    options = {"folder": folder, "ready": False, "probe_interval": 1, "log_dir": folder / "logs"}
    pools = [sandboxes(**options, **POOLS[kind][0]), sandboxes(**options, size=3, capacity=4)]
    sandbox, judges = Service(pools[0], timeout=2, **POOLS[kind][1]), Service(pools[1], timeout=2)
    faults, seed = [], int(os.environ.get("STORM_SEED", 0))

    @pooled_reward(sandbox, penalty=PENALTY)
    async def has_total(job, expected, server):
        return float((await server.post("/run", json=job)).json().get("total") == expected)

    @pooled_reward(judges, penalty=PENALTY)
    async def judged(job, server):
        return (await server.post("/run", json={**job, "score": 1})).json().get("score", 0)

    async def tool(server, job, by_url):
        """A careless one, which turns every failure into a bad result."""
        with contextlib.suppress(EnvPoolError):
            if not by_url:
                return (await server.post("/run", json=job)).ok
            async with session.post(f"{server.url}/run", json=job) as reply:
                return reply.ok
        return False

    async def play(number):
        rng = random.Random(f"{seed} {number}")
        if number % ROLLOUTS_A_FAULT == ROLLOUTS_A_FAULT - 1:
            faults.append(asyncio.ensure_future(disturb(rng, pools, folder)))
        # Calls 0 to 2 are the tool's, and 3 and 4 the rewards'.
        guilty = rng.randrange(5) if rng.random() < GUILTY_SHARE else None
        # Only a shared server keeps rollouts apart, by their session.
        jobs = [{"session": number if kind == "shared" else 0, "id": number} for _ in range(5)]
        for job in jobs[:3]:
            job |= {"add": rng.randrange(1, 9), "sleep": rng.choice([0.7] + [0.002] * 59)}
        if guilty is not None:
            jobs[guilty]["do"] = rng.choice(["exits", "hangs", "fails", "wedges"])
        known = 1 if guilty is None else 0 if guilty < 3 else PENALTY
        try:
            async with rollout(sandbox) as server:
                worked = all([await tool(server, job, number % 2) for job in jobs[:3]])
                reward = worked and await has_total(jobs[3], sum(job["add"] for job in jobs[:3]))
            reward = await judged(jobs[4]) if reward == 1 else reward
        except RolloutLost as loss:
            print(number, "lost", jobs[guilty] if guilty is not None else "innocent", loss)
            return known == 1, "lost"
        if reward != known:
            print(number, "scored", reward, "and not", known, jobs)
        return known == 1, "right" if reward == known else "wrong"

    async with aiohttp.ClientSession() as session:
        counts = Counter(await in_parallel(play, total=total, at_once=12))
    print(f"{kind}, seed {seed}: {dict(counts)} amid {Counter(await asyncio.gather(*faults))}")
    return counts
