"""CarlaEnv, and users' own CARLA envs."""

import signal
import subprocess

import numpy as np
import pytest

from envpool_mgr import FAULT_KEY, ConfigError
from envpool_mgr.testing import FaultInjector
from envpool_mgr_adapters.carla import Sensor
from tests.adapters.carla.conftest import BOOT, TIMEOUTS, standin_only
from tests.adapters.carla.envs import (
    CAMERA,
    SENSORS,
    Driving,
    Handwritten,
    inside,
    lane_keeping_in_traffic,
    old_style,
    places,
)
from tests.support import Marked, output_of, script, slot_of, until
from tests.support.envs import segfault

pytestmark = pytest.mark.timeout(10 * BOOT)

FAULTS = [
    "kill",
    "freeze",
    pytest.param("silent_stream", marks=standin_only),
    pytest.param("stuck_game_thread", marks=standin_only),
]


def test_each_step_is_its_ticks_with_the_sensor_data_of_the_last(attach, make_env):
    pool, _ = attach()
    env = make_env(lambda at: Driving(at, ticks_per_step=3, max_steps=4), pool=pool)
    for _ in range(15):  # the first image after listen() is often lost
        first = env.reset()[1]["frame"]
        steps = [env.step(0) for _ in range(4)]
        assert [step[4]["frame"] - first for step in steps] == [3, 6, 9, 12]
        assert [step[3] for step in steps] == [False, False, False, True]
    assert 0 < steps[0][1] < steps[-1][1]
    assert env.last_fault is None


def test_steering_changes_the_picture_and_ends_in_a_collision(attach, make_env):
    env = make_env(Driving, pool=attach()[0])
    straight, _ = env.reset(seed=0)
    step = until(lambda: (step := env.step(0.15))[2] and step)
    assert len(np.unique(straight.reshape(-1, 3), axis=0)) > 2
    assert not np.array_equal(step[0], straight)
    assert inside(env, lambda e: e.readings["hits"][0].normal_impulse.length()) > 0


def test_slow_and_event_sensors_give_lists(attach, make_env):
    slow = Sensor(CAMERA.blueprint, {**CAMERA.attributes, "sensor_tick": 0.2})
    sensors = {**SENSORS, "slow": slow, "lines": Sensor("sensor.other.lane_invasion")}
    env = make_env(lambda at: Driving(at, sensors=sensors), pool=attach()[0])
    env.reset(seed=0)
    seen = np.zeros(2, int)
    for _ in range(60):
        env.step(0.05)
        seen += inside(env, lambda e: [len(e.readings[name]) for name in ("slow", "lines")])
    assert 13 <= seen[0] <= 16
    assert seen[1] > 0


def test_a_seed_fixes_the_start_and_the_traffic_drives(attach, make_env):
    env = make_env(lambda at: Driving(at, traffic=4), pool=attach()[0])
    starts = []
    for seed in (1, 2, 1):
        env.reset(seed=seed)
        starts.append(places(env))
        for _ in range(20):
            env.step(0)
        assert len(starts[-1]) == 5
        assert not set(starts[-1]) & set(places(env))
    np.testing.assert_allclose(starts[0], starts[2], atol=0.5)
    assert not np.allclose(starts[0], starts[1], atol=0.5)


def test_the_town_is_loaded_only_if_it_is_not_there(attach, make_env):
    pool, _ = attach()
    worlds = []
    for _ in range(2):
        with make_env(lambda at: Driving(at, town="Town02"), pool=pool) as env:
            env.reset()
            worlds.append(inside(env, lambda e: (e.world.id, e.map.name)))
    assert worlds[0] == worlds[1]
    assert worlds[0][1].endswith("Town02")


def test_wrong_options_are_named(attach, make_env):
    pool, _ = attach()
    for option, value in (
        ("town", "Town99"),
        ("vehicle", "tank"),
        ("delta_seconds", 1),
        ("traffic", -1),
    ):
        with pytest.raises(ConfigError, match=f"^{option} "):
            make_env(lambda at, o={option: value}: Driving(at, **o), pool=pool).reset()


def test_a_dead_clients_actors_are_cleared_and_close_leaves_none(attach, make_env, tmp_path):
    pool, server = attach()
    env = make_env(lambda at: Driving(at, traffic=3), pool=pool)
    env.reset()
    inside(env, lambda inner: setattr(inner, "reward", segfault))
    assert env.step(0)[4] == Marked("crash")
    env.reset()
    assert (len(places(env)), len(places(env, "sensor.*"))) == (4, 2)
    env.close()
    source = """
        import os, sys
        from envpool_mgr_adapters.carla import connect
        world = connect(sys.argv[1]).get_world()
        world.wait_for_tick()
        kinds = [actor.type_id for actor in world.get_actors()]
        print([kind for kind in kinds if kind.startswith(("vehicle", "sensor"))])
        os._exit(0)
    """
    assert output_of(tmp_path, source, server.endpoint.address) == "[]\n"


def test_no_clean_up_is_tried_on_a_dead_server(attach, tmp_path):
    source = """
        import os, sys
        from tests.adapters.carla.envs import Driving
        env = Driving(sys.argv[1])
        env.reset()
        env.client.set_timeout(3600)
        input("ready\\n")
        env.close()
        os._exit(0)
    """
    _, server = attach()
    with script(tmp_path, source, server.endpoint.address) as user:
        assert user.stdout.readline() == "ready\n"
        server.suffer("kill")
        user.communicate("\n", timeout=20)
    assert user.returncode == 0


def test_a_frame_that_does_not_advance_is_a_stall_with_no_set_up(attach, make_env):
    env = make_env(Driving, pool=attach()[0])
    env.reset()
    inside(env, lambda inner: setattr(inner, "_advance", lambda ticks: None))
    assert env.step(0)[4] == Marked("stalled")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_one_episode_and_the_spare_takes_over(attach, make_env, fault):
    pool, *servers = attach(2)
    env = make_env(Driving, pool=pool, **TIMEOUTS)
    env.reset()
    last = env.step(0)[0]
    [victim] = [slot.slot for slot in pool.status().slots if slot.holders]
    servers[victim].suffer(fault)
    observation, *rest, info = env.step(0)
    np.testing.assert_array_equal(observation, last)
    assert rest == [0.0, False, True]
    assert info[FAULT_KEY] in ("timeout", "disconnect")
    env.reset()
    assert not env.step(0)[3]
    assert slot_of(pool, 1 - victim).holders


@standin_only
def test_carlas_time_out_is_a_fault_in_any_env_and_a_spawn_collision_is_not(attach, make_env):
    pool, server = attach()
    env = make_env(Handwritten, pool=pool)
    env.reset()
    with pytest.raises(RuntimeError, match="collision at spawn position"):
        env.step(1)
    server.suffer("silent_stream")  # so the probe passes, and only the text can tell
    assert env.step(0)[4] == Marked("disconnect")
    assert "while waiting for the simulator" in env.last_fault.detail


@standin_only
@pytest.mark.parametrize("fault", ["crash_in_traffic_step", "other_release"])
def test_faults_that_kill_the_client_are_contained(attach, make_env, fault):
    pool, server = attach()
    env = make_env(lambda at: Driving(at, traffic=3), pool=pool, **TIMEOUTS)
    env.reset()
    server.suffer(fault)
    assert FAULT_KEY in env.step(0)[4]


def test_an_env_of_the_old_api_moves_onto_the_pool(make_pool, make_env, backend):
    pytest.importorskip("gym")
    pool = make_pool(backend, size=2)
    env = make_env(old_style, pool=pool)
    assert env.reset(seed=1)[0] in env.observation_space
    FaultInjector(pool).kill()
    until(lambda: FAULT_KEY in env.step(3)[4])
    env.reset()
    assert env.step(3)[1:] == (1.0, False, False, {})


def test_the_lane_keeping_task_is_a_sound_env(attach, make_env):
    pool, _ = attach()
    env = make_env(lane_keeping_in_traffic, pool=pool)
    assert env.action_space.n == 29
    returns = []
    for action in (24, 27):  # full throttle: straight on, and hard right
        assert env.reset(seed=0)[0] in env.observation_space
        returns.append(sum(env.step(action)[1] for _ in range(25)))
    assert returns[0] > 0 > returns[1]


UNWRAPPED = """
    import sys
    from envpool_mgr._env.spec.building import Deadlines
    from tests.adapters.carla.envs import Driving
    env = Driving(sys.argv[1], traffic=5)
    env.reset()
    env._deadlines = Deadlines(step_timeout=1.0)
    print("driving")
    try:
        while True:
            env.step(0)
    except Exception:  # all that a careful user can do
        print("caught")
"""


@pytest.mark.slow
def test_with_the_traffic_manager_twenty_kills_in_twenty_are_survived(make_pool, make_env, backend):
    pool = make_pool(backend, size=2, max_backoff=0.1)
    env = make_env(lambda at: Driving(at, traffic=5), pool=pool, fault_budget=None)
    for kill in range(20):
        env.reset()
        for _ in range(kill % 5 + 1):
            assert FAULT_KEY not in env.step(0)[4]
        assert FaultInjector(pool).kill().leased
        until(lambda: FAULT_KEY in env.step(0)[4])
    env.reset()
    assert FAULT_KEY not in env.step(0)[4]
    assert pool.status().counts.episodes["fault"] == 20


@pytest.mark.slow
def test_the_same_loop_unwrapped_aborts(make_pool, backend, tmp_path):
    pool, codes = make_pool(backend, size=2, max_backoff=0.1), []
    while -signal.SIGABRT not in codes:  # it depends on where the kill finds the traffic manager
        assert len(codes) < 20, codes
        with (
            pool.lease() as lease,
            script(tmp_path, UNWRAPPED, lease.endpoint.address, stderr=subprocess.DEVNULL) as user,
        ):
            until(lambda user=user: user.stdout.readline() == "driving\n")
            FaultInjector(pool).kill(lease.slot)
            codes.append(user.wait(120))
    print("exit codes:", codes)
