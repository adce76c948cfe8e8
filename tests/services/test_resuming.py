"""Sticky calls that go on on another instance."""

import asyncio
import contextlib

import pytest

from envpool_mgr import BlockingServicePool, ConfigError, InstanceLost, PoisonInput, ServicePool
from envpool_mgr._services import session
from tests.support import freeze, kill
from tests.support.services import eventually, noted, on_a_loop, pids


async def add(server, number, session="a", **job):
    reply = await server.post("/sandbox", json={"session": session, "add": number, **job})
    return reply.json()["total"] if reply.ok else reply.status


@contextlib.asynccontextmanager
async def resumable(pool, timeout=30, **options):
    async with (
        ServicePool(pool, timeout=timeout) as services,
        services.sticky(resume=True, **options) as server,
    ):
        yield server
    assert pool.status().leases == 0


def harm(pool, server, folder, how):
    pid = pids(pool)[server.slot]
    if callable(how):
        how(pid)
    else:
        (folder / f"{'hang' if how == 'hang' else 'fail'}-{pid}").write_text(how)


@pytest.mark.parametrize("how", [kill, freeze, "exit", "drop", "hang", "500", "502"])
@on_a_loop
async def test_an_outage_is_never_heard_of(replicas, tmp_path, how):
    pool = replicas(2)
    async with resumable(pool, timeout=1) as server:
        assert [await add(server, 1), await add(server, 2)] == [1, 3]
        harm(pool, server, tmp_path, how)
        assert [await add(server, 4), await add(server, 8)] == [7, 15]
    assert pool.status().counts.resumes["resumed"] == server.moves == 1


@pytest.mark.parametrize("how", [kill, "hang"])
@on_a_loop
async def test_a_pool_of_one_gives_a_fresh_instance(replicas, tmp_path, how):
    pool = replicas(1, capacity=1)
    async with resumable(pool, timeout=1) as server:
        await add(server, 1)
        harm(pool, server, tmp_path, how)
        assert await add(server, 2) == 3


@on_a_loop
async def test_it_is_repaired_between_calls(replicas, tmp_path):
    pool = replicas(2)
    async with resumable(pool) as server:
        await add(server, 1, id="first")
        harm(pool, server, tmp_path, kill)
        await eventually(lambda: len(noted(tmp_path)) == 2)
        assert await add(server, 2) == 3
    assert len(noted(tmp_path)) == 2


@pytest.mark.parametrize("job", [{"do": "exit"}, {"until": "never"}, {"do": "500"}])
@on_a_loop
async def test_a_call_that_fails_alike_is_proved_guilty_and_its_neighbour_is_spared(
    replicas, tmp_path, job
):
    async with resumable(replicas(4), timeout=1) as server:
        await add(server, 1)
        bad, innocent = await asyncio.gather(
            add(server, 100, id="bad", **job), add(server, 2, sleep=0.2), return_exceptions=True
        )
        assert bad == 500 if job.get("do") == "500" else isinstance(bad, PoisonInput)
        assert (innocent, await add(server, 4)) == (3, 7)
    assert 2 <= len(noted(tmp_path)) <= 5


@on_a_loop
async def test_with_no_other_instance_a_500_is_the_answer(replicas):
    async with resumable(replicas(1)) as server:
        assert [await add(server, 1, do="500"), await add(server, 2)] == [500, 2]


@on_a_loop
async def test_two_that_each_want_a_second_opinion_do_not_jam(replicas):
    async def rollout(services, name):
        async with services.sticky(resume=True) as server:
            await add(server, 1, name)
            return await add(server, 1, name, do="500", sleep=0.1)

    async with ServicePool(replicas(2, capacity=1), acquire_timeout=60) as services:
        assert await asyncio.gather(rollout(services, "a"), rollout(services, "b")) == [500, 500]


@pytest.mark.parametrize("key", [None, lambda reply: reply.json()["y"]])
@on_a_loop
async def test_replies_must_match_in_what_the_key_picks(replicas, key):
    async with resumable(replicas(2), resume_key=key) as server:
        kill((await server.post("/work", json={"x": 1})).json()["pid"])
        for _ in range(2):
            with contextlib.nullcontext() if key else pytest.raises(InstanceLost, match="call 1"):
                await server.post("/work", json={})


@pytest.mark.parametrize("why", ["more than", "interrupted"])
@on_a_loop
async def test_a_record_with_a_gap_is_not_replayed(replicas, tmp_path, monkeypatch, why):
    pool = replicas(2)
    monkeypatch.setattr(session, "MOST_CALLS", 2)
    async with resumable(pool) as server:
        if why == "interrupted":
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(add(server, 1, until="never"), 0.05)
        else:
            assert [await add(server, 1) for _ in range(3)] == [1, 2, 3]
        harm(pool, server, tmp_path, kill)
        with pytest.raises(InstanceLost, match=why):
            await add(server, 1)


@on_a_loop
async def test_sessions_that_the_server_makes_up_survive_a_move(replicas):
    pool = replicas(2)
    async with resumable(pool) as server:
        cookie = (await server.post("/made-up?in=cookie")).headers["Set-Cookie"]
        mcp = (await server.post("/made-up?in=mcp")).headers["Mcp-Session-Id"]
        headers = {"cookie": f"a=b; {cookie.partition(';')[0]}", "mcp-session-id": mcp}
        for count in (2, 3):
            for kind, name, value in (
                ("cookie", "Set-Cookie", cookie),
                ("mcp", "Mcp-Session-Id", mcp),
            ):
                reply = await server.post(f"/made-up?in={kind}", headers=headers)
                assert (reply.text().split()[-1], reply.headers[name]) == (str(count), value)
            if count == 2:
                kill(pids(pool)[server.slot])
        assert server.moves == 1


def test_the_blocking_face_resumes_too(replicas):
    pool, job = replicas(1), {"session": "a", "add": 1}
    with BlockingServicePool(pool) as services:
        with services.sticky(resume=True) as server:
            server.post("/sandbox", json=job)
            kill(pids(pool)[0])
            assert server.post("/sandbox", json=job).json() == {"total": 2}
        with pytest.raises(ConfigError, match="resume_key"), services.sticky(resume_key="total"):
            pass
