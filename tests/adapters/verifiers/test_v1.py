"""Real rollouts of verifiers 0.4, without the adapter and with it."""

import asyncio
import contextlib
import importlib
import json
import multiprocessing

import pytest

pytest.importorskip("verifiers", minversion="0.4")

import verifiers.v1 as vf
from verifiers.v1.serve.client import EnvClient
from verifiers.v1.serve.pool import serve_env
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from envpool_mgr_adapters.verifiers import LOST_METRIC, Service
from envpool_mgr_adapters.verifiers.v1 import PooledTask
from tests.support.services import eventually, noted, on_a_loop

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

PLAIN, POOLED = "plain_doubling", "pooled_doubling"


def config_of(taskset, *, mcp=False, tool_timeout=600, reruns=None, **timeout):
    harness = {"id": "mcp_chat" if mcp or taskset == PLAIN else taskset}
    agent = {"runtime": {"type": "subprocess"}, "timeout": timeout}
    agent["harness"] = {**harness, "tool_timeout": tool_timeout}
    own = {} if reruns is None else {"reruns": reruns}
    return resolve_env_config({"taskset": {"id": taskset}, "agent": agent, **own})


def client_of(url):
    return vf.EvalClientConfig(base_url=f"{url}/policy/v1", api_key_var="NO_KEY")


@contextlib.asynccontextmanager
async def serving(url, taskset, **options):
    """Gives a function that runs one episode."""
    env = load_environment(config_of(taskset, **options))
    context, [task] = vf.ModelContext("m", client_of(url)), env.taskset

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
    async with world.gateway() as gateway, serving(gateway.url, POOLED, **options) as run:
        world.break_server(server, how)
        episode = await run()
    assert outcome(episode) == 1
    assert set(world.heard()) == {'{"x": 21}', "42"}
    assert episode.traces[0].metrics[LOST_METRIC] >= (server == "sim")
    assert [pool.status().leases for pool in world.pools.values()] == [0, 0, 0]


@on_a_loop
async def test_a_tool_call_that_hangs_is_sent_six_times_only_without_the_adapter(world):
    world.break_server("sim", "hangs")
    async with serving(world.urls["model"], PLAIN, tool_timeout=0.5) as run:
        await run()
    assert len(noted(world.folder)) == 6
    async with serving(world.urls["model"], POOLED, mcp=True, tool_timeout=2, reruns=0) as run:
        assert outcome(await run()) == "RolloutLost"
    assert len(noted(world.folder)) == 7


@pytest.mark.parametrize("mcp", [False, True])
@on_a_loop
async def test_the_model_hears_of_its_own_errors_and_of_no_outage(world, mcp):
    async with serving(world.urls["model"], POOLED, mcp=mcp) as run:
        assert outcome(await run(x="many")) == outcome(await run(status=422)) == 0
        world.break_server("sim", "dies")
        rerun, lost = await run(), await run(do="exit")
    assert (outcome(rerun), rerun.traces[0].metrics[LOST_METRIC]) == (1, 1)
    assert (outcome(lost), lost.traces[0].metrics[LOST_METRIC]) == ("RolloutLost", 3)
    assert not any(lost.traces[0].rewards.values())
    answers = [text for text in world.heard() if not text.startswith("{")]
    assert answers[0].startswith("Wrong arguments for double: x: Input should be a valid integer")
    assert answers[1:] == ["the server says 422", "42"]
    offered = (world.folder / "offered").read_text()
    assert ("The number" in offered, "server" in offered) == (True, False)


@pytest.mark.parametrize(("how", "options"), [("refuses", {}), ("hangs", {"rollout": 1})])
@on_a_loop
async def test_without_a_gateway_a_lost_model_is_a_typed_error(world, how, options):
    world.break_server("model", how)
    async with serving(world.urls["model"], POOLED, reruns=0, **options) as run:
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
    assert (outcome(episode), episode.traces[0].metrics[LOST_METRIC]) == (1, 1)


@on_a_loop
async def test_a_cancelled_rollout_gives_its_instance_back(world):
    pool = world.pools["sim"]
    async with serving(world.urls["model"], POOLED) as run:
        tasks = [asyncio.ensure_future(run(until="never")) for _ in range(2)]
        await eventually(lambda: noted(world.folder) and pool.status().waiters)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert (pool.status().leases, pool.status().waiters) == (0, 0)
        assert outcome(await run()) == 1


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
    assert sum(episode.traces[0].metrics[LOST_METRIC] for episode in episodes) == 1


def test_the_classic_half_says_which_to_use():
    with pytest.raises(ImportError, match=r"import envpool_mgr_adapters\.verifiers\.v1"):
        importlib.import_module("envpool_mgr_adapters.verifiers.classic")
