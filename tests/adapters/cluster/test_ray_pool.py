"""`RayPool` on a real Ray cluster of several nodes."""

import os
import pickle
import signal

import psutil
import pytest

pytest.importorskip("ray.rllib")

import ray as real_ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from envpool_mgr import Attached, BlockingServicePool, Command, ConfigError, PoolUnavailable
from envpool_mgr.testing import FaultInjector
from envpool_mgr_adapters.ray import RayPool
from envpool_mgr_adapters.rllib import configure
from tests.adapters.cluster.conftest import servers_in
from tests.support import cli, freeze, is_alive, output_of, services, slot_of, stub, until
from tests.support.pages import scrape
from tests.support.training import LearnerSpy, small

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def add_node(cluster, **options):
    return cluster.add_node(include_log_monitor=False, **options)


@pytest.fixture(scope="module")
def nodes(ray):
    return [add_node(ray, num_cpus=1, num_gpus=2, resources={"sim": 2}) for _ in range(2)]


def holder_on(node):
    class Holder:  # here, so that its worker need not import this file, and RLlib with it
        def lease(self, pool):
            self.held = pool.lease(timeout=60)
            return os.getpid(), self.held.slot

    there = NodeAffinitySchedulingStrategy(node.node_id, soft=False)
    return real_ray.remote(Holder).options(scheduling_strategy=there).remote()


def kill_coordinator(name="pool"):
    actor = real_ray.get_actor(f"pool {name}", "envpool-mgr")
    os.kill(real_ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)


def test_a_handle_from_another_machine_works_in_a_process_without_ray(make_ray_pool, tmp_path):
    pool = make_ray_pool()
    (tmp_path / "handle").write_bytes(
        pickle.dumps(pool).replace(pool._info.node.encode(), b"0" * 16)  # a node that is not here
    )
    source = "import pickle; print(pickle.load(open('handle', 'rb')).lease(timeout=60).slot)"
    assert output_of(tmp_path, source, cwd=tmp_path) == "0\n"


def test_an_episode_resumes_on_another_instance(make_ray_pool, make_env, caplog):
    pool = make_ray_pool(size=2)
    env = make_env(stub.Client, pool=pool, resume=True, resume_key=lambda seen, _: seen[1:])
    server = int(env.reset()[0][0])
    env.step(0)
    os.kill(server, signal.SIGKILL)
    [other, steps, _], *rest = env.step(0)
    assert (other != server, steps, rest) == (True, 2, [1, False, False, {}])
    until(lambda: pool.status().counts.resumes["resumed"] == 1)
    assert pool.status().seconds_lost > 0
    env.close(), pool.close()
    assert caplog.text.count("Summary of 'pool'. Faults: 1 ") == 1


def test_wrong_options_and_commands_are_named(make_ray_pool):
    with pytest.raises(ConfigError, match="num_gpus"):
        make_ray_pool(num_gpus=1.5)
    with pytest.raises(ConfigError, match="size"):
        make_ray_pool(size=0, name="empty")
    with pytest.raises(PoolUnavailable, match="Cannot run 'no-such-simulator'"):
        make_ray_pool(Command("no-such-simulator", probe=stub.ask)).wait_ready(200)
    with pytest.raises(ConfigError, match="has a pool named 'pool' already"):
        make_ray_pool()
    with pytest.raises(PoolUnavailable, match="It has: 'pool'"):
        RayPool.connect("other")


DRIVER = """
    import sys, ray
    from envpool_mgr_adapters.ray import RayPool
    from tests.support import stub

    ray.init(address=sys.argv[1])
    kept = RayPool(stub.backend(sys.argv[2]), name="kept", detached=True)
    passing = RayPool(stub.backend(sys.argv[2]), name="passing")
    print("servers", *(stub.ask(pool.lease().endpoint) for pool in (kept, passing)))
    import os; os._exit(0)
"""


def test_only_a_detached_pool_outlives_its_driver(ray, tmp_path):
    output = output_of(tmp_path, DRIVER, ray.address, tmp_path, timeout=300)
    kept, passing = map(int, output.partition("servers")[2].split()[:2])
    until(lambda: not is_alive(passing), timeout=120)
    pool = pickle.loads(pickle.dumps(RayPool.connect("kept")))
    with pool.lease() as lease:
        assert stub.ask(lease.endpoint) == kept
    pool.shutdown()
    assert not is_alive(kept)
    with pytest.raises(PoolUnavailable, match="is closed"):
        pool.lease()


def test_services_wait_out_a_restart_of_the_coordinator(make_ray_pool, tmp_path):
    with services.running(tmp_path) as (_, url):
        pool = make_ray_pool(Attached([url], probe=lambda at: True), capacity=4)
        with BlockingServicePool(pool) as client, pool.lease() as lease:
            assert client.get("/").ok
            kill_coordinator()
            assert lease.wait_lost(120)
            assert client.get("/").ok


# From here on the cluster has more nodes, and each pool starts a relay on each.


def test_placement_nearness_and_lost_holders(nodes, make_ray_pool, tmp_path):
    backend = stub.backend(tmp_path, "{gpu}", gpus=1)
    pool = make_ray_pool(backend, size=4, num_gpus=1, resources={"sim": 1}, lease_timeout=4)
    pool.wait_ready(200)
    slots = pool.status().slots
    devices = {(slot.node, psutil.Process(slot.pid).cmdline()[-1]) for slot in slots}
    assert devices == {(node.node_id[:16], gpu) for node in nodes for gpu in "01"}
    assert {slot.endpoint.host for slot in slots} == {real_ray.nodes()[0]["NodeManagerAddress"]}

    holders = [holder_on(node) for node in reversed(nodes)]
    (dead, first), (frozen, second) = (real_ray.get(h.lease.remote(pool)) for h in holders)
    assert [slots[first].node, slots[second].node] == [
        node.node_id[:16] for node in reversed(nodes)
    ]
    assert scrape(pool.serve_metrics())("leases") == 2
    os.kill(dead, signal.SIGKILL)
    freeze(frozen)
    until(lambda: pool.status().leases == 0)
    os.kill(frozen, signal.SIGKILL)
    assert (slot_of(pool, first).generation, slot_of(pool, second).restarts["holder_silent"]) == (
        1,
        1,
    )


def test_a_drained_slot_gives_its_resources_back(nodes, make_ray_pool):
    pool = make_ray_pool(resources={"sim": 1})
    pool.wait_ready(200)
    until(lambda: real_ray.available_resources()["sim"] == 3)
    pool.drain(0)
    until(lambda: real_ray.available_resources()["sim"] == 4)


def unmet_demand():
    """What Ray tells its autoscaler."""
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    state = get_cluster_resource_state(real_ray._private.worker.global_worker.gcs_client)
    asked = state.pending_resource_requests
    return sum(each.count for each in asked if "rack" in each.request.resources_bundle)


@pytest.mark.long
def test_a_pool_that_grows_asks_ray_for_room_and_gives_it_back(ray, make_ray_pool, caplog):
    added = [add_node(ray, num_cpus=0, resources={"rack": 1})]
    pool = make_ray_pool(max_size=4, resources={"rack": 1})
    assert "more nodes if it grows" in caplog.text
    pool.wait_ready(200)
    assert unmet_demand() == 0
    with pool.lease():
        until(lambda: unmet_demand() == 1, timeout=120)
        added.append(add_node(ray, num_cpus=0, resources={"rack": 1}))
        with pool.lease(timeout=200) as second:
            assert slot_of(pool, second.slot).node == added[1].node_id[:16]
            until(lambda: pool.size == 3 and unmet_demand() == 1, timeout=120)
    pool.resize(1)
    until(lambda: (real_ray.available_resources().get("rack"), unmet_demand()) == (1, 0))
    pool.close()
    for node in added:
        ray.remove_node(node)


@pytest.mark.long
def test_an_operator_runs_it_from_the_command_line(ray, make_ray_pool, tmp_path):
    def run(*args, status=0):
        return cli(tmp_path, *args, "--ray", ray.address, status=status)

    assert "has no pool" in run("status", status=1)
    pool = make_ray_pool()
    assert "has size 2" in run("resize", 2)
    assert f"restart 1 --ray {ray.address}`" in run("drain", 1)
    assert "1 of 1 ready" in run("status")
    run("restart", 1)
    assert pool.status().ready == 2
    assert "was drained on request" in run("incidents")


@pytest.mark.long
def test_two_tune_trials_share_a_pool_that_began_with_one_instance(make_ray_pool, tmp_path):
    from ray import tune

    pool = make_ray_pool(max_size=8)
    config = configure(small(envs=2, lr=tune.grid_search([1e-3, 1e-4])), stub.Client, pool=pool)

    def have_overlapped(trial, result):
        seen.append(pool.status().leases)
        return 4 in seen

    seen = []
    run = tune.RunConfig(stop=have_overlapped, storage_path=str(tmp_path / "tune"), verbose=0)
    results = tune.Tuner("PPO", param_space=config, run_config=run).fit()
    assert (len(results), results.num_errors) == (2, 0)
    assert (pool.size, pool.status().restarts) == (5, 0)


def test_resources_that_no_node_has_are_named(nodes, make_ray_pool, caplog):
    pool = make_ray_pool(resources={"sim": 3})
    words = "no node has sim=3 (the most on any node: sim=2)"
    assert words in caplog.text
    until(lambda: words in pool.status().summary)
    with pytest.raises(PoolUnavailable, match="no node has sim=3"):
        pool.lease(timeout=0.1)


@pytest.mark.long
def test_ppo_goes_on_after_the_loss_of_a_node_a_runner_and_the_coordinator(
    ray, nodes, make_ray_pool, build, tmp_path
):
    doomed = add_node(ray, num_cpus=0, resources={"rig": 3})
    pool = make_ray_pool(size=3, resources={"rig": 1})
    config = configure(LearnerSpy.on(small(runners=2)), stub.Client, pool=pool, step_timeout=10)
    algorithm = build(config.fault_tolerance(delay_between_env_runner_restarts_s=0))

    def train_until(condition):
        def step():
            result = algorithm.train()
            is_whole = result["fault_tolerance"]["num_healthy_workers"] == 2
            return is_whole and pool.status().leases == 2 and condition(result)

        until(step, timeout=300)

    def faults(result):
        return result["env_runners"]["envpool"]["faults_lifetime"]

    train_until(lambda result: pool.status().ready == 3)
    FaultInjector(pool).kill()
    train_until(lambda result: pool.status().restarts == 1)

    heir = add_node(ray, num_cpus=0, resources={"rig": 3})
    ray.remove_node(doomed, allow_graceful=False)
    train_until(lambda result: {slot.node for slot in pool.status().slots} == {heir.node_id[:16]})

    os.kill(
        algorithm.env_runner_group.foreach_env_runner(lambda _: os.getpid())[-1], signal.SIGKILL
    )
    train_until(lambda result: result["fault_tolerance"]["num_remote_worker_restarts"] == 1)

    before, old = pool.status(), servers_in(tmp_path)
    kill_coordinator()
    train_until(lambda result: pool.status().started_at > before.started_at and faults(result))
    pool.wait_ready(120)
    assert servers_in(tmp_path) == {slot.pid for slot in pool.status().slots}
    assert not old & servers_in(tmp_path)
    assert LearnerSpy.counted[0] > LearnerSpy.counted[1] == 0
    algorithm.stop()
    until(lambda: pool.status().leases == 0)
