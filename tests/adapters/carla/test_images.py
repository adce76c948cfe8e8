"""The stand-in CARLA in real containers, and the command that checks a real CARLA.

Podman plays Docker, under its name. It takes `--gpus`, and does nothing with it.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from envpool_mgr import ConfigError, PoolUnavailable
from envpool_mgr_adapters.carla import CarlaServer, standin
from tests.adapters.carla.conftest import standin_only
from tests.adapters.carla.envs import Driving
from tests.support import cli, kill
from tests.support.engine import IMAGE, MOUNTS, empty_root, ordinary_user

pytestmark = standin_only
CHECK = [sys.executable, "-m", "envpool_mgr_adapters.carla"]


def test_each_container_has_its_ports_and_the_jobs_gpu_and_is_removed(
    podman, root, make_pool, make_env, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aa,GPU-bb")
    mount = f"--volume={standin.install(podman.home / 'carla')}:/workspace"
    env = {"PYTHONPATH": os.environ["PYTHONPATH"]}
    pool = make_pool(CarlaServer(image=IMAGE, engine_args=[mount], env=env, cwd="/"), size=2)
    for slot, gpu in zip(pool.status().slots, ("GPU-aa", "GPU-bb"), strict=True):
        config = json.loads(podman("inspect", f"envpool-carla-{slot.endpoint.port}"))[0]["Config"]
        assert f"--gpus=device={gpu}" in config["CreateCommand"]
        assert f"PYTHONPATH={env['PYTHONPATH']}" in config["Env"]
        assert not any("graphicsadapter" in word for word in config["Cmd"])
    env = make_env(Driving, pool=pool)
    env.reset()
    kill(next(slot.pid for slot in pool.status().slots if slot.holders))
    env.reset()
    assert not env.step(0)[3]
    env.close()
    pool.close()
    assert (podman.containers(), podman.volumes()) == ([], [])


APPTAINER = """
import sys, psutil
from envpool_mgr import Pool, ResilientEnv
from envpool_mgr.testing import FaultInjector
from envpool_mgr_adapters.carla import CarlaServer
from tests.adapters.carla.envs import Driving
from tests.support import still_running

image, inside, *binds = sys.argv[1:]
with Pool(CarlaServer(inside, image=image, engine_args=binds, gpus=[1])) as pool:
    with ResilientEnv(Driving, pool=pool, step_timeout=3) as env:
        for fault in ("kill", "freeze"):
            env.reset()
            tree = psutil.Process(pool.status().slots[0].pid).parent().children(recursive=True)
            assert any("-graphicsadapter=1" in process.cmdline() for process in tree)
            FaultInjector(pool).inject(fault)
            assert env.step(0)[3]
            env.reset()
            assert not env.step(0)[3] and not still_running(tree)
"""


@pytest.mark.long
def test_apptainer_runs_the_script_in_the_image_through_a_kill_and_a_freeze(root):
    path = f"{os.environ['PATH']}:{sys.prefix}/apptainer/bin"
    if not shutil.which("apptainer", path=path):
        pytest.skip("it needs Apptainer, which `make test-long` gets if there is a micromamba")
    with ordinary_user() as (home, user):
        image = empty_root(home / "carla.sif")  # a folder, since few may mount a file
        standin.install(image / "opt/it's $HOME")
        for mount in MOUNTS:
            (image / Path(mount).relative_to("/")).mkdir(parents=True, exist_ok=True)
        binds = [f"--bind={mount}" for mount in MOUNTS]
        python = [*user, sys.executable]
        cli(home, "-c", APPTAINER, image, "/opt/it's $HOME", *binds, program=python, PATH=path)


@pytest.fixture
def only_docker(tmp_path, monkeypatch):
    """A `docker` on the PATH, which is never run."""
    (tmp_path / "docker").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_a_job_with_no_gpu_does_not_get_all_of_them(only_docker, make_pool, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(PoolUnavailable, match="this job has 0"):
        make_pool(CarlaServer(image="carla"))


def test_a_wrong_image_or_engine_gets_a_plain_message(only_docker, root):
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
@pytest.mark.timeout(300)
def test_one_command_checks_and_drills_a_carla(root, tmp_path):
    one_core = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]  # see keep_to_one_core
    report = cli(tmp_path, root, "--allow-root", program=[*one_core, *CHECK])
    assert (report.count("\nok  "), report.count("```"), "FAIL" in report) == (6, 2, False)
    assert "Faults survived:  3" in report


def test_that_command_reports_a_carla_that_does_not_start(root, tmp_path):
    (root / "CarlaUE4.sh").write_text("#!/bin/sh\necho no Vulkan device\nexit 1\n")
    report = cli(tmp_path, root, "--allow-root", program=CHECK, status=1, TMPDIR=str(tmp_path))
    assert "no Vulkan device" in report.partition("FAIL")[2]
