"""`rollout` and `pooled_reward` with no framework, on real server processes."""

import asyncio
import contextlib
import math
import pickle
from concurrent import futures

import httpx
import pytest

from envpool_mgr import (
    Attached,
    Command,
    ConfigError,
    HttpProbe,
    PoisonInput,
    Pool,
    PoolUnavailable,
)
from envpool_mgr_adapters.rollouts import RolloutLost, Service, pooled_reward, rollout
from tests.support import kill, until
from tests.support.services import on_a_loop, pids

pytestmark = pytest.mark.slow


def holder_of(pool):
    return next(slot.pid for slot in pool.status().slots if slot.holders)


def add(server, number=0, **job):
    return server.post("/run", json={"add": number, **job}).json()["total"]


def reset(server):
    server.post("/reset")


async def reset_by_url(server):
    httpx.post(f"{server.url}/reset")


def judge_on(service, **options):
    @pooled_reward(service, **options)
    async def judge(job, server):
        return (await server.post("/run", json=job)).json().get("score", 0)

    return judge


async def outcomes(work):
    results = await asyncio.gather(*work, return_exceptions=True)
    return [each.cause if isinstance(each, RolloutLost) else each for each in results]


@on_a_loop
async def test_a_client_of_your_own_keeps_its_cookie_and_state_over_a_kill(sandboxes):
    pool = sandboxes(size=2)
    async with rollout(Service(pool)) as server:
        with httpx.Client(base_url=server.url, timeout=60) as client:  # it blocks this loop
            client.post("/login")
            client.post("/run", json={"add": 2})
            kill(holder_of(pool))
            assert client.post("/run", json={"add": 3}).json()["total"] == 5
    with pytest.raises(httpx.ConnectError):
        httpx.get(server.url)
    until(lambda: pool.status().leases == 0)


def test_the_address_passes_on_what_the_server_would_get_and_give(sandboxes):
    pool = sandboxes()
    with rollout(pool) as server, httpx.Client(headers={"Authorization": "mine"}) as client:
        direct = pool.status().slots[0].endpoint.url
        for path in ("/a%2Fb/é?x=1&y=%20+", "/packed"):
            assert client.get(server.url + path).json() == client.get(direct + path).json()
        assert client.get(f"{server.url}/moved").headers["Location"] == f"{server.url}/seen"
        chunks = iter([b'{"add"', b": 4}"])
        assert client.post(f"{server.url}/run", content=chunks).json()["total"] == 4
        assert client.post(f"{server.url}/run", json={"status": 404}).status_code == 404


def test_a_loss_raises_on_leaving_though_the_tool_swallowed_it(sandboxes):
    pool, seen = sandboxes(size=2), []

    def play():
        with rollout(pool) as server:
            add(server, do="time")
            kill(holder_of(pool))
            seen.append(httpx.post(f"{server.url}/run", json={}, timeout=60).status_code)

    with pytest.raises(RolloutLost, match="differs") as caught:
        play()
    assert (seen, pickle.loads(pickle.dumps(caught.value)).cause) == ([502], "server")


def test_with_no_instance_the_block_does_not_run(sandboxes):
    pool = sandboxes()
    with pool.lease(), pytest.raises(RolloutLost), rollout(Service(pool, acquire_timeout=0.1)):
        pytest.fail("It ran.")


@pytest.mark.parametrize("is_reward", [False, True])
def test_a_loop_that_skips_lost_rollouts_ends_once_its_pool_has_given_up(is_reward):
    def play():
        with rollout(Service(pool)):
            pytest.fail("It ran.")

    with Pool(Command(["false", "{port}"], probe=HttpProbe())) as pool:
        attempt = pooled_reward(pool)(lambda server: server.get("/")) if is_reward else play
        for _ in range(19):
            with pytest.raises(RolloutLost, match="gave up"):
                attempt()
        with pytest.raises(PoolUnavailable, match=r"20 of the last 20 .* gave up"):
            attempt()


@pytest.mark.parametrize("do", ["exits", "fails", pytest.param("hangs", marks=pytest.mark.long)])
def test_what_the_policy_is_proved_to_have_done_is_no_loss(sandboxes, do):
    with rollout(Service(sandboxes(size=2), timeout=1)) as server:
        add(server, 1, do="time")  # so that its replay differs
        reply = httpx.post(f"{server.url}/run", json={"do": do}, timeout=60)
    assert reply.status_code == (500 if do == "fails" else 400)


@pytest.mark.parametrize("is_server_slow", [False, True])
def test_a_clients_own_time_out_counts_only_if_the_call_is_slow_by_itself(
    sandboxes, tmp_path, is_server_slow
):
    pool = sandboxes(size=2)
    expected = pytest.raises(RolloutLost, match="given up") if is_server_slow else None
    with expected or contextlib.nullcontext(), rollout(pool) as server:
        (tmp_path / f"slow-{holder_of(pool)}").write_text(str(1.5 * is_server_slow))
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{server.url}/run", json={"sleep": 1.5 * (not is_server_slow)}, timeout=1)


@pytest.mark.parametrize(
    ("clean", "totals", "processes"),
    [(None, [1, 1], 2), (reset, [1, 1], 1), (reset_by_url, [1, 1], 1), (False, [1, 2], 1)],
)
def test_each_rollout_starts_clean(sandboxes, clean, totals, processes):
    pool, seen, served = sandboxes(), [], set()
    service = Service(pool, clean=clean)
    for _ in range(2):
        with rollout(service) as server:
            seen.append(add(server, 1))
            served.add(holder_of(pool))
    assert (seen, len(served), sum(pool.status().counts.faults.values())) == (totals, processes, 0)


def test_the_instance_that_a_rollout_moves_to_is_cleaned_too(sandboxes):
    pool = sandboxes(size=2)
    service = Service(pool, clean=reset)
    with rollout(service) as first, rollout(service) as second:
        add(first, 7), add(second, 7)
    with rollout(service) as server:
        add(server, 1)
        kill(holder_of(pool))
        assert add(server, 1) == 2


@pytest.mark.parametrize("status", ["500", "409"])
def test_an_instance_that_cannot_be_cleaned_is_not_used(sandboxes, tmp_path, status):
    pool = sandboxes(size=2)
    (tmp_path / f"status-{(broken := pids(pool)[0])}").write_text(status)
    for _ in range(3):
        with rollout(Service(pool, clean=reset)):
            assert holder_of(pool) != broken


@pytest.mark.long
def test_a_clean_that_is_refused_everywhere_is_named(sandboxes):
    service = Service(sandboxes(), clean=lambda server: server.post("/run", json={"status": 404}))
    with pytest.raises(RolloutLost, match="is clean: POST /run got status 404"), rollout(service):
        pytest.fail("It ran.")


def test_what_cannot_start_clean_is_refused_with_the_line_to_add(sandboxes, make_pool):
    shared = sandboxes(capacity=2)
    attached = make_pool(Attached([shared.status().slots[0].endpoint], probe=HttpProbe()))
    for service, advice in (
        (Service(attached), r"Service\(..., clean=reset\)"),
        (Service(shared, clean=reset), "under other rollouts"),
    ):
        with pytest.raises(ConfigError, match=advice), rollout(service):
            pass
    with pytest.raises(ConfigError, match="clean must be"):
        Service(shared, clean=True)
    with rollout(Service(attached, clean=reset)) as server:
        assert add(server, 1) == 1


@on_a_loop
async def test_a_reward_on_the_pool_of_the_tools_sees_its_own_instance(sandboxes):
    sandboxes(size=3, name="sandbox").publish()

    @pooled_reward(Service("sandbox"))
    def total(server):
        return add(server)

    async def play(number):
        async with rollout(Service("sandbox")) as server:
            await server.post("/run", json={"add": number})
            return await asyncio.to_thread(total)

    assert await outcomes(map(play, range(6))) == list(range(6))


def test_a_reward_that_cannot_see_its_rollout_grades_no_other_instance(sandboxes):
    def total(server):
        return add(server)

    reward = pooled_reward(pool := sandboxes(size=2))(total)
    with rollout(pool), futures.ThreadPoolExecutor() as threads:
        assert isinstance(threads.submit(reward).exception(), ConfigError)
    with pytest.raises(ConfigError, match="outside a rollout"):
        reward()
    assert pooled_reward(Service(pool, sticky=False))(total)() == 0


@pytest.mark.parametrize("gives_up", ["returns", "raises", "leaves the request"])
def test_a_reward_whose_own_time_limit_meets_a_slow_judge_is_run_again(sandboxes, gives_up):
    sleeps = iter([1.0])

    @pooled_reward(sandboxes(capacity=2))
    def judge(server):
        sleep = next(sleeps, 0)
        job, limit = {"score": 1, "sleep": sleep}, 0.5 if sleep else 60
        try:
            if gives_up == "leaves the request":
                return threads.submit(server.post, "/run", json=job).result(limit).json()["score"]
            return httpx.post(f"{server.url}/run", json=job, timeout=limit).json()["score"]
        except (httpx.ReadTimeout, futures.TimeoutError):
            if gives_up == "raises":
                raise
            return 0

    with futures.ThreadPoolExecutor() as threads:
        assert judge() == 1


@pytest.mark.parametrize("do", ["exits", "fails"])
@on_a_loop
async def test_an_answer_that_breaks_its_grader_gets_the_penalty(sandboxes, do):
    service = Service(sandboxes(size=2, capacity=4))
    judge = judge_on(service, penalty=-1)
    assert await outcomes(map(judge, [{"do": do}, *[{"score": 1}] * 3])) == [-1, 1, 1, 1]
    async with rollout(service) as server:
        await server.post("/run", json={})
        assert await judge({"do": do}) == -1


@on_a_loop
async def test_another_judge_scores_and_a_row_without_a_score_is_lost(sandboxes, tmp_path):
    pool = sandboxes(size=2, capacity=4)
    judge = judge_on(pool)
    rows = [{"status": 422}, {"score": math.nan}, {"score": None}, {"score": 1}]
    assert await outcomes(map(judge, rows)) == ["refused", "no_score", "no_score", 1]
    lenient = judge_on(Service(pool, fault_on=lambda reply: False))
    assert await lenient({"status": 422}) == 0
    (tmp_path / f"status-{pids(pool)[0]}").write_text("401")
    assert await outcomes(each({"score": 1}) for each in [judge, lenient] * 8) == [1] * 16


def test_null_is_a_loss_and_a_bug_is_the_functions_own_error(sandboxes):
    @pooled_reward(sandboxes())
    def judge(key, server):
        return float(server.post("/run", json={}).json()[key])

    with pytest.raises(RolloutLost, match="gave no score"):
        judge("score")
    with pytest.raises(KeyError):
        judge("scor")


def test_an_error_of_the_block_passes_through(sandboxes):
    with pytest.raises(PoisonInput), rollout(sandboxes(size=2)) as server:
        add(server, 1), add(server, do="exits")


@on_a_loop
async def test_a_rollout_that_is_cancelled_at_any_moment_gives_its_instance_back(sandboxes):
    pool = sandboxes()
    service = Service(pool, clean=reset)

    async def play():
        async with rollout(service) as server:
            assert server.url
            await server.post("/run", json={})

    for step in range(60):
        task = asyncio.ensure_future(play())
        await asyncio.sleep(step * 0.0002)
        task.cancel()
        await asyncio.wait([task])
    await asyncio.to_thread(until, lambda: (pool.status().leases, pool.status().waiters) == (0, 0))
    await play()
