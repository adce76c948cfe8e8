"""The wrapper on a pool of real server processes."""

import gc
import multiprocessing
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

from envpool_mgr import FAULT_KEY, Attached, Command, InstanceLost, PoolUnavailable, ResilientEnv
from tests.support import freeze, is_alive, script, slot_of, stub, until, until_replaced
from tests.support.envs import Puppet, hang, hang_with_gil, raising, segfault, stop_self
from tests.support.stub import Steerable, finish_episode


def server_of(observation):
    return int(observation[0])


@pytest.mark.parametrize(
    ("action", "kinds", "restarts"),
    [
        (lambda env: os.kill(server_of(env.ask("ping")), signal.SIGKILL), "crash disconnect", 1),
        (lambda env: freeze(server_of(env.ask("ping"))), "timeout", 1),
        (segfault, "crash", 0),
        (hang_with_gil, "timeout", 1),
        (stop_self, "timeout", 0),
    ],
    ids=["server killed", "server frozen", "client segfault", "client holds GIL", "client frozen"],
)
def test_a_failure_truncates_one_episode_of_one_env(make_pool, make_env, action, kinds, restarts):
    pool = make_pool(size=2)
    victim = make_env(Steerable, pool=pool, step_timeout=1 if action is hang_with_gil else 30)
    bystander = make_env(Steerable, pool=pool)
    first, others = victim.reset()[0], server_of(bystander.reset()[0])
    observation, *rest, info = victim.step(action)
    np.testing.assert_array_equal(observation, first)
    assert rest == [0.0, False, True]
    assert info[FAULT_KEY] in kinds.split()
    assert (server_of(victim.reset()[0]) != server_of(first)) == bool(restarts)
    assert finish_episode(victim)[2]
    assert finish_episode(bystander)[0][:2].tolist() == [others, 5]
    status = pool.status()
    assert (status.restarts, status.counts.episodes["fault"]) == (restarts, 1)


def wait_out_a_dead_server(pool, pipe):
    """A client like CARLA's, which notices nothing until its own long time-out."""
    with ResilientEnv(Steerable, pool=pool, step_timeout=3600) as env:
        server = server_of(env.reset()[0])
        info = env.step(lambda env: os.kill(server, signal.SIGKILL) or hang_with_gil())[4]
        pipe.send((info, env.last_fault.detail))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_servers_exit_ends_the_step_without_any_time_out(make_pool, method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    pool = make_pool(probe_interval=3600)
    holder = context.Process(target=wait_out_a_dead_server, args=(pool, theirs), daemon=True)
    holder.start()
    assert ours.poll(60)
    assert ours.recv() == ({FAULT_KEY: "crash"}, "slot 0 was killed by SIGKILL")
    holder.join(30)


def test_a_server_whose_probe_passes_while_its_work_hangs_is_restarted(
    make_pool, make_env, tmp_path
):
    pool = make_pool()
    env = make_env(stub.Client, pool=pool, step_timeout=0.3, reset_timeout=1)
    sick = server_of(env.reset(seed=1)[0])
    (tmp_path / f"hang-{sick}").touch()
    assert env.step(0)[4] == {FAULT_KEY: "timeout"}
    assert server_of(env.reset(seed=1)[0]) != sick
    assert slot_of(pool).restarts["faulted"] == 1


def test_a_server_that_keeps_giving_bad_data_is_restarted(make_pool, make_env):
    env, servers = make_env(Steerable, pool=make_pool()), []
    for _ in range(3):
        servers.append(server_of(env.reset()[0]))
        env.step(lambda env: (np.full(3, np.nan), 0, False, False, {}))
    assert servers[0] == servers[1] != servers[2]


def test_recovery_does_not_wait_for_the_suspect(make_pool, make_env, tmp_path):
    pool = make_pool(
        stub.backend(tmp_path, probe=lambda at: stub.ask(at, timeout=None)),
        size=2,
        probe_timeout=3600,
    )
    env = make_env(Steerable, pool=pool)
    suspect = server_of(env.reset()[0])
    (tmp_path / f"deaf-{suspect}").touch()
    env.step(segfault)
    assert server_of(env.reset()[0]) != suspect
    assert slot_of(pool, env.last_fault.slot).state == "suspect"


def test_a_bug_on_a_healthy_server_raises_and_harms_nothing(make_pool, make_env):
    pool = make_pool()
    env = make_env(stub.Client, pool=pool)
    env.reset()
    with pytest.raises(KeyError, match="speed"):
        env.step("bug")
    assert env.step(0)[0][1] == 1
    assert (pool.status().restarts, env.last_fault) == (0, None)


@pytest.mark.parametrize("single_use", [False, True])
def test_a_bug_raises_even_if_our_client_keeps_the_probe_out(
    make_pool, make_env, tmp_path, single_use
):
    backend = stub.backend(tmp_path, "one-client", single_use=single_use)
    env = make_env(stub.Client, pool=make_pool(backend), step_timeout=2)
    env.reset()
    with pytest.raises(KeyError, match="speed"):
        env.step("bug")
    env.reset()
    assert finish_episode(env)[2]


def test_any_exception_is_a_fault_once_the_server_proves_dead(make_pool, make_env, tmp_path):
    with stub.running(tmp_path) as (_, address):
        env = make_env(stub.Client, pool=make_pool(Attached([address], probe=stub.ask)))
        env.reset()
    assert env.step("bug")[4] == {FAULT_KEY: "disconnect"}
    assert "KeyError" in env.last_fault.detail


def test_the_backends_fault_rule_travels_with_the_lease(make_pool, make_env, tmp_path):
    backend = stub.backend(tmp_path)
    backend.fault_on = KeyError
    env = make_env(stub.Client, pool=make_pool(backend))
    env.reset()
    assert env.step("bug")[4] == {FAULT_KEY: "disconnect"}


def test_a_lost_service_does_not_count_against_the_simulator(make_pool, make_env):
    pool = make_pool()
    env = make_env(Steerable, pool=pool)
    for _ in range(3):
        env.reset()
        assert env.step(raising(InstanceLost("the rubric")))[4] == {FAULT_KEY: "disconnect"}
    assert (pool.status().restarts, slot_of(pool).state_seconds["suspect"]) == (0, 0)


def test_no_lease_is_kept_before_the_first_reset_and_the_spaces_are_asked_once(make_pool, make_env):
    pool = make_pool()
    first = make_env(stub.Client, pool=pool)
    assert first.get_wrapper_attr("length") == 5
    assert pool.status().leases == 0
    first.reset()
    second = make_env(stub.Client, pool=pool, acquire_timeout=0.1)
    assert second.observation_space == first.observation_space
    with pytest.raises(PoolUnavailable, match=r"held by env \d+"):
        second.reset()
    first.close()
    assert pool.status().leases == 0


def test_known_spaces_need_no_server_at_all(make_pool, make_env, tmp_path):
    (tmp_path / "no-boot").touch()
    pool, space = make_pool(ready=False), gym.spaces.Discrete(7)
    given = make_env(stub.Client, pool=pool, observation_space=space, action_space=space)
    assert given.action_space == space


def test_an_env_that_is_dropped_gives_its_lease_back(make_pool):
    pool = make_pool()
    ResilientEnv(stub.Client, pool=pool).reset()
    gc.collect()
    assert pool.lease(timeout=30).generation == 1


def test_closing_the_pool_ends_a_step_that_hangs(make_pool, make_env):
    pool = make_pool()
    env = make_env(Steerable, pool=pool, step_timeout=3600)
    env.reset()
    with ThreadPoolExecutor() as threads:
        step = threads.submit(env.step, hang)
        until(lambda: pool.status().calls_in_flight)
        pool.close()
        assert step.result(30)[3]
    with pytest.raises(PoolUnavailable):
        env.reset()


def servers_by_episode(env, episodes):
    servers = []
    for _ in range(episodes):
        servers.append(server_of(env.reset()[0]))
        assert finish_episode(env)[2:] == (True, False, {})
    assert env.last_fault is None
    return servers


def test_servers_are_recycled_by_episode_count_with_no_episode_cut(make_pool, make_env):
    pool = make_pool(recycle_episodes=3)
    spaces = {
        "observation_space": gym.spaces.Box(0, 1, (3,)),
        "action_space": gym.spaces.Discrete(1),
    }
    servers = servers_by_episode(make_env(stub.Client, pool=pool, **spaces), 9)
    assert [servers.count(server) for server in dict.fromkeys(servers)] == [3, 3, 3]
    assert slot_of(pool).restarts["recycled"] == pool.status().restarts == 2


def test_servers_are_recycled_by_age_idle_ones_too(make_pool, make_env):
    pool = make_pool(recycle_age=0.5)
    assert until_replaced(pool).restarts["recycled"]
    env, seen = make_env(stub.Client, pool=pool), set()
    until(lambda: seen.update(servers_by_episode(env, 1)) or len(seen) > 1)


def test_servers_are_recycled_by_the_memory_of_their_whole_tree(make_pool, make_env, tmp_path):
    launcher = f"{' '.join(stub.SERVER)} {{port}} {tmp_path}; true"
    backend = Command(["sh", "-c", launcher], probe=stub.ask)
    env = make_env(Steerable, pool=make_pool(backend, recycle_memory=100e6))
    [lean] = set(servers_by_episode(env, 3))
    env.reset()
    env.step(lambda env: env.ask("leak 150000000") is None)
    until(lambda: servers_by_episode(env, 1) != [lean])
    assert not is_alive(lean)


def leak(env):
    env.leaked = b"x" * 300_000_000


@pytest.mark.parametrize(
    ("limit", "action"),
    [({"recycle_episodes": 2}, 0), ({"recycle_age": 0.3}, 0), ({"recycle_memory": 250e6}, leak)],
)
def test_the_envs_own_process_is_recycled_too(make_env, limit, action):
    env = make_env(Puppet, **limit)
    first = env.reset(seed=1)[1]["pid"]
    env.step(action)
    info = until(lambda: (info := env.reset()[1])["pid"] != first and info)
    assert info["seed"] not in (None, 1)
    assert env.last_fault is None
    assert not is_alive(first)


@pytest.mark.parametrize(("size", "recycled"), [(2, False), (3, True)])
def test_recycling_a_shared_server_never_blocks_its_holders(make_pool, caplog, size, recycled):
    pool = make_pool(size=size, capacity=2, recycle_episodes=5)
    options = {"pool": pool, "isolation": "none", "acquire_timeout": 10}
    envs = gym.vector.SyncVectorEnv([lambda: ResilientEnv(stub.Client, **options)] * 4)
    envs.reset()
    assert not any(envs.step([0] * 4)[3].any() for _ in range(100))
    envs.close()
    assert ("Add a spare instance" in caplog.text) or recycled
    assert pool.status().restarts or not recycled


def test_a_slow_probe_does_not_turn_a_bug_into_a_fault(make_pool, make_env, tmp_path):
    backend = stub.backend(tmp_path, probe=lambda at: stub.ask(at) and time.sleep(0.7))
    env = make_env(stub.Client, pool=make_pool(backend, probe_timeout=30), step_timeout=1)
    env.reset()
    with pytest.raises(KeyError, match="speed"):
        env.step("bug")


def test_a_client_that_aborts_in_an_outage_is_no_broken_factory(make_pool, make_env, tmp_path):
    def factory(endpoint):
        tries = tmp_path / "aborts"
        if tries.exists() and len(tries.read_text()) < 4:
            tries.write_text(tries.read_text() + "x")
            os.abort()
        return stub.Client(endpoint)

    pool = make_pool()
    make_env(factory, pool=pool)
    (tmp_path / "aborts").touch()
    env = make_env(factory, pool=pool)
    env.reset()
    assert (tmp_path / "aborts").read_text() == "xxxx"
    assert (env.last_fault.operation, "SIGABRT" in env.last_fault.detail) == ("build", True)


def test_recycling_the_env_does_not_make_seeded_runs_differ(make_env):
    def run(limit=50):
        env = make_env(Puppet, recycle_episodes=limit, isolation="none")
        return [env.reset(seed=None if episode else 1)[0][1] for episode in range(160)]

    assert run() == run() == run() != run(limit=None)


class Goals(stub.Client):
    def add_goal(self, goal):
        self.goals = [*getattr(self, "goals", []), goal]
        return os.getpid()

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"goals": self.goals, "pid": os.getpid()}


@pytest.mark.parametrize("isolation", ["process", "none"])
@pytest.mark.parametrize("somebody_waits", [False, True])
def test_the_first_episode_sees_a_method_that_was_called_before_it(
    make_pool, make_env, isolation, somebody_waits
):
    pool = make_pool()
    env = make_env(Goals, pool=pool, isolation=isolation)
    [pid] = {env.get_wrapper_attr("add_goal")(goal) for goal in (3, 4)}
    if somebody_waits:
        pool.lease(timeout=30).release()
    info = env.reset()[1]
    assert info["goals"] == [3, 4]
    assert (info["pid"] != pid) == (somebody_waits and isolation == "process")
    assert (pool.status().restarts, env.last_fault) == (0, None)


EDITED = """
import gymnasium as gym
from tests.support import stub

class Edited(stub.Client):
    def __init__(self, endpoint):
        super().__init__(endpoint)
        self.action_space = gym.spaces.Discrete({actions})
"""


def test_spaces_that_a_pool_remembers_do_not_outlast_an_edit(make_pool, tmp_path):
    source = """
        import pickle, sys
        from edited import Edited
        from envpool_mgr import ResilientVectorEnv

        pool = pickle.load(open("pool", "rb"))
        with ResilientVectorEnv(Edited, num_envs=2, pool=pool, warm_spares=0) as envs:
            before = envs.single_action_space.n
            envs.reset()
            print(before, envs.single_action_space.n, envs.action_space.nvec[1], flush=True)
        sys.stdin.read()
    """
    (tmp_path / "pool").write_bytes(pickle.dumps(make_pool(size=2)))

    def run_with(actions):
        (tmp_path / "edited.py").write_text(EDITED.format(actions=actions))
        return script(tmp_path, source, cwd=tmp_path)

    with run_with(2) as first:
        assert first.stdout.readline() == "2 2 2\n"
    with run_with(50) as second:
        assert second.stdout.readline() == "50 50 50\n"
        with run_with(700) as beside:  # what the second has left is still there
            assert beside.stdout.readline() == "50 700 700\n"
