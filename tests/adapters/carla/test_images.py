"""CARLA from an image, on the stand-in engine, and the command that checks a real CARLA."""

import os
import sys

import pytest

from envpool_mgr import ConfigError
from envpool_mgr_adapters.carla import CarlaServer, standin
from tests.adapters.carla.conftest import standin_only
from tests.adapters.carla.envs import Driving
from tests.support import cli, kill, slot_of

pytestmark = standin_only
CHECK = [sys.executable, "-m", "envpool_mgr_adapters.carla"]


def test_each_container_has_its_ports_and_its_gpu_and_is_removed(engine, root, make_pool, make_env):
    engine.images["carlasim/carla:0.9.16"] = root
    backend = CarlaServer(image="carlasim/carla:0.9.16", gpus=[2, 5], env={"MODE": "x"})
    pool = make_pool(backend, size=2)
    for run, slot, gpu in zip(engine.runs, pool.status().slots, (2, 5), strict=True):
        assert (run.gpus, run.network, run.rm) == (f"device={gpu}", "host", True)
        assert run.env == ["NVIDIA_DRIVER_CAPABILITIES=all", "MODE"]
        assert f"-carla-rpc-port={slot.endpoint.port}" in run.command
        assert not any("graphicsadapter" in word for word in run.command)
    env = make_env(Driving, pool=pool)
    env.reset()
    kill(next(slot.pid for slot in pool.status().slots if slot.holders))
    env.reset()
    assert not env.step(0)[3]
    env.close()
    pool.close()
    assert not engine.containers


def test_apptainer_runs_the_script_in_the_image(make_pool, tmp_path, monkeypatch):
    """The stand-in for `apptainer` notes its words, and runs what follows the image."""
    (program := tmp_path / "apptainer").write_text(
        f'#!/bin/sh\necho "$@" > {tmp_path}/words\nshift 4\n"$@"\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    inside = standin.install(tmp_path / "it's $HOME")
    pool = make_pool(CarlaServer(inside, image="carla.sif", gpus=[1], allow_root=True))
    words = (tmp_path / "words").read_text().split()
    assert words[:4] == ["exec", "--nv", "--writable-tmpfs", "carla.sif"]
    assert {"-graphicsadapter=1", f"-carla-rpc-port={slot_of(pool).endpoint.port}"} <= set(words)


def test_a_wrong_image_or_engine_gets_a_plain_message(engine, root, monkeypatch):
    monkeypatch.setenv("PATH", str(engine.bin))
    CarlaServer(image="127.0.0.1:5000/carla")
    for options, text in (
        ({"image": "carlasim/carla:0.9.13"}, "version 0.9.13"),
        ({"image": "carla.sif"}, "needs apptainer"),
        ({"image": "carla", "engine": "lxc"}, "engine must be"),
        ({"engine": "docker"}, "need an image"),
    ):
        with pytest.raises(ConfigError, match=text):
            CarlaServer(**options)


@pytest.mark.slow
def test_one_command_checks_and_drills_a_carla(root, tmp_path):
    report = cli(tmp_path, root, "--allow-root", program=CHECK)
    assert (report.count("\nok  "), report.count("```"), "FAIL" in report) == (6, 2, False)
    assert "Faults survived:  3" in report


def test_that_command_reports_a_carla_that_does_not_start(root, tmp_path):
    (root / "CarlaUE4.sh").write_text("#!/bin/sh\necho no Vulkan device\nexit 1\n")
    report = cli(tmp_path, root, "--allow-root", program=CHECK, status=1, TMPDIR=str(tmp_path))
    assert "no Vulkan device" in report.partition("FAIL")[2]
