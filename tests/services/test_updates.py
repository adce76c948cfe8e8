"""Calls that change a replica, such as new weights."""

import asyncio
import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from envpool_mgr import (
    Attached,
    ConfigError,
    Endpoint,
    Gateway,
    HttpProbe,
    InstanceLost,
    ServicePool,
)
from envpool_mgr._pool.updates import Record
from envpool_mgr._services.broadcasts import Broadcasts
from envpool_mgr._services.calls import Call
from tests.support import freeze, kill, slot_of, until, until_replaced
from tests.support.pages import scrape
from tests.support.services import (
    chat,
    client_of,
    command,
    eventually,
    noted,
    on_a_loop,
    pids,
    raw,
    running,
    start,
)

pytest.importorskip("openai")


def post(url, path, **body):
    return raw(url, "POST", path, json.dumps(body))[0]


def state_of(url):
    return json.loads(raw(url, "POST", "/work", "{}")[2])


def states(pool, key):
    """What each replica says when it is asked at its own address."""
    return [state_of(slot.endpoint.url)[key] for slot in pool.status().slots]


def updates_of(folder, pid):
    return [route for route, on in noted(folder, "updates") if int(on) == pid]


def test_no_completion_comes_from_old_weights_also_after_a_kill(replicas, tmp_path):
    pool = replicas(3)
    with (
        Gateway(pool) as gateway,
        client_of(gateway.url) as client,
        ThreadPoolExecutor(9) as threads,
    ):

        def weights():
            replies = list(threads.map(lambda _: chat(client, "hi", sleep=0.01), range(90)))
            return {reply.weights for reply in replies}, {int(reply.id) for reply in replies}

        for number in (1, 2):
            assert post(gateway.url, "/pause?mode=keep") == 200
            assert post(gateway.url, "/update_weights", weight_dir=number) == 200
            assert post(gateway.url, "/resume") == 200
            assert weights() == ({number}, set(pids(pool)))
        kill(pids(pool)[0])
        assert weights()[0] == {2}
        fresh = until_replaced(pool).pid
        assert weights() == ({2}, set(pids(pool)))
    assert updates_of(tmp_path, fresh) == ["update_weights"]
    assert [slot.update for slot in pool.status().slots] == [pool.status().update] * 3 == [6] * 3
    metric = scrape(pool.serve_metrics())
    assert (metric("updates_total"), metric("simulator_update", slot="0")) == (6, 6)


@on_a_loop
async def test_updates_from_many_clients_reach_all_in_one_order(replicas):
    pool = replicas(3)
    async with ServicePool(pool) as one, ServicePool(pool, broadcast=["/rel*"]) as other:
        await asyncio.gather(
            *(one.post("/update_weights", json={"weight_dir": n}) for n in range(10)),
            *(other.post("/reload", json={"weight_dir": n}) for n in range(10, 20)),
        )
    [last] = set(states(pool, "weights"))
    kill(pids(pool)[0])
    until_replaced(pool)
    assert states(pool, "weights") == [last] * 3


@on_a_loop
async def test_a_replica_that_returns_gets_the_adapters_that_are_still_loaded(replicas):
    pool = replicas(2)
    async with ServicePool(pool) as services:
        for path, name in (
            *(("/load_lora_adapter", name) for name in "abc"),
            ("/v1/unload_lora_adapter", "b"),
        ):
            assert (await services.post(path, json={"lora_name": name})).ok
    kill(pids(pool)[0])
    until_replaced(pool)
    assert states(pool, "adapters") == [["a", "c"]] * 2


@pytest.mark.parametrize("trouble", ["refuses", "dies", "freezes"])
@on_a_loop
async def test_one_that_fails_an_update_is_withdrawn_and_the_call_succeeds(
    replicas, tmp_path, trouble
):
    pool = replicas(3, probe_timeout=0.5)
    sick = pids(pool)[0]
    (tmp_path / f"{'refuse' if trouble == 'refuses' else 'slow'}-{sick}").write_text("500")
    async with ServicePool(pool) as services:
        call = asyncio.ensure_future(services.post("/update_weights", json={"weight_dir": 1}))
        await eventually(lambda: updates_of(tmp_path, sick))
        if trouble != "refuses":
            (kill if trouble == "dies" else freeze)(sick)
        assert (await call).ok
        replies = await asyncio.gather(*start(services, *[{}] * 12))
    assert {reply.json()["weights"] for reply in replies} == {1}
    until_replaced(pool)
    assert (states(pool, "weights"), pool.status().restarts) == ([1] * 3, 1)


@on_a_loop
async def test_an_update_that_all_refuse_is_the_callers_fault(replicas):
    pool = replicas(2)
    async with ServicePool(pool) as services:
        reply = await services.post("/update_weights", json={"status": 404})
    assert (reply.status, reply.text()) == (404, "no such folder")
    assert (pool.status().update, pool.status().restarts) == (0, 0)


@on_a_loop
async def test_a_pause_and_a_long_update_outlast_every_time_out(replicas, tmp_path):
    pool = replicas(2, probe_timeout=0.2)

    async def let_pass(seconds):
        before = sum(slot_of(pool).state_seconds.values())
        await eventually(lambda: sum(slot_of(pool).state_seconds.values()) > before + seconds)

    async with ServicePool(pool, timeout=1, acquire_timeout=1) as services:
        await services.post("/pause?mode=keep")
        calls = start(services, *[{}] * 20)
        await let_pass(1.2)
        for pid in pids(pool):
            (tmp_path / f"slow-{pid}").touch()
        update = asyncio.ensure_future(services.post("/update_weights", json={"weight_dir": 1}))
        await let_pass(2)
        for pid in pids(pool):
            (tmp_path / f"slow-{pid}").unlink()
        assert (await update).ok
        await services.post("/resume")
        assert [(await call).json()["weights"] for call in calls] == [1] * 20
    assert (pool.status().restarts, sum(pool.status().counts.faults.values())) == (0, 0)


@on_a_loop
async def test_a_replica_that_restarts_in_a_pause_is_paused_and_then_resumed(replicas):
    pool = replicas(1)
    async with ServicePool(pool) as services:
        await services.post("/pause")
        kill(pids(pool)[0])
        await asyncio.to_thread(until_replaced, pool)
        [call] = start(services, {})
        await eventually(lambda: pool.status().leases)
        await services.post("/update_weights", json={"weight_dir": 1})
        await services.post("/resume")
        assert (await call).json()["weights"] == 1


@on_a_loop
async def test_what_the_trainers_own_pause_aborts_goes_to_the_caller(replicas, tmp_path):
    pool = replicas(2)
    job = {"id": 0, "model": "m", "until": "go", "messages": [{"content": "abcd"}]}
    async with ServicePool(pool) as services:
        call = asyncio.ensure_future(services.post("/v1/chat/completions", json=job))
        await eventually(lambda: noted(tmp_path))
        await services.post("/pause?mode=abort")
        (tmp_path / "go").touch()
        [choice] = (await call).json()["choices"]
        assert (choice["finish_reason"], choice["message"]["content"]) == ("abort", "ab")
        await services.post("/resume")
        assert sum(pool.status().counts.faults.values()) == 0
        with pytest.raises(InstanceLost, match="abort"):
            await services.post("/v1/chat/completions", json={**job, "do": "abort"})


@on_a_loop
async def test_a_pause_that_keeps_generations_excuses_no_abort(replicas, tmp_path):
    job = {"id": 0, "do": "abort", "model": "m", "messages": [{"content": "abcd"}]}
    async with ServicePool(replicas(2)) as services:
        await services.post("/pause?mode=keep")
        call = asyncio.ensure_future(services.post("/v1/chat/completions", json=job))
        await eventually(lambda: noted(tmp_path))
        await services.post("/resume")
        with pytest.raises(InstanceLost, match="abort"):
            await call


@on_a_loop
async def test_an_attached_replica_that_was_away_catches_up_before_it_serves(make_pool, tmp_path):
    with running(tmp_path) as (old, first), running(tmp_path) as (_, second):
        pool = make_pool(Attached([first, second], probe=HttpProbe()), capacity=4)
        async with ServicePool(pool) as services:
            await services.post("/load_lora_adapter", json={"lora_name": "a"})
            old.kill()
            old.wait()
            assert (await services.post("/update_weights", json={"weight_dir": 1})).ok
            with running(tmp_path, Endpoint.parse(first).port) as (new, _):
                for _ in range(5000):
                    seen = (await services.post("/work", json={}, idempotent=True)).json()
                    assert (seen["weights"], seen["adapters"]) == (1, ["a"])
                    if seen["pid"] == new.pid:
                        break
                    await asyncio.to_thread(pool.wait_ready, 60)
                assert seen["pid"] == new.pid


def test_a_transfer_over_nccl_is_refused_with_advice(replicas):
    pool = replicas(1)
    with Gateway(pool) as gateway:
        status, _, body = raw(gateway.url, "POST", "/init_broadcaster", "{}")
    error = json.loads(body)["error"]
    assert (status, error["code"]) == (400, "cannot_broadcast")
    assert "/update_weights" in error["message"]
    with pytest.raises(ConfigError, match="broadcast must list routes"):
        ServicePool(pool, broadcast="/reload")


def test_the_record_stays_small_over_thousands_of_updates():
    record, broadcasts = Record(), Broadcasts((), is_gateway=True)
    for number in range(5000):
        for path, body in (
            ("/pause", {}),
            ("/update_weights", {"weight_dir": number}),
            ("/load_lora_adapter", {"lora_name": number + 1}),
            ("/v1/unload_lora_adapter", {"lora_name": number}),
            ("/flush_cache", {}),
            ("/resume", {}),
        ):
            update = broadcasts.update_for(Call("POST", path, json=body))
            assert record.has_room_for(update)
            record.add(update)
    assert [(update.target, update.body) for update in record] == [
        ("/v1/unload_lora_adapter", b'{"lora_name": 0}'),  # which we had not loaded
        ("/update_weights", b'{"weight_dir": 4999}'),
        ("/load_lora_adapter", b'{"lora_name": 5000}'),
        ("/flush_cache", b"{}"),
    ]


def test_a_replica_whose_probe_asks_for_what_prepare_pushes_is_let_in(tmp_path):
    push = "import sys; from tests.services.test_updates import post; "
    push += 'post(sys.argv[1], "/update_weights", weight_dir=7)'
    options = ["--prepare", f"{sys.executable} -c '{push}' {{url}}"]
    with (
        running(tmp_path) as (_, url),
        command(url, *options, "--health", "/health", "--health", "/current") as next_url,
    ):
        assert state_of(next_url())["weights"] == 7


def test_the_command_can_probe_with_real_work(tmp_path):
    options = ["--health", "/work", "--health-json", '{"x": 21}', "--health-expect", '"y": 42']
    with contextlib.ExitStack() as stack:
        sick, url = stack.enter_context(running(tmp_path))
        next_url = stack.enter_context(command(url, *options, "--metrics-port", 0))
        metrics, gateway = next_url(), next_url()
        assert state_of(gateway)["pid"] == sick.pid
        (tmp_path / f"fail-{sick.pid}").write_text("200")
        until(lambda: scrape(metrics)("restarts_total"))


def test_through_the_gateway_a_path_arrives_as_it_was_sent(tmp_path):
    with running(tmp_path) as (_, url), command(f"{url}/v1") as next_url:
        gateway = next_url()
        for path in ("/inference/v1/generate", "/v1/models"):
            assert json.loads(raw(gateway, "POST", path)[2])["target"] == path


def test_no_update_however_odd_ends_the_pool_or_restarts_a_replica(replicas):
    pool = replicas(2)
    routes = ["/pause", "/resume", "/sleep", "/wake_up", "/load_lora_adapter", "/update_weights"]
    odd = [b"[]", b"\xff", b"9" * 5000, rb'{"lora_name": "\ud800", "mode": {}, "tags": [NaN]}']
    with Gateway(pool) as gateway:
        for route in routes:
            for depth in (300, 5000, 500_000):
                nested = '{"mode": ' + "[" * depth + "]" * depth + "}"
                status, _, body = raw(gateway.url, "POST", route, nested)
                assert (status, b"levels deep" in body) == (400, True)
            for header in (b"\xff", "\u20ac".encode()):
                assert raw(gateway.url, "POST", route, "{}", X_Name=header)[0] == 400
        assert pool.status().update == 0
        for route in routes:
            for body in odd:
                assert "pool_unavailable" not in str(raw(gateway.url, "POST", route, body))
        assert post(gateway.url, "/resume") == post(gateway.url, "/work") == 200
    assert pool.status().restarts == 0
