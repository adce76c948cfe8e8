"""Servers that stay up and answer wrongly."""

import asyncio
import contextlib
import json
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from envpool_mgr import Attached, ConfigError, Gateway, HttpProbe, InstanceLost, ServicePool
from envpool_mgr._services.aborts import StreamWatch, abort_in
from tests.support import slot_of
from tests.support.services import (
    client_of,
    command,
    eventually,
    in_parallel,
    noted,
    on_a_loop,
    pids,
    raw,
    running,
    said,
    start,
)

openai = pytest.importorskip("openai")


def faults(pool):
    return sum(pool.status().counts.faults.values())


def restarts(pool):
    return [sum(slot.restarts.values()) for slot in pool.status().slots]


def runs_on(folder, pid):
    return sum(int(ran_on) == pid for _, ran_on in noted(folder))


def doubling(services, **options):
    async def double(x):
        job = {"x": x, "id": x, "sleep": 0.005}
        return await services.post("/work", json=job, **{"idempotent": True, **options})

    return double


@on_a_loop
async def test_one_that_answers_500_at_once_costs_no_request_and_is_restarted(replicas, tmp_path):
    pool = replicas(3)
    sick = pids(pool)[0]
    (tmp_path / f"fail-{sick}").write_text("500")
    async with ServicePool(pool) as services:
        replies = await in_parallel(doubling(services), total=1000, at_once=16)
        assert [reply.json()["y"] for reply in replies] == list(range(0, 2000, 2))
        assert restarts(pool) == [1, 0, 0]
        assert runs_on(tmp_path, sick) < 100

        await eventually(lambda: slot_of(pool).state == "ready")
        for _ in range(100):
            if 0 in {r.slot for r in await in_parallel(doubling(services), total=16, at_once=8)}:
                break
        assert not slot_of(pool).on_trial


@pytest.mark.parametrize("status", [500, 502, 504])
@on_a_loop
async def test_a_request_that_fails_alike_gets_its_reply_and_harms_nobody(
    replicas, tmp_path, status
):
    pool = replicas(3)
    async with ServicePool(pool) as services:
        work = start(services, *[{"until": "go", "x": 1}] * 6)
        for number in range(4):
            reply = await services.post(
                "/work", json={"status": status, "id": number, "x": 3}, idempotent=True
            )
            assert (reply.status, reply.json()["y"]) == (status, 6)
        (tmp_path / "go").touch()
        assert [(await call).json()["y"] for call in work] == [2] * 6
    assert set(Counter(number for number, _ in noted(tmp_path)).values()) == {3}
    assert (restarts(pool), faults(pool)) == ([0, 0, 0], 0)
    assert not any(slot.state_seconds["suspect"] for slot in pool.status().slots)


def test_a_route_for_which_all_answer_502_restarts_nobody(replicas):
    pool = replicas(3)
    with Gateway(pool) as gateway:
        assert {raw(gateway.url, "POST", "/work", '{"do": 502}')[0] for _ in range(40)} == {502}
    assert restarts(pool) == [0, 0, 0]


@on_a_loop
async def test_what_is_not_repeatable_is_sent_once_and_still_shows_an_outlier(replicas, tmp_path):
    pool = replicas(3)
    (tmp_path / f"fail-{pids(pool)[0]}").write_text("500")
    async with ServicePool(pool) as services:
        for batch in range(200):
            jobs = [{"id": f"{batch}.{number}", "sleep": 0.005} for number in range(6)]
            replies = await asyncio.gather(*start(services, *jobs))
            assert all(reply.ok or reply.slot == 0 for reply in replies)
            if any(restarts(pool)):
                break
    assert restarts(pool) == [1, 0, 0]
    assert set(Counter(name for name, _ in noted(tmp_path)).values()) == {1}


@on_a_loop
async def test_two_sick_of_three_cost_few_requests_and_one_at_a_time_is_out(make_pool, tmp_path):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(running(tmp_path)) for _ in range(3)]
        pool = make_pool(Attached([url for _, url in servers], probe=HttpProbe()), capacity=8)
        for process, _ in servers[:2]:
            (tmp_path / f"fail-{process.pid}").write_text("500")
        async with ServicePool(pool) as services:
            replies = await in_parallel(doubling(services), total=500, at_once=4)
        assert all(reply.ok for reply in replies)
        assert sorted(map(bool, restarts(pool))) == [False, False, True]


@pytest.mark.parametrize("trouble", ["hang", "fail"])
@on_a_loop
async def test_an_attached_replica_stays_out_until_it_does_real_work(make_pool, tmp_path, trouble):
    with running(tmp_path) as (sick, first), running(tmp_path) as (_, second):
        backend = Attached([first, second], probe=HttpProbe())
        pool = make_pool(backend, capacity=4, backoff=0.01, max_backoff=0.02)
        (order := tmp_path / f"{trouble}-{sick.pid}").write_text("500")

        async def batches_until(condition):
            slots = set()
            for _ in range(2000):
                slots |= {r.slot for r in await in_parallel(double, total=8, at_once=4)}
                if condition(slots):
                    return slots
            raise AssertionError("the condition never came true")

        async with ServicePool(pool, timeout=0.5) as services:
            double = doubling(services)
            await batches_until(lambda _: slot_of(pool).restarts["faulted"])
            before, sent = slot_of(pool).restarts["faulted"], runs_on(tmp_path, sick.pid)
            # With so long a time-out, a batch that waited for the sick one would never end.
            double = doubling(services, timeout=3600 if trouble == "hang" else None)
            trials = 1 if trouble == "hang" else 3
            assert await batches_until(lambda _: runs_on(tmp_path, sick.pid) >= sent + trials) == {
                1
            }
            assert slot_of(pool).on_trial
            assert slot_of(pool).restarts["faulted"] >= before + trials - 1
            order.unlink()
            await batches_until(lambda slots: 0 in slots)
        assert sick.poll() is None


@pytest.mark.parametrize("stream", [False, True])
def test_half_written_completions_never_pass_as_whole(replicas, tmp_path, stream):
    pool, text = replicas(3), "one two three four"
    (tmp_path / f"fail-{pids(pool)[0]}").write_text("abort")
    with (
        Gateway(pool, whole_streams=True) as gateway,
        client_of(gateway.url) as client,
        ThreadPoolExecutor(8) as threads,
    ):
        assert set(threads.map(lambda _: said(client, text, stream), range(80))) == {text}
    assert pool.status().counts.faults["bad_data"] > 0


@on_a_loop
async def test_an_error_chunk_in_mid_stream_is_a_fault(replicas):
    pool = replicas(2)
    job = {"model": "m", "stream": True, "do": "abort", "messages": [{"content": "a b c d"}]}
    async with (
        ServicePool(pool) as services,
        services.stream("POST", "/v1/chat/completions", json=job, idempotent=True) as reply,
    ):
        with pytest.raises(InstanceLost, match="error chunk"):
            [part async for part in reply]
    assert (pool.status().counts.faults["bad_data"], pool.status().leases) == (1, 0)


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


ABORTS = {
    "OpenAI": ("/v1/completions", '{"choices": [{}, {"finish_reason": "abort"}]}'),
    "SGLang": ("/generate", '{"meta_info": {"finish_reason": {"type": "abort"}}}'),
    "SGLang, batch": ("/generate", '[{}, {"meta_info": {"finish_reason": {"type": "abort"}}}]'),
    "SGLang, stream": ("/generate", events({"meta_info": {"finish_reason": {"type": "abort"}}})),
    "responses": ("/v1/responses", '{"status": "cancelled"}'),
    "responses, stream": (
        "/v1/responses",
        "event: response.failed\n" + events({"response": {"status": "failed"}}),
    ),
    "vLLM, stream": ("/v1/completions", events({"error": {"code": 500}})),
}


def test_each_servers_way_to_abort_fails_over(replicas, tmp_path):
    pool = replicas(2)
    for name, (path, bad) in ABORTS.items():
        pool.wait_ready(60)
        (tmp_path / f"fail-{pids(pool)[0]}").write_text("abort")
        with Gateway(pool) as gateway:
            before = faults(pool)
            for _ in range(200):
                status, _, body = raw(
                    gateway.url, "POST", path, json.dumps({"good": "{}", "bad": bad})
                )
                assert (status, body) == (200, b"{}"), name
                if faults(pool) > before:
                    break
            assert faults(pool) > before, name


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"text": 'finish_reason: "abort"', "finish_reason": "length"}]},
        {"status": "failed", "error": "the unit tests failed"},
        {"choices": "abort"},
        ["abort", None],
    ],
)
def test_a_reply_that_only_speaks_of_failure_is_no_abort(reply):
    assert abort_in(json.dumps(reply).encode(), creates_response=False) is None


def test_an_abort_is_found_wherever_the_stream_is_split():
    stream = events({"error": None}, {"choices": [{"finish_reason": "abort"}]}).encode()
    for cut in range(1, len(stream)):
        watch = StreamWatch(creates_response=False)
        watch.feed(stream[:cut])
        assert watch.abort is None or cut == len(stream) - 1
        watch.feed(stream[cut:])
        assert watch.abort == "its finish reason is 'abort'"


@on_a_loop
async def test_an_abort_that_cannot_be_repeated_raises(replicas, tmp_path):
    job = {"id": 0, "do": "abort", "bad": ABORTS["OpenAI"][1]}
    async with ServicePool(replicas(2)) as services:
        with pytest.raises(InstanceLost, match=r"idempotent=True.*'abort'"):
            await services.post("/v1/completions", json=job)
    assert len(noted(tmp_path)) == 1


@on_a_loop
async def test_an_error_in_a_tools_stream_is_its_answer(replicas):
    pool, text = replicas(1), events({"jsonrpc": "2.0", "error": {"message": "NameError"}})
    async with ServicePool(pool) as services:
        assert (await services.post("/tool", json={"good": text}, idempotent=True)).text() == text
        async with services.stream("POST", "/tool", json={"good": text}) as reply:
            assert b"".join([part async for part in reply]).decode() == text
    assert faults(pool) == 0


def has_no_score(reply):
    return reply.json().get("score", 0) is None


SCORING = {"good": '{"score": 1}', "bad": '{"score": null}'}


@on_a_loop
async def test_fault_on_names_any_other_reply(replicas, tmp_path):
    pool = replicas(2)
    (tmp_path / f"fail-{pids(pool)[0]}").write_text("abort")
    original = ServicePool(pool, fault_on=lambda reply: has_no_score(reply))
    async with pickle.loads(pickle.dumps(original)) as services:
        for _ in range(6):
            reply = await services.post("/generate", json=SCORING, idempotent=True)
            assert reply.json() == {"score": 1}
    assert pool.status().counts.faults["bad_data"] > 0
    with pytest.raises(ConfigError, match="fault_on"):
        ServicePool(pool, fault_on=ValueError)


def test_the_command_takes_fault_on(tmp_path):
    with running(tmp_path) as (sick, first), running(tmp_path) as (_, second):
        (tmp_path / f"fail-{sick.pid}").write_text("abort")
        with command(first, second, "--fault-on", f"{__name__}:has_no_score") as next_url:
            url, job = next_url(), json.dumps({**SCORING, "id": 0})
            for _ in range(500):
                assert raw(url, "POST", "/generate", job)[2] == b'{"score": 1}'
                if runs_on(tmp_path, sick.pid):
                    break
        assert runs_on(tmp_path, sick.pid)
