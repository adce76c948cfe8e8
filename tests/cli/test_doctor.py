"""Each check fires, and keeps quiet."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys

import pytest

from envpool_mgr._doctor import machine, shipping, versions
from tests.support import cli

UV = {"UV_RUN_RECURSION_DEPTH": "1"}


def test_hostname(tmp_path, monkeypatch):
    def level(address, has_peers=True):
        (tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{address} {socket.gethostname()}\n")
        return machine.hostname(has_peers=has_peers, hosts_file=tmp_path / "hosts").level

    monkeypatch.setattr(socket, "gethostname", lambda: "rig")
    assert (level("127.0.1.1"), level("127.0.1.1", has_peers=False)) == ("fail", "warn")
    assert level("192.0.2.1") == level("# 127.0.1.1") == "ok"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    assert level("127.0.1.1") == "ok"


@pytest.mark.parametrize("heavy", ["env/pyvenv.cfg", "data/runs/large"])
def test_working_directory(tmp_path, heavy):
    for name in (heavy, ".venv/pyvenv.cfg"):  # Ray leaves the second out by itself
        (tmp_path / name).parent.mkdir(parents=True)
        with (tmp_path / name).open("wb") as file:
            file.truncate(2**31 * name.endswith("large"))
    assert shipping.working_directory(tmp_path, {}).level == "warn"
    assert shipping.working_directory(tmp_path, UV).level == "fail"
    (tmp_path / ".rayignore").write_text("env/\n/data/runs\n")
    assert shipping.working_directory(tmp_path, UV).level == "ok"


def test_uv_hook():
    assert shipping.uv_hook(UV).level == "fail"
    assert shipping.uv_hook({**UV, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}).level == "ok"
    assert shipping.uv_hook({}).level == "ok"


def test_registration():
    name = "RAY_worker_register_timeout_seconds"
    environments = {name: "10"}, UV, {}, {**UV, name: "600"}
    assert [shipping.registration(e).level for e in environments] == ["fail", "fail", "ok", "ok"]


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("unshare"), reason="mounting needs root")
@pytest.mark.parametrize(("size", "level"), [("64m", "fail"), ("512m", "warn"), ("2g", "ok")])
def test_shared_memory(tmp_path, size, level):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("this root may not mount")
    mount = f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"'
    program = ["unshare", "--mount", "sh", "-c", mount, "sh", sys.executable, "-m", "envpool_mgr"]
    assert f"{level:5} shared-memory" in cli(tmp_path, "doctor", program=program, status=None)


def test_descriptors():
    before, levels = resource.getrlimit(resource.RLIMIT_NOFILE), []
    try:
        for limit in (512, 1024, 4096):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
            levels.append(machine.descriptors().level)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert levels == ["fail", "warn", "ok"]


def test_proxies():
    proxied = {
        "HTTP_PROXY": "http://me:sesame@proxy.invalid",
        "no_proxy": "127.0.0.1, .lab.invalid",
    }
    finding = machine.proxies(proxied, ["gpu.invalid", "sim.lab.invalid"])
    assert (finding.level, finding.remedy.split()[1]) == ("fail", "gpu.invalid")
    assert "sesame" not in str(finding)
    assert machine.proxies(proxied, []).level == machine.proxies({}, ["gpu.invalid"]).level == "ok"


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({}, ""),
        ({"gymnasium": "1.4.0"}, "gymnasium==1.2.2"),
        ({"ray": "2.9.0"}, "ray>=2.57"),
        ({"verifiers": "0.1.8"}, "verifiers>=0.3.1"),
        ({"carla": "0.9.5"}, "carla>=0.9.15"),
    ],
)
def test_versions(tmp_path, monkeypatch, change, remedy):
    fitting = {"gymnasium": "1.2.2", "ray": "2.57.0", "verifiers": "0.4.0", "carla": "0.10.0"}
    for name, version in {**fitting, "dm_tree": "0.1", **change}.items():
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        needs = 'Requires-Dist: gymnasium==1.2.2; extra == "rllib"\n' * (name == "ray")
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{needs}")
    monkeypatch.syspath_prepend(tmp_path)
    assert versions.versions().remedy == (remedy and f"pip install '{remedy}'")


def test_reach_and_the_exit_status(tmp_path):
    def examine(address, status):
        report = json.loads(cli(tmp_path, "doctor", "--json", "--address", address, status=status))
        assert report["ok"] == all(finding["level"] != "fail" for finding in report["findings"])
        return report["findings"][-1]["level"]

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        assert examine(address, None) == "ok"
    assert examine(address, 1) == "fail"
