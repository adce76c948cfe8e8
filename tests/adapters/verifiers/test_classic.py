"""Real rollouts of verifiers 0.3.1, without the adapter and with it."""

import asyncio
import importlib
import inspect
import json

import aiohttp
import pytest

vf = pytest.importorskip("verifiers")
if not vf.__version__.startswith("0.3"):
    pytest.skip("`make test` runs these in a venv with verifiers 0.3.1", allow_module_level=True)

from datasets import Dataset

from envpool_mgr import Endpoint, Gateway, PoolUnavailable
from envpool_mgr_adapters._rollouts import policy
from envpool_mgr_adapters.verifiers import LOST_METRIC, Server, Service
from envpool_mgr_adapters.verifiers.classic import PooledToolEnv, RolloutLost, pooled_reward
from tests.support.services import eventually, noted, on_a_loop, pids

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

DATA = Dataset.from_list([{"question": '{"x": 21}', "answer": "42"}])


def plain_env(world, **options):
    async def post(name, job):
        async with aiohttp.ClientSession() as session:
            return (await (await session.post(f"{world.urls[name]}/work", json=job)).json())["y"]

    async def double(x: int) -> str:
        """Doubles a number."""
        try:
            return str(await post("sim", {"x": x}))
        except aiohttp.ClientError as error:
            raise vf.InfraError(str(error)) from error

    async def right(completion, answer):
        return await post("rubric", {"x": 0.5 * (completion[-1].content == answer)})

    return vf.ToolEnv(dataset=DATA, tools=[double], rubric=vf.Rubric([right]), **options)


async def double(server: Server, x: int, status: int = 200, do: str = "", until: str = "") -> str:
    """Doubles a number."""
    if do == "raise":
        raise RolloutLost("the disk is full")
    if do == "declare":
        return server.fail("the disk is full")
    job = {"x": x, "id": "tool", "status": status, "do": do, "until": until}
    reply = await server.post("/work", json=job)
    if not reply.ok:
        raise ValueError(f"the server says {reply.status}")
    return str(reply.json()["y"])


def pooled_env(rubric=None, **options):
    @pooled_reward(rubric or Service("rubric", timeout=1))
    async def right(completion, answer, server):
        reply = await server.post("/work", json={"x": 0.5 * (completion[-1].content == answer)})
        return reply.json()["y"]

    options = {"dataset": DATA, "tools": [double], "rubric": vf.Rubric([right]), **options}
    return PooledToolEnv(Service("sim", timeout=4, clean=False), **options)


async def run(env, url, *variants):
    """One group, with a rollout for each set of further arguments."""
    client = vf.ClientConfig(api_base_url=f"{url}/policy/v1", api_key_var="NO_KEY", max_retries=0)
    prompts = [json.dumps({"x": 21, **variant}) for variant in variants or [{}]]
    inputs = [
        {"prompt": [{"role": "user", "content": prompt}], "answer": "42", "example_id": 0}
        for prompt in prompts
    ]
    try:
        return await env.run_group(inputs, client, "m", {}, state_columns=["advantage"])
    finally:
        await Service.close_all()


def outcome(output):
    """Its reward, or the type of its error."""
    return output["error"]["error"] if output["error"] else output["reward"]


@pytest.mark.parametrize(
    ("server", "how", "options", "without"),
    [
        ("sim", "dies", {}, 0),
        ("sim", "hangs", {"timeout_seconds": 3}, 0),
        ("rubric", "refuses", {}, 0),
        ("model", "refuses", {}, "ModelError"),
        ("model", "hangs", {"timeout_seconds": 6}, 0),
    ],
)
@on_a_loop
async def test_an_outage_is_scored_only_without_the_adapter(world, server, how, options, without):
    env = plain_env(world, **options)
    assert outcome(*await run(env, world.urls["model"])) == 1
    world.break_server(server, how)
    assert outcome(*await run(env, world.urls["model"])) == without

    await asyncio.to_thread(world.pools[server].wait_ready, 60)
    (world.folder / "heard").unlink()
    world.break_server(server, how)
    if server == "model":  # the gateway's restart of the model must fit into the rollout's time
        options = {"timeout_seconds": 60}
    async with world.gateway() as gateway:
        [output] = await run(pooled_env(**options), gateway.url)
    assert outcome(output) == 1
    assert set(world.heard()) == {'{"x": 21}', "42"}
    # A call that hangs past verifiers' limit costs the rollout.
    metrics, losses = output["metrics"], int((server, how) == ("sim", "hangs"))
    assert (metrics[LOST_METRIC], metrics[f"{LOST_METRIC}/timeout"]) == (losses, losses)
    assert [pool.status().leases for pool in world.pools.values()] == [0, 0, 0]


@on_a_loop
async def test_a_rubric_that_hangs_is_failed_over_or_else_is_an_error(world):
    world.break_server("rubric", "hangs")
    assert outcome(*await run(pooled_env(), world.urls["model"])) == 1
    (world.folder / "no-boot").touch()
    world.break_server("rubric", "refuses")
    env = pooled_env(Service("rubric", acquire_timeout=0.2))
    assert outcome(*await run(env, world.urls["model"])) == "RolloutLost"


@on_a_loop
async def test_a_lost_rollout_does_not_shift_its_group_and_own_errors_reach_the_model(world):
    variants = [{}, {"status": 422}, {"do": "raise"}, {"do": "declare"}, {"do": "exit"}, {}]
    outputs = await run(pooled_env(), world.urls["model"], *variants)
    assert [outcome(output) for output in outputs] == [1, 0, "RolloutLost", "RolloutLost", 0, 1]
    assert [output["advantage"] for output in outputs] == [0.5, -0.5, 0, 0, -0.5, 0.5]
    assert [output["metrics"][LOST_METRIC] for output in outputs] == [0, 0, 3, 3, 0, 0]
    *heard, killed = sorted({text for text in world.heard() if text[0] != "{"}, key=len)
    assert (heard, "brings down" in killed) == (["42", "the server says 422"], True)
    assert "server" not in (world.folder / "offered").read_text()


@on_a_loop
async def test_feedback_answers_each_turn(world):
    def feedback(reply, server):
        return None if reply == "42" else str(server.post("/work", json={"x": 21}).json()["y"])

    world.break_server("sim", "dies")
    [output] = await run(pooled_env(tools=[], feedback=feedback), world.urls["model"])
    assert (outcome(output), output["metrics"][LOST_METRIC]) == (1, 0)


@on_a_loop
async def test_what_the_policy_has_done_is_scored_on_its_own_instance_and_not_run_again(world):
    async def feedback(reply, server):
        await server.post("/sandbox", json={"session": "s", "add": 3})
        await server.post("/work", json=json.loads(reply).get("feedback", {}))

    @pooled_reward(Service("sim"), penalty=-1)
    async def total(completion, server):
        job = {"session": "s", "add": 0, **json.loads(completion[-1].content).get("grader", {})}
        return (await server.post("/sandbox", json=job)).json()["total"]

    (world.folder / f"reason-{pids(world.pools['model'])[0]}").write_text("repetition")
    env = PooledToolEnv(Service("sim"), dataset=DATA, feedback=feedback, rubric=vf.Rubric([total]))
    cases = [{}, {"feedback": {"do": "exit"}}, {"grader": {"do": "exit"}}]
    outputs = await run(env, world.urls["model"], *cases)  # a group of three on a pool of one
    assert ([outcome(output) for output in outputs], len(world.heard())) == ([3, 3, -1], 3)


@on_a_loop
async def test_averages_leave_out_what_is_lost_and_a_run_of_refusals_raises(world, capsys):
    rows = [{"question": json.dumps({"x": 21, "do": do}), "answer": "42"} for do in ("", "raise")]
    env = pooled_env(dataset=Dataset.from_list(rows), reruns=0)
    client = vf.ClientConfig(api_base_url=f"{world.urls['model']}/policy/v1", api_key_var="NO_KEY")
    results = await env.evaluate(client, "m", rollouts_per_example=2)
    importlib.import_module("verifiers.utils.eval_utils").print_rewards(results)
    metadata = results["metadata"]
    assert (metadata["avg_reward"], metadata["avg_error"], metadata["pass_at_k"]["1"]) == (
        1,
        0.5,
        1,
    )
    assert "reward: avg - 1.000" in capsys.readouterr().out
    world.break_server("rubric", "422")
    with pytest.raises(PoolUnavailable, match="status 422"):
        await env.evaluate(client, "m", num_examples=1, rollouts_per_example=2)
    await Service.close_all()


@on_a_loop
async def test_a_cancelled_rollout_gives_its_instance_back(world, monkeypatch):
    pool = world.pools["sim"]
    monkeypatch.setattr(Service, "close_all", lambda: asyncio.sleep(0))  # that would do it too
    task = asyncio.ensure_future(run(pooled_env(), world.urls["model"], *[{"until": "never"}] * 2))
    await eventually(lambda: noted(world.folder) and pool.status().waiters)
    task.cancel()
    await eventually(lambda: (pool.status().leases, pool.status().waiters) == (0, 0))
    monkeypatch.undo()
    await Service.close_all()


@pytest.mark.parametrize("size", [2])
@pytest.mark.parametrize("server", ["sim", "rubric"])
@on_a_loop
async def test_one_of_two_servers_answers_500(world, server):
    world.break_server(server, "500")
    outputs = await run(pooled_env(), world.urls["model"], *[{}] * 8)
    assert ([outcome(output) for output in outputs], len(world.heard())) == ([1] * 8, 16)
    assert world.pools[server].status().counts.faults["bad_data"] > 0


@on_a_loop
async def test_an_aborted_generation_is_asked_for_again(world):
    world.break_server("model", "aborts")
    [output] = await run(pooled_env(), world.urls["model"])
    assert (outcome(output), output["metrics"][LOST_METRIC], len(world.heard())) == (1, 0, 3)


@pytest.mark.parametrize("how", ["hangs", "is away"])
@on_a_loop
async def test_rollouts_wait_for_the_model_and_say_so(world, monkeypatch, caplog, how):
    monkeypatch.setattr(policy, "_SILENT_SECONDS", 2)
    async with world.gateway() as gateway:
        url = world.urls["model"] if how == "hangs" else gateway.url
    world.break_server("model", "hangs")
    hasty = pooled_env(reruns=0, model_timeout=0.2, outage_timeout=0)
    assert outcome(*await run(hasty, url)) == "RolloutLost"
    waiting = asyncio.ensure_future(run(pooled_env(reruns=0), url))
    await eventually(lambda: "Waiting for the model 'm'" in caplog.text)
    next(world.folder.glob("hang-*")).unlink()
    async with Gateway(world.pools["model"], port=Endpoint.parse(gateway.url).port):
        assert outcome(*await waiting) == 1


def test_the_v1_half_says_which_to_use():
    with pytest.raises(ImportError, match=r"import envpool_mgr_adapters\.verifiers\.classic"):
        importlib.import_module("envpool_mgr_adapters.verifiers.v1")


@pytest.mark.parametrize("name", ["_run_rollout_state", "_run_group_states"])
def test_verifiers_still_calls_the_private_methods_that_we_override(name):
    assert name in vars(PooledToolEnv)
    assert f"self.{name}" in inspect.getsource(vf.Environment)
