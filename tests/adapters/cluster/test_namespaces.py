"""Ray nodes across real network boundaries."""

import contextlib
import json
import shutil
import sys

import pytest

pytest.importorskip("ray")

from tests.adapters.cluster.ray_nodes import HEAD, OTHER_RIG, RIG, RayNodes
from tests.support import cli, cli_process, is_alive, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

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
def nodes(tmp_path):
    with contextlib.ExitStack() as stack:
        yield RayNodes(stack, tmp_path)


def test_an_endpoint_has_its_nodes_address_and_the_doctor_sees_every_node(nodes, tmp_path):
    nodes.add(HEAD)
    nodes.add(RIG, '--resources={"sim": 1}', RAY_worker_register_timeout_seconds="59")
    on_head = {"program": [*nodes.on(HEAD), sys.executable], **nodes.variables}
    assert f"reward 1.0 from {RIG}" in cli(tmp_path, "-c", DRIVER, **on_head)
    doctor = ["-m", "envpool_mgr", "doctor", "--json", "--ray", f"{HEAD}:6379"]
    output = cli(tmp_path, *doctor, status=1, **on_head)
    findings = json.loads(output.splitlines()[0])["findings"]
    seen = {(f["node"].split()[0], f["check"], f["level"]) for f in findings if f["node"]}
    assert {(HEAD, "registration", "ok"), (RIG, "registration", "fail")} <= seen
    assert [f["level"] for f in findings if f["check"] == "reach"] == ["ok"] * 4


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.skipif(not shutil.which("nft"), reason="a partition needs nftables")
def test_of_three_nodes_one_is_cut_off_and_the_episode_and_the_pool_go_on(nodes, tmp_path):
    nodes.add(HEAD)
    for rig in (RIG, OTHER_RIG):
        nodes.add(rig, '--resources={"sim": 2}')
    on_head = {"program": [*nodes.on(HEAD), sys.executable], **nodes.variables}
    with cli_process(tmp_path, "-um", "tests.adapters.cluster.partitioned", **on_head) as driver:
        said = (line.split()[1:] for line in driver.stdout if line.startswith("DRIVER"))
        assert next(said) == [HEAD] * 8  # the nodes of as many coordinators

        victim, server = next(said)
        nodes.machines[victim].cut_off()
        (tmp_path / "is cut off").touch()
        [survivor] = {RIG, OTHER_RIG} - {victim}
        assert next(said) == [survivor] * 2  # the nodes of the pool's instances

        nodes.machines[victim].mend()
        until(lambda: not is_alive(int(server)), timeout=200)
        (tmp_path / "is mended").touch()
        assert driver.wait(200) == 0
