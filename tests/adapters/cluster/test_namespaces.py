"""Two Ray nodes across a real network boundary, which the test makes and nothing else can reach."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("ray")

from envpool_mgr._backends.process import Log
from envpool_mgr.extend import Process
from tests.support import cli, until, users_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

HEAD, RIG = "198.51.100.1", "198.51.100.2"
DRIVER = f"""
import ray
from envpool_mgr import GrpcEnv, GrpcServer, ResilientEnv
from envpool_mgr_adapters.ray import RayPool

ray.init(address="{HEAD}:6379", log_to_driver=False)
with RayPool(GrpcServer("CartPole-v1"), resources={{"sim": 1}}) as pool:
    with ResilientEnv(GrpcEnv, pool=pool, acquire_timeout=200) as env:
        env.reset()
        print("reward", env.step(0)[1], "from", pool.status().slots[0].endpoint.host)
"""


@pytest.fixture
def spaces():
    """For each node, what to put before a command to run it there."""
    names = {HEAD: f"envpool-{os.getpid()}-head", RIG: f"envpool-{os.getpid()}-rig"}
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root, and iproute2")

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, timeout=30)

    with contextlib.ExitStack() as stack:
        for name in names.values():
            if subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("this root may not make network namespaces")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[HEAD]} type veth peer name wire netns {names[RIG]}")
        for address, name in names.items():
            for line in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {line}")
        yield {address: ["ip", "netns", "exec", name] for address, name in names.items()}


def test_an_endpoint_has_its_nodes_address_and_the_doctor_sees_every_node(spaces, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    shared = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}
    shared |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "GLOO_SOCKET_IFNAME": "wire"}
    shared |= dict.fromkeys(("RAY_AUTH_TOKEN", "ENVPOOL_MGR_TOKEN"), "f" * 64)
    shared |= {"RAY_AUTH_MODE": "token", "no_proxy": "*"}
    roles = {
        HEAD: ["--head", "--include-dashboard=false"],
        RIG: [f"--address={HEAD}:6379", '--resources={"sim": 1}'],
    }
    with contextlib.ExitStack() as stack:
        for address, flags in roles.items():
            argv = [
                *spaces[address],
                str(Path(sys.executable).with_name("ray")),
                "start",
                "--block",
            ]
            argv += [f"--node-ip-address={address}", "--num-cpus=1", *flags]
            argv += ["--object-store-memory=100000000"]
            log = Log(tmp_path / f"{address}.log", 2**20, address, print)
            own = {"RAY_worker_register_timeout_seconds": "59"} if address == RIG else {}
            stack.callback(Process(argv, env=users_environment(**shared, **own), log=log).stop)
            until_started(log.path)

        python = [*spaces[HEAD], sys.executable]
        assert f"reward 1.0 from {RIG}" in cli(tmp_path, "-c", DRIVER, program=python, **shared)
        doctor = ["-m", "envpool_mgr", "doctor", "--json", "--ray", f"{HEAD}:6379"]
        output = cli(tmp_path, *doctor, program=python, status=1, **shared)
    findings = json.loads(output.splitlines()[0])["findings"]
    seen = {(f["node"].split()[0], f["check"], f["level"]) for f in findings if f["node"]}
    assert {(HEAD, "registration", "ok"), (RIG, "registration", "fail")} <= seen
    assert [f["level"] for f in findings if f["check"] == "reach"] == ["ok"] * 4


def until_started(log):
    until(lambda: "Ray runtime started" in log.read_text(), timeout=200, what=log.read_text)
