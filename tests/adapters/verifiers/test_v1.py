"""Real rollouts of verifiers 0.4, without the adapter and with it."""

import asyncio
import contextlib
import importlib
import json
import multiprocessing

import pytest

from envpool_mgr import Endpoint, Gateway, PoolUnavailable
from envpool_mgr_adapters._rollouts import policy
from tests.support import kill, language_model

pytest.importorskip("verifiers", minversion="0.4")

import verifiers.v1 as vf
from verifiers.v1.clients import train
from verifiers.v1.serve.client import EnvClient
from verifiers.v1.serve.pool import serve_env
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from envpool_mgr_adapters.verifiers import LOST_METRIC, Service
from envpool_mgr_adapters.verifiers.v1 import PooledTask, pooled_reward
from tests.support.services import backend, eventually, in_parallel, noted, on_a_loop, pids

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

PLAIN, POOLED = "plain_doubling", "pooled_doubling"
HASTY = {"reruns": 0, "outage_timeout": 0}


def config_of(taskset, *, mcp=False, tool_timeout=600, own=None, **timeout):
    harness = {"id": "mcp_chat" if mcp or taskset == PLAIN else taskset}
    agent = {"runtime": {"type": "subprocess"}, "timeout": timeout}
    agent["harness"] = {**harness, "tool_timeout": tool_timeout}
    return resolve_env_config({"taskset": {"id": taskset}, "agent": agent, **(own or {})})


def client_of(url):
    return vf.EvalClientConfig(base_url=f"{url}/policy/v1", api_key_var="NO_KEY")


@contextlib.asynccontextmanager
async def serving(url, taskset, client=None, **options):
    """Gives a function that runs one episode."""
    env = load_environment(config_of(taskset, **options))
    context, [task] = vf.ModelContext("m", client or client_of(url)), env.taskset

    def run(task=task, **arguments):
        return env.run_episode(task.with_data(prompt=json.dumps({"x": 21, **arguments})), context)

    async with env.serving():
        yield run


def outcome(episode):
    """Its reward, or the type of its error."""
    [trace] = episode.traces
    return trace.reward if episode.ok else trace.last_error.type


@pytest.mark.parametrize(
    ("server", "how", "options", "without"),
    [
        ("sim", "dies", {}, 0),
        ("sim", "hangs", {"rollout": 6}, 0),
        ("rubric", "refuses", {}, "TaskError"),
        ("rubric", "hangs", {"scoring": 4}, 0),
        ("model", "refuses", {}, "ProviderError"),
        ("model", "hangs", {"rollout": 6}, 0),
    ],
)
@on_a_loop
async def test_an_outage_is_scored_only_without_the_adapter(world, server, how, options, without):
    async with serving(world.urls["model"], PLAIN, **options) as run:
        assert outcome(await run()) == 1
        world.break_server(server, how)
        assert outcome(await run()) == without

    await asyncio.to_thread(world.pools[server].wait_ready, 60)
    (world.folder / "heard").unlink()
    if server == "model":  # the gateway's restart of the model must fit into the rollout's time
        options = {"rollout": 60}
    async with world.gateway() as gateway, serving(gateway.url, POOLED, **options) as run:
        world.break_server(server, how)
        episode = await run()
    assert outcome(episode) == 1
    assert set(world.heard()) == {'{"x": 21}', "42"}
    # A call that hangs past verifiers' limit costs the rollout. A grader's does not.
    metrics, losses = episode.traces[0].metrics, int((server, how) == ("sim", "hangs"))
    assert (metrics[LOST_METRIC], metrics[f"{LOST_METRIC}/timeout"]) == (losses, losses)
    assert [pool.status().leases for pool in world.pools.values()] == [0, 0, 0]


@pytest.mark.long
@on_a_loop
async def test_a_tool_call_that_hangs_is_sent_six_times_only_without_the_adapter(world):
    world.break_server("sim", "hangs")
    async with serving(world.urls["model"], PLAIN, tool_timeout=0.5) as run:
        await run()
    assert len(noted(world.folder)) == 6
    async with serving(world.urls["model"], POOLED, mcp=True, tool_timeout=6) as run:
        assert outcome(await run()) == 1
    # It hangs, resumes, is timed to see whether the policy has stalled, and is run again.
    assert len(noted(world.folder)) == 6 + 4


@pytest.mark.parametrize("mcp", [False, True])
@on_a_loop
async def test_the_model_hears_of_its_own_errors_and_of_no_outage(world, mcp):
    async with serving(world.urls["model"], POOLED, mcp=mcp) as run:
        assert outcome(await run(x="many")) == outcome(await run(status=422)) == 0
        world.break_server("sim", "dies")
        resumed, killer = await run(), await run(do="exit")
        losses = [await run(do=how) for how in ("raise", "declare")[mcp:]]
    assert (outcome(resumed), resumed.traces[0].metrics[LOST_METRIC]) == (1, 0)
    assert (outcome(killer), killer.traces[0].metrics[LOST_METRIC]) == (0, 0)
    for lost in losses:
        assert (outcome(lost), lost.traces[0].metrics[LOST_METRIC]) == ("RolloutLost", 3)
        assert not any(lost.traces[0].rewards.values())
    answers = [text for text in world.heard() if not text.startswith("{")]
    assert answers[0].startswith("Wrong arguments for double: x: Input should be a valid integer")
    assert answers[1:3] == ["the server says 422", "42"]
    assert ["brings down" in text for text in answers[3:]] == [True]
    offered = (world.folder / "offered").read_text()
    assert ("The number" in offered, "server" in offered) == (True, False)


@pytest.mark.parametrize(("how", "options"), [("refuses", {}), ("hangs", {"rollout": 1})])
@on_a_loop
async def test_without_a_gateway_a_lost_model_is_a_typed_error(world, how, options):
    world.break_server("model", how)
    async with serving(world.urls["model"], POOLED, own=HASTY, **options) as run:
        assert outcome(await run()) == "RolloutLost"


@on_a_loop
async def test_with_no_instance_in_time_it_is_an_error_and_is_not_run_again(world):
    class Hasty(importlib.import_module(POOLED).Doubling):
        service = Service("sim", acquire_timeout=0.1)

    with world.pools["sim"].lease():
        async with serving(world.urls["model"], POOLED) as run:
            episode = await run(Hasty(vf.TaskData()))
    assert (episode.ok, [error.type for error in episode.errors]) == (False, ["RolloutLost"])


@on_a_loop
async def test_feedback_answers_each_turn_on_one_instance(world):
    class Talk(PooledTask[vf.TaskData]):
        service = Service("sim")

        def feedback(self, trace, server):
            answer = server.post("/work", json={"x": trace.num_turns}).json()
            trace.info.setdefault("pids", []).append(answer["pid"])
            return str(answer["y"]) if trace.num_turns < 3 else None

        @vf.reward
        async def right(self, trace: vf.Trace) -> float:
            return float(trace.last_reply == "4" and len(set(trace.info["pids"])) == 1)

    world.break_server("sim", "dies")
    async with serving(world.urls["model"], POOLED) as run:
        episode = await run(Talk(vf.TaskData()))
    assert (outcome(episode), episode.traces[0].metrics[LOST_METRIC]) == (1, 0)


@pytest.mark.parametrize("size", [2])
@on_a_loop
async def test_what_the_policy_has_done_is_scored_on_its_own_instance_and_not_run_again(world):
    class Coding(PooledTask[vf.TaskData]):
        service = Service("sim", timeout=20)

        async def feedback(self, reply, server):
            await server.post("/sandbox", json={"session": "s", "add": 3})
            await server.post("/work", json=json.loads(reply).get("feedback", {}))

        @pooled_reward(Service("sim"), penalty=-1)
        async def total(self, trace: vf.Trace, server) -> float:
            job = {"session": "s", "add": 0, **json.loads(trace.last_reply).get("grader", {})}
            return (await server.post("/sandbox", json=job)).json()["total"]

    (world.folder / f"reason-{pids(world.pools['model'])[0]}").write_text("repetition")
    cases = [{}, {}, {}, {"feedback": {"do": "exit"}}, {"grader": {"do": "exit"}}]
    async with serving(world.urls["model"], POOLED) as run:
        episodes = [await run(Coding(vf.TaskData()), **case) for case in cases]
    assert ([outcome(each) for each in episodes], len(world.heard())) == ([3, 3, 3, 3, -1], 5)


@pytest.mark.long
@on_a_loop
async def test_a_policy_that_stalls_until_its_time_is_up_is_scored_and_not_run_again(world):
    async with serving(world.urls["model"], POOLED) as run:
        assert outcome(await run()) == 1
    async with serving(world.urls["model"], POOLED, rollout=6) as run:
        episodes = [await run(until="never"), await run(sleep=6.5)]
    assert [(outcome(e), e.traces[0].metrics[LOST_METRIC]) for e in episodes] == [(0, 0)] * 2


@on_a_loop
async def test_a_slow_call_has_the_whole_time_out_of_its_service(world):
    async with serving(world.urls["model"], POOLED, tool_timeout=1) as run:
        assert outcome(await run(sleep=1)) == 1


@on_a_loop
async def test_a_run_whose_rows_are_all_refused_raises(world):
    async def evaluate():
        async with serving(world.urls["model"], POOLED) as run:
            assert [outcome(await run()) for _ in range(2)] == ["RolloutLost"] * 2

    world.break_server("rubric", "422")
    with pytest.raises(PoolUnavailable, match=r"2 of the last 2 .* status 422"):
        await evaluate()
    assert len(world.heard()) == 4  # a refused answer is not generated again


@on_a_loop
async def test_a_cancelled_rollout_gives_its_instance_back(world):
    pool = world.pools["sim"]
    async with serving(world.urls["model"], POOLED) as run:
        tasks = [asyncio.ensure_future(run(until="never")) for _ in range(2)]
        await eventually(lambda: noted(world.folder) and pool.status().waiters)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        # The rollouts have their own connection to the pool, which a `status` can overtake.
        await eventually(lambda: (pool.status().leases, pool.status().waiters) == (0, 0))
        assert outcome(await run()) == 1


@pytest.mark.long
@on_a_loop
async def test_several_env_server_workers_share_one_pool(world):
    context = multiprocessing.get_context("spawn")
    addresses = context.Queue()
    options = {"max_workers": 2, "elastic": False, "address": "tcp://127.0.0.1:*"}
    server = context.Process(
        target=serve_env,
        kwargs={**options, "address_queue": addresses, "config": config_of(POOLED)},
    )
    server.start()
    try:
        client = EnvClient(addresses.get(timeout=100))
        world.break_server("sim", "dies")
        model, data = client_of(world.urls["model"]), {"prompt": '{"x": 21}'}
        runs = [client.run(model, "m", vf.SamplingConfig(), data) for _ in range(8)]
        episodes = await asyncio.gather(*runs)
        await client.close()
    finally:
        server.terminate()
        server.join(60)
    assert [outcome(episode) for episode in episodes] == [1] * 8
    assert len({episode.traces[0].info["worker"] for episode in episodes}) == 2
    assert sum(episode.traces[0].metrics[LOST_METRIC] for episode in episodes) == 0


@pytest.mark.parametrize("size", [2])
@pytest.mark.parametrize("server", ["sim", "rubric"])
@on_a_loop
async def test_one_of_two_servers_answers_500(world, server):
    world.break_server(server, "500")
    async with serving(world.urls["model"], POOLED) as run:
        episodes = await asyncio.gather(*(run() for _ in range(8)))
    assert ([outcome(episode) for episode in episodes], len(world.heard())) == ([1] * 8, 16)
    assert world.pools[server].status().counts.faults["bad_data"] > 0


@on_a_loop
async def test_an_aborted_generation_is_asked_for_again_and_an_odd_ending_is_scored(world):
    async with serving(world.urls["model"], POOLED) as run:
        world.break_server("model", "aborts")
        aborted = await run()
        (world.folder / f"reason-{pids(world.pools['model'])[0]}").write_text("content_filter")
        odd = await run()
    results = [(outcome(each), each.traces[0].metrics[LOST_METRIC]) for each in (aborted, odd)]
    assert results == [(1, 0), (1, 0)]
    assert len(world.heard()) == 5


@on_a_loop
async def test_with_the_training_client_an_aborted_generation_is_a_loss(world):
    class Speaking(PooledTask[vf.TaskData]):
        @vf.reward
        async def one(self, trace: vf.Trace) -> float:
            return 1.0

    language_model.tokenizer().save_pretrained(folder := str(world.folder / "tokenizer"))
    url = f"{world.urls['model']}/policy/v1"
    client = vf.TrainClientConfig(base_url=url, api_key_var="NO_KEY", renderer_model_name=folder)
    world.break_server("model", "aborts")
    async with serving(url, POOLED, client) as run:
        episode = await run(Speaking(vf.TaskData()))
    assert (outcome(episode), episode.traces[0].metrics[LOST_METRIC]) == (1, 1)
    assert "aborted" in episode.errors[0].message
    assert (
        train.response_from_generate({"finish_reason": "repetition"}, "m").finish_reason == "stop"
    )


@pytest.mark.parametrize("how", ["hangs", "is away"])
@on_a_loop
async def test_rollouts_wait_for_the_model_and_say_so(world, monkeypatch, caplog, how):
    monkeypatch.setattr(policy, "_SILENT_SECONDS", 2)
    async with world.gateway() as gateway:
        url = world.urls["model"] if how == "hangs" else gateway.url
    world.break_server("model", "hangs")
    async with serving(url, POOLED, own={"reruns": 0}) as run:
        waiting = asyncio.ensure_future(run())
        await eventually(lambda: "Waiting for the model 'm'" in caplog.text)
        next(world.folder.glob("hang-*")).unlink()
        async with Gateway(world.pools["model"], port=Endpoint.parse(gateway.url).port):
            assert outcome(await waiting) == 1


@on_a_loop
async def test_kills_under_128_rollouts_change_no_reward_and_add_no_request(world, make_pool):
    pool = make_pool(backend(world.folder), size=3, capacity=8)

    class Adding(PooledTask[vf.TaskData]):
        service = Service(pool)

        async def feedback(self, trace, server):
            job = {"session": trace.id, "add": json.loads(self.data.prompt)["x"], "sleep": 0.01}
            total = (await server.post("/sandbox", json=job)).json()["total"]
            return str(total) if trace.num_turns < 3 else None

        @vf.reward
        async def total(self, trace: vf.Trace) -> float:
            return float(trace.last_reply)

    async def one(number):
        if number % 25 == 24 and (slot := pool.status().slots[number % 3]).state == "ready":
            kill(slot.pid)
        return outcome(await run(Adding(vf.TaskData()), x=number))

    async with serving(world.urls["model"], POOLED) as run:
        rewards = await in_parallel(one, total=128, at_once=16)
    assert (rewards, len(world.heard())) == (list(range(0, 256, 2)), 3 * 128)
    assert pool.status().counts.resumes["resumed"] > 3


def test_the_classic_half_says_which_to_use():
    with pytest.raises(ImportError, match=r"import envpool_mgr_adapters\.verifiers\.v1"):
        importlib.import_module("envpool_mgr_adapters.verifiers.classic")
