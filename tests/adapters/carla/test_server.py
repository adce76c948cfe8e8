"""CarlaServer and CarlaProbe."""

import math
import os
import pickle
import signal
import subprocess
import sys
from importlib import metadata

import pytest

from envpool_mgr import Attached, Command, ConfigError, PoolUnavailable
from envpool_mgr._backends.ports import is_listening
from envpool_mgr._backends.process import process_tree
from envpool_mgr.testing import BackendContract
from envpool_mgr_adapters.carla import CarlaProbe, CarlaServer, Sensor, _rpc, standin
from envpool_mgr_adapters.carla._versions import check_versions
from tests.adapters.carla.conftest import BOOT, standin_only
from tests.adapters.carla.envs import SENSORS, Driving, inside
from tests.support import is_alive, output_of, slot_of, until
from tests.support.network import HERE, two_machines

STANDIN = [sys.executable, "-m", "envpool_mgr_adapters.carla.standin", "--port", "{port}"]


@pytest.mark.slow
class TestContract(BackendContract):
    timeout = BOOT

    @pytest.fixture(autouse=True)
    def _backend(self, backend):
        self.make_backend = lambda: backend

    def use(self, endpoint):
        source = (
            f"import carla, os; client = carla.Client('127.0.0.1', {endpoint.port}); "
            "client.set_timeout(60); client.get_world().wait_for_tick(); os._exit(0)"
        )
        subprocess.run([sys.executable, "-c", source], check=True, timeout=100)


def test_nothing_is_left_of_a_script_that_does_not_exec(make_pool, make_env, backend):
    pool = make_pool(backend)
    env = make_env(lambda at: Driving(at, traffic=2), pool=pool)
    env.reset()
    slot = slot_of(pool)
    tree, ports = process_tree(slot.pid), slot.endpoint.ports
    assert len(tree) >= 2
    assert inside(env, lambda inner: inner.traffic_manager.get_port()) == ports[3]
    assert all(is_listening(ports[index]) for index in (0, 1, 3))
    env.close()
    pool.close()
    assert not any(is_alive(process.pid) for process in tree)
    assert not any(map(is_listening, ports))


DRIVING = """
import sys
from envpool_mgr import Pool, ResilientEnv
from envpool_mgr_adapters.carla import CarlaServer
from tests.adapters.carla.envs import Driving

with Pool(CarlaServer(sys.argv[1], allow_root=True)) as pool:
    with ResilientEnv(lambda at: Driving(at, traffic=1), pool=pool, warm_spares=0) as env:
        env.reset()
        print(pool.status().slots[0].endpoint.ports[3])
        sys.stdin.read()
        print(env.step(0)[3])
"""


@standin_only
def test_another_machine_cannot_reach_the_traffic_manager(root, tmp_path):
    with two_machines() as (here, there), here.python(DRIVING, root, cwd=tmp_path) as owner:
        assert not there.reaches(HERE, int(owner.stdout.readline()))
        assert owner.communicate(timeout=60)[0] == "False\n"


def echoing_root(folder, script="CarlaUE4.sh", release=None):
    """A CARLA folder whose script prints its arguments, and then waits."""
    (folder / script).write_text('#!/bin/sh\necho "DISPLAY=$DISPLAY $@ ."\nsleep 600\n')
    (folder / script).chmod(0o755)
    if release:
        (folder / "PythonAPI/carla/dist").mkdir(parents=True)
        (folder / f"PythonAPI/carla/dist/carla-{release}-py3.7-linux-x86_64.egg").touch()
    return folder


def flags_of(pool, slot):
    log = pool.log_dir / f"pool-{slot}.log"
    return until(
        lambda: log.exists() and (text := log.read_text()).endswith(".\n") and text
    ).split()


@pytest.mark.parametrize("script", ["CarlaUE4.sh", "CarlaUnreal.sh"])
def test_it_launches_off_screen_and_shares_out_gpus(
    make_pool, tmp_path, monkeypatch, script, caplog
):
    monkeypatch.setenv("CARLA_ROOT", str(echoing_root(tmp_path, script)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    pool = make_pool(CarlaServer(args=["-fps=20"], allow_root=True, probe=lambda at: True), size=3)
    ports = [port for slot in pool.status().slots for port in slot.endpoint.ports]
    assert len(set(ports)) == 12
    for slot, gpu in enumerate((2, 5, 2)):
        wanted = {f"-carla-rpc-port={ports[4 * slot]}", f"-graphicsadapter={gpu}", "-fps=20"}
        assert wanted | {"-RenderOffScreen", "-nosound"} <= set(flags_of(pool, slot))
    assert not any("quality" in flag for flag in flags_of(pool, 0))
    assert "Vulkan's numbers for GPUs, and is given 2, 5" in caplog.text


def test_a_uuid_becomes_a_number_and_a_list_stays_as_given(make_pool, tmp_path, monkeypatch):
    """The folder is a stand-in for what NVIDIA's driver shows in /proc."""
    monkeypatch.setattr("envpool_mgr_adapters.carla._server._NVIDIA", tmp_path / "gpus")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aa")
    root, options = echoing_root(tmp_path), {"allow_root": True, "probe": lambda at: True}
    with pytest.raises(ConfigError, match="that of GPU-aa is not known"):
        CarlaServer(root, **options)
    for bus, uuid in (("0000:17:00.0", "GPU-bb"), ("0000:65:00.0", "GPU-aa")):
        (tmp_path / "gpus" / bus).mkdir(parents=True)
        (tmp_path / "gpus" / bus / "information").write_text(f"GPU UUID: \t {uuid}\n")
    for gpus, number in ((None, 1), ([7], 7)):
        pool = make_pool(CarlaServer(root, gpus=gpus, **options), log_dir=tmp_path / str(number))
        assert f"-graphicsadapter={number}" in flags_of(pool, 0)


def test_a_release_before_0_9_12_goes_off_screen_in_its_own_way(make_pool, tmp_path, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":0")
    options = {
        "allow_root": True,
        "check_version": False,
        "quality": "Low",
        "probe": lambda at: True,
    }
    flags = flags_of(make_pool(CarlaServer(echoing_root(tmp_path, release="0.9.11"), **options)), 0)
    assert {"DISPLAY=", "-opengl", "-quality-level=Low"} <= set(flags)
    assert "-RenderOffScreen" not in flags


def test_starts_are_staggered_and_recycling_is_on_unless_switched_off(make_pool, tmp_path):
    backend = CarlaServer(echoing_root(tmp_path), allow_root=True)
    pool = make_pool(backend, size=3, ready=False)
    assert [slot.state for slot in pool.status().slots] == ["starting", "queued", "queued"]
    assert pool._info.recycles
    assert pool._info.timeouts["startup_timeout"] == 600
    never = make_pool(backend, ready=False, recycle_age=math.inf, recycle_episodes=math.inf)
    assert not never._info.recycles


def test_a_wrong_path_gets_a_plain_message(tmp_path, monkeypatch):
    monkeypatch.delenv("CARLA_ROOT", raising=False)
    for path, text in (
        (None, "set CARLA_ROOT"),
        (tmp_path / "x", "not exist"),
        (tmp_path, "no Carla"),
    ):
        with pytest.raises(ConfigError, match=text):
            CarlaServer(path)
    (tmp_path / "CarlaUE4.sh").touch()
    with pytest.raises(ConfigError, match="chmod"):
        CarlaServer(tmp_path)


def test_root_gets_a_plain_message(tmp_path, monkeypatch):
    script = echoing_root(tmp_path) / "CarlaUE4.sh"
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    CarlaServer(script)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(ConfigError, match="refuses to run as root"):
        CarlaServer(script)


def test_another_release_is_refused_before_its_launch(root, tmp_path):
    with pytest.raises(ConfigError, match=f"version 0.9.13.*is {metadata.version('carla')}"):
        CarlaServer(echoing_root(tmp_path, release="0.9.13"), allow_root=True)


def test_another_release_is_refused_by_the_probe_and_by_the_env(root, make_pool, make_env):
    other = [*STANDIN, "--release", "0.9.13"]
    unchecked = make_pool(Command(other, ports=4, probe=CarlaProbe(check_version=False)))
    with pytest.raises(ConfigError, match=r"version 0\.9\.13.*PyPI has no such client"):
        make_env(Driving, pool=unchecked).reset()
    for backend in (
        Command(other, ports=4, probe=CarlaProbe()),
        Attached([slot_of(unchecked).endpoint], probe=CarlaProbe()),
    ):
        with pytest.raises(PoolUnavailable, match=r"gave up(?s:.*)version 0\.9\.13"):
            make_pool(backend)


def test_the_probe_never_ticks_and_loads_no_client(attach, make_env, tmp_path):
    pool, server = attach()
    env = make_env(Driving, pool=pool)
    frame = env.reset()[1]["frame"]
    source = """
        import sys
        from envpool_mgr import Endpoint
        from envpool_mgr_adapters.carla import CarlaProbe
        endpoint = Endpoint.parse(sys.argv[1])
        print(all(CarlaProbe()(endpoint) for _ in range(5)), "carla" in sys.modules)
    """
    assert output_of(tmp_path, source, server.endpoint.address) == "True False\n"
    assert env.step(0)[4]["frame"] == frame + 1


@pytest.mark.parametrize(
    "fault", ["kill", "freeze", pytest.param("stuck_game_thread", marks=standin_only)]
)
def test_the_probe_fails_on_a_dead_or_stuck_server(attach, fault):
    _, server = attach()
    server.suffer(fault)
    with pytest.raises((ConnectionError, TimeoutError)):
        CarlaProbe().check(server.endpoint, 0.3)


def test_the_probe_is_not_fooled_by_another_kind_of_server(make_pool):
    web = [sys.executable, "-m", "http.server", "--bind", "{host}", "{port}"]
    endpoint = slot_of(make_pool(Command(web, probe=lambda at: is_listening(at.port)))).endpoint
    with pytest.raises((ConnectionError, TimeoutError)):
        CarlaProbe().check(endpoint, 0.3)


@pytest.mark.parametrize("fault", ["crash", "freeze"])
def test_the_stand_in_crashes_and_freezes_on_request(root, make_pool, fault):
    pool = make_pool(Command(STANDIN, ports=2, probe=CarlaProbe()))
    standin.inject(slot_of(pool).endpoint, fault)
    failure = until(lambda: slot_of(pool).last_failure)
    assert (signal.SIGKILL.name if fault == "crash" else "frozen") in failure


def test_installing_the_stand_in_never_replaces_a_real_script(tmp_path):
    with pytest.raises(FileExistsError):
        standin.install(echoing_root(tmp_path))


def test_only_a_wheel_that_pypi_has_is_advised(root):
    with pytest.raises(ConfigError, match=r"Install carla==0\.9\.16"):
        check_versions("0.9.15", "0.9.16")
    with pytest.raises(ConfigError, match=r"PyPI has no such.*server of version 0\.9\.16"):
        check_versions("0.9.16", "0.10.0")


@standin_only
def test_the_probe_keeps_one_connection_and_asks_the_version_once(attach, monkeypatch):
    pool, server = attach()
    pool.close()
    calls, call = [], _rpc.Connection.call

    def noted(connection, method, *args, **options):
        calls.append((connection, method))
        return call(connection, method, *args, **options)

    monkeypatch.setattr(_rpc.Connection, "call", noted)
    probe = CarlaProbe()
    assert all(probe(server.endpoint) for _ in range(3))
    server.suffer("freeze")
    with pytest.raises(TimeoutError):
        probe.check(server.endpoint, 0.1)
    for process in process_tree(server._instance.pid):
        process.resume()
    probe.check(server.endpoint, 30)
    assert len({connection for connection, _ in calls}) == 1
    assert [method for _, method in calls].count("version") == 1
    server.stop()
    server.start()
    assert probe(server.endpoint)
    assert calls[0][0].has_hung_up
    assert pickle.loads(pickle.dumps(probe))(server.endpoint)


def test_the_probe_brings_carlas_time_outs_to_any_backend(make_pool):
    pool = make_pool(Attached(list, probe=CarlaProbe()), ready=False)
    assert (pool._info.timeouts["acquire_timeout"], pool._info.timeouts["probe_timeout"]) == (
        1200,
        10,
    )
    assert Command(STANDIN, probe=CarlaProbe()).defaults["startup_timeout"] == 600


def test_a_dvs_camera_with_no_events_holds_up_no_step(make_pool, make_env, backend):
    sensors = {**SENSORS, "events": Sensor("sensor.camera.dvs")}
    env = make_env(lambda at: Driving(at, sensors=sensors), pool=make_pool(backend))
    env.reset()
    assert not env.step(0)[3]
    assert inside(env, lambda inner: type(inner.readings["events"])) is list
