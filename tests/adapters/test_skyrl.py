"""The real skyrl-gym, on real server processes."""

import gc
import subprocess

import pytest

skyrl_gym = pytest.importorskip("skyrl_gym")

from envpool_mgr import FAULT_KEY
from envpool_mgr_adapters.skyrl import LOST_METRIC, PooledTextEnv, Service
from tests.support import freeze, kill, script, services, until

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
    session = client._dispatcher._session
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
