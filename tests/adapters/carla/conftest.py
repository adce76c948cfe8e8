"""The official client, against the server in CARLA_ROOT if that is set, or else the stand-in.

No test imports `carla` into pytest's own process, which the client could abort.
"""

import functools
import importlib.util
import os

import pytest

from envpool_mgr import Attached
from envpool_mgr._backends.ports import PortGroup
from envpool_mgr._backends.process import Log, process_tree
from envpool_mgr.extend import Launch
from envpool_mgr_adapters.carla import CarlaProbe, CarlaServer, standin
from tests.support import freeze, until

REAL = os.environ.get("CARLA_ROOT")
BOOT = 600 if REAL else 60
TIMEOUTS = (
    {"step_timeout": 10, "reset_timeout": 120}
    if REAL
    else {"step_timeout": 1.5, "reset_timeout": 4}
)
standin_only = pytest.mark.skipif(bool(REAL), reason="a real server cannot be made to do this")


@pytest.fixture
def root(tmp_path):
    if importlib.util.find_spec("carla") is None:
        pytest.skip("the carla package has no wheel for this Python")
    return REAL or standin.install(tmp_path / "carla")


@pytest.fixture
def backend(root):
    return CarlaServer(root, allow_root=not REAL)


class Server:
    """A server on fixed ports that no pool owns."""

    def __init__(self, root, folder):
        group = PortGroup.anywhere("127.0.0.1", 4)
        group.release()
        self._backend = CarlaServer(root, first_port=group.first, allow_root=not REAL)
        self._log = Log(folder / f"carla-{group.first}.log", 2**20, "", print)
        self.start()

    def start(self):
        launch = Launch(slot=0, generation=1, host="127.0.0.1", log=self._log, on_exit=id)
        self._instance = self._backend.start(launch)
        self.endpoint = self._instance.endpoint
        until(functools.partial(CarlaProbe(), self.endpoint), timeout=BOOT)

    def stop(self):
        self._backend.stop(self._instance, 0)

    def suffer(self, fault):
        if fault == "kill":
            self.stop()
        elif fault == "freeze":
            for process in process_tree(self._instance.pid):
                freeze(process.pid)
        else:
            standin.inject(self.endpoint, fault)


@pytest.fixture
def attach(root, tmp_path, make_pool):
    """Starts servers, and returns a pool that is attached to them and the servers."""
    servers = []

    def attach(count=1):
        for _ in range(count):
            servers.append(Server(root, tmp_path))
        addresses = [server.endpoint.address for server in servers]
        return make_pool(Attached(addresses, probe=CarlaProbe()), probe_timeout=2), *servers

    yield attach
    for server in servers:
        server.stop()
