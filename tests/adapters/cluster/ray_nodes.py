"""Ray nodes in network namespaces, which the test makes and nothing else can reach."""

import sys
from pathlib import Path

from envpool_mgr._backends.process import Log, Process
from tests.support import until, users_environment
from tests.support.network import Network

HEAD, RIG, OTHER_RIG = "198.51.100.1", "198.51.100.2", "198.51.100.3"


class RayNodes:
    def __init__(self, stack, folder):
        self._network, self._stack, self._folder = Network(stack), stack, folder
        self.machines = {}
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
        return self.machines[address].words

    def add(self, address, *flags, **variables):
        """The head comes first."""
        self.machines[address] = self._network.add(address)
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
