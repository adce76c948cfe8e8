"""The time that a service's callers lose, against a stopwatch."""

import asyncio

import pytest

from envpool_mgr import Pool, ServicePool
from tests.observe.test_lost_time import Stopwatch, agrees_with, boots_after, summaries
from tests.support import kill, services
from tests.support.services import eventually, in_parallel, on_a_loop, pids


@on_a_loop
async def test_a_queue_is_no_loss_until_a_replica_is_missing_from_it(make_pool, tmp_path):
    pool = make_pool(services.backend(tmp_path), size=2)
    async with ServicePool(pool) as client:

        async def batch():
            job = {"x": 1, "sleep": 0.25}
            with Stopwatch() as watch:
                await in_parallel(lambda _: client.post("/work", json=job), total=12, at_once=12)
            return watch.seconds

        await batch()
        assert pool.status().seconds_lost == 0
        (tmp_path / "no-boot").touch()
        kill(pids(pool)[0])
        await eventually(lambda: pool.status().ready == 1)
        took = await batch()
    # The last call waits no more, and two replicas would have taken half of the time.
    assert pool.status().seconds_lost == pytest.approx(took * 11 / 12 / 2, rel=0.15)


@on_a_loop
async def test_calls_that_hang_together_show_at_once_and_count_once(make_pool, tmp_path, caplog):
    pool = make_pool(services.backend(tmp_path), capacity=4, name="judge")
    async with ServicePool(pool, timeout=4) as client:
        for _ in range(3):
            await client.post("/work", json={"x": 1})
        (tmp_path / f"hang-{pids(pool)[0]}").touch()
        with Stopwatch() as watch:
            calls = asyncio.gather(*services.start(client, *[{"x": 1}] * 4), return_exceptions=True)
            await eventually(lambda: pool.status().seconds_lost)
            await calls
    assert pool.status().loss.by_kind["hang"] == agrees_with(watch)
    assert summaries(caplog) == []
    pool.close()
    [summary] = summaries(caplog)
    assert summary.endswith("To save most, give the calls a shorter timeout.")


@on_a_loop
async def test_a_call_that_outlasts_its_only_replica_loses_the_wait_for_the_next(
    make_pool, tmp_path
):
    pool = make_pool(services.backend(tmp_path), name="judge")
    pool.publish()
    async with ServicePool(Pool.connect("judge")) as client:
        await client.post("/work", json={"x": 1})
        with boots_after(tmp_path, 1.5), Stopwatch() as watch:
            kill(pids(pool)[0])
            await client.post("/work", json={"x": 1}, idempotent=True)
    assert pool.status().seconds_lost == agrees_with(watch)
    assert pool.status().loss.by_kind["wait"] > 1.3
