"""Ray nodes in network namespaces, which the test makes and nothing else can reach."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from envpool_mgr._backends.process import Log, Process
from tests.support import until, users_environment

HEAD, RIG, OTHER_RIG = "198.51.100.1", "198.51.100.2", "198.51.100.3"


class Network:
    """The head's namespace has a bridge, and each other node has a cable to it."""

    def __init__(self, stack, folder):
        if os.geteuid() != 0 or not shutil.which("ip"):
            pytest.skip("network namespaces need root, and iproute2")
        self._stack, self._folder = stack, folder
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.variables = {
            "HOME": str(folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "f" * 64,
            "ENVPOOL_MGR_TOKEN": "f" * 64,
            "GLOO_SOCKET_IFNAME": "wire",
            "no_proxy": "*",
        }

    def on(self, address):
        """What to put before a command to run it on that node."""
        return ["ip", "netns", "exec", _name(address)]

    def add_node(self, address, *flags, **variables):
        """The head comes first."""
        self._connect(address)
        role = (
            ["--head", "--include-dashboard=false"]
            if address == HEAD
            else [f"--address={HEAD}:6379"]
        )
        argv = [*self.on(address), str(Path(sys.executable).with_name("ray")), "start", "--block"]
        argv += [f"--node-ip-address={address}", "--num-cpus=1", "--object-store-memory=100000000"]
        log = Log(self._folder / f"{address}.log", 2**20, address, print)
        env = users_environment(**self.variables, **variables)
        self._stack.callback(Process([*argv, *role, *flags], env=env, log=log).stop)
        output = log.path.read_text
        until(lambda: "Ray runtime started" in output(), timeout=200, what=output)

    def cut_off(self, address):
        """Nothing is refused: packets to and from that node vanish."""
        rules = """table inet cut {
            chain in { type filter hook input priority 0; iifname wire drop; }
            chain out { type filter hook output priority 0; oifname wire drop; }
        }"""
        argv = [*self.on(address), "nft", "-f", "-"]
        subprocess.run(argv, input=rules, text=True, check=True, timeout=30)

    def mend(self, address):
        subprocess.run([*self.on(address), "nft", "delete table inet cut"], check=True, timeout=30)

    def _connect(self, address):
        name, head = _name(address), _name(HEAD)
        if subprocess.run(["ip", "netns", "add", name], timeout=30).returncode:
            pytest.skip("this root may not make network namespaces")
        self._stack.callback(_ip, f"netns delete {name}")
        if address == HEAD:
            _ip(f"-n {head} link add wire type bridge")
        else:
            port = f"port{address.split('.')[-1]}"
            _ip(f"link add wire netns {name} type veth peer name {port} netns {head}")
            _ip(f"-n {head} link set {port} master wire up")
        for line in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
            _ip(f"-n {name} {line}")


def _name(address):
    return f"envpool-{os.getpid()}-{address}"


def _ip(line):
    subprocess.run(["ip", *line.split()], check=True, timeout=30)
