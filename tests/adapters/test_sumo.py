"""Real Eclipse SUMO."""

import subprocess

import pytest

pytest.importorskip("traci")

from traci.exceptions import TraCIException

from envpool_mgr import FAULT_KEY, ConfigError, PoolUnavailable, read_incidents
from envpool_mgr.testing import BackendContract, FaultInjector
from envpool_mgr_adapters.sumo import SumoServer, connect, find_tool
from examples.traffic_light import TrafficLight, write_scenario
from tests.support import until_replaced
from tests.support.network import HERE, two_machines
from tests.support.stub import finish_episode

if "not found" in subprocess.run(["ldd", find_tool()], capture_output=True, text=True).stdout:
    pytest.skip("SUMO needs libGL and libX11", allow_module_level=True)


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    return write_scenario(tmp_path_factory.mktemp("sumo"))


@pytest.fixture
def pool(make_pool, scenario):
    return make_pool(SumoServer(scenario), size=2)


@pytest.mark.slow
class TestSumoServer(BackendContract):
    @pytest.fixture(autouse=True)
    def _scenario(self, scenario):
        self.scenario = scenario

    def make_backend(self):
        return SumoServer(self.scenario)

    def use(self, endpoint):
        sumo = connect(endpoint)
        sumo.simulationStep()
        assert sumo.simulation.getTime() == 1
        sumo.close()


def test_a_kill_and_a_freeze_each_cost_one_episode(pool, make_env, scenario):
    env = make_env(lambda at: TrafficLight(at, scenario), pool=pool, step_timeout=1, tick="time")
    env.reset(seed=3)
    expected = finish_episode(env)
    for kind, faults in (("kill", ("crash", "disconnect")), ("freeze", ("timeout",))):
        env.reset()
        FaultInjector(pool).inject(kind)
        assert env.step(0)[4][FAULT_KEY] in faults
    env.reset(seed=3)
    last = finish_episode(env)
    assert (last[0].tolist(), *last[1:]) == (expected[0].tolist(), *expected[1:])


def test_a_wrong_traci_call_is_the_users_bug(pool, make_env, scenario):
    class Wrong(TrafficLight):
        def step(self, action):
            self.sumo.trafficlight.setPhase("no such light", 0)

    env = make_env(lambda at: Wrong(at, scenario), pool=pool)
    env.reset()
    with pytest.raises(TraCIException, match="no such light"):
        env.step(0)


def test_a_client_that_leaves_in_good_order_is_no_incident(pool, make_env, scenario):
    with make_env(lambda at: TrafficLight(at, scenario), pool=pool) as env:
        env.reset()
        [slot] = [slot.slot for slot in pool.status().slots if slot.holders]
    until_replaced(pool, slot)
    pool.close()
    assert read_incidents(pool.log_dir) == []


def test_a_frozen_idle_sumo_is_replaced(pool):
    assert until_replaced(pool, FaultInjector(pool).freeze().slot).restarts["unresponsive"] == 1


WAITING = """
import sys
from envpool_mgr import Pool
from envpool_mgr_adapters.sumo import SumoServer, connect

with Pool(SumoServer(sys.argv[1:])) as pool, pool.lease(timeout=60) as lease:
    print(lease.endpoint.port)
    sys.stdin.read()
    (sumo := connect(lease.endpoint)).simulationStep()
    print(sumo.simulation.getTime())
"""


def test_another_machine_cannot_connect(scenario, tmp_path):
    with two_machines() as (here, there), here.python(WAITING, *scenario, cwd=tmp_path) as owner:
        assert not there.reaches(HERE, int(owner.stdout.readline()))
        assert owner.communicate(timeout=60) == ("1.0\n", "")


def test_wrong_arguments_are_explained(make_pool):
    with pytest.raises(ConfigError, match="remote-port"):
        SumoServer(["--remote-port", "8813"])
    with pytest.raises(PoolUnavailable, match="no-such-flag"):
        make_pool(SumoServer(["--no-such-flag"]))


def test_a_missing_network_is_given_up_with_sumos_own_message(make_pool, make_env, scenario):
    pool = make_pool(SumoServer(["--net-file", "absent.net.xml"]), backoff=0.5)
    with pytest.raises(PoolUnavailable, match=r"first use(?s:.*)absent\.net\.xml"):
        make_env(lambda at: TrafficLight(at, scenario), pool=pool, acquire_timeout=600).reset()
