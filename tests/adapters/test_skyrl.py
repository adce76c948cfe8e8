"""The real skyrl-gym, on real server processes."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest

skyrl_gym = pytest.importorskip("skyrl_gym")

from envpool_mgr import FAULT_KEY
from envpool_mgr_adapters._rollouts import LOST_METRIC
from envpool_mgr_adapters.skyrl import PooledTextEnv, Service
from tests.support import ROOT, cli, freeze, kill, script, services, until

PROMPT = [{"role": "user", "content": "Begin."}]


class Doubler(PooledTextEnv):
    def begin(self, prompt, server):
        return prompt, server.get("/").json()

    def respond(self, action, server):
        answer = server.post("/work", json={"x": int(action)}).json()
        observations = [{"role": "user", "content": str(answer["y"])}]
        return {
            "observations": observations,
            "reward": 1,
            "done": action == "0",
            "metadata": answer,
        }


skyrl_gym.register("doubler", entry_point=Doubler)


@pytest.fixture
def pool(make_pool, tmp_path):
    return make_pool(services.backend(tmp_path), size=2)


def test_an_episode_keeps_one_instance_until_it_is_done(pool):
    env = skyrl_gym.make("doubler", service=pool)
    prompt, first = env.init(PROMPT)
    steps = [env.step(action) for action in "320"]
    assert prompt == PROMPT
    assert [step["observations"][0]["content"] for step in steps] == ["6", "4", "0"]
    assert {step["metadata"]["pid"] for step in steps} == {first["pid"]}
    assert (pool.status().leases, env.get_metrics()) == (0, {LOST_METRIC: 0})


@pytest.mark.parametrize("hit", [kill, freeze])
def test_a_loss_ends_that_episode_alone_with_a_marker(pool, hit):
    service = Service(pool, timeout=1)
    victim, other = Doubler(service), Doubler(service)
    other.init(PROMPT)
    hit(victim.init(PROMPT)[1]["pid"])
    step = victim.step("1")
    assert (step["done"], step["observations"], FAULT_KEY in step["metadata"]) == (True, [], True)
    assert victim.get_metrics() == {LOST_METRIC: 1}
    assert other.step("0")["reward"] == 1
    victim.init(PROMPT)
    assert victim.step("0")["reward"] == 1


def test_an_action_that_kills_its_server_ends_the_episode_with_a_reward_that_counts(pool):
    class Killer(PooledTextEnv):
        def respond(self, action, server):
            server.post("/work", json={"do": action})

    env = Killer(pool)
    env.init(PROMPT)
    assert env.step("exit") == {"observations": [], "reward": 0, "done": True, "metadata": {}}
    assert env.get_metrics() == {LOST_METRIC: 0}


def test_no_lease_leaks_when_close_is_skipped(pool):
    failing, dropped = Doubler(pool), Doubler(pool)
    failing.init(PROMPT)
    dropped.init(PROMPT)
    with pytest.raises(ValueError, match="invalid literal"):
        failing.step("no number")
    assert pool.status().leases == 1
    del dropped
    gc.collect()
    until(lambda: pool.status().leases == 0)
    idle = Doubler(pool, idle_timeout=0.1)
    idle.init(PROMPT)
    until(lambda: pool.status().leases == 0)
    assert "idle_timeout" in idle.step("1")["metadata"][f"{FAULT_KEY}_detail"]


def test_a_dropped_service_closes_its_connections(pool):
    env = Doubler(Service(pool))
    env.init(PROMPT)
    env.step("0")
    ((_, client),) = env._service._clients.values()
    session = client._dispatcher._sender.session
    del env, client
    until(lambda: (gc.collect(), session.closed)[1])


@pytest.mark.parametrize("last_action", ["0", "1"])
def test_a_script_ends_quietly_with_its_service_open(tmp_path, last_action):
    source = f"""
from envpool_mgr import Pool
from tests.adapters.test_skyrl import PROMPT, Doubler, Service, services
env = Doubler(Service(lambda: Pool(services.backend({str(tmp_path)!r}))))
env.init(PROMPT)
print(env.step({last_action!r})["reward"])
"""
    with script(tmp_path, source, stderr=subprocess.PIPE) as process:
        output, errors = process.communicate(timeout=120)
    assert (process.returncode, output, errors) == (0, "1\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("step_wise", [False, True])
def test_the_real_generator_trains_on_a_lost_episode_only_without_the_mixin(tmp_path, step_wise):
    if not (skyrl := Path(sys.prefix, "skyrl")).exists():
        pytest.skip("`make test` installs SkyRL's generator")
    program = [sys.executable, Path(__file__).with_name("skyrl_generation.py")]
    output = cli(tmp_path, tmp_path, step_wise, program=program, PYTHONPATH=f"{ROOT}:{skyrl}")
    stock, ours = (json.loads(line) for line in output.splitlines() if line.startswith("[["))
    last = slice(1, None, 2) if step_wise else slice(None)
    assert (stock[0][last], ours[0][last]) == ([2, 0, 4, 18], [2, 3, 4, 18])
    assert all(stock[1])
    assert [bool(tokens) for tokens in ours[1]] == [
        n != 1 for n in range(4) for _ in range(1 + step_wise)
    ]
