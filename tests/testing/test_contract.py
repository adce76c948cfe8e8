"""Every backend passes the contract, and the contract can fail."""

import subprocess
import threading

import pytest

from envpool_mgr import Attached, Endpoint, GrpcEnv, GrpcServer
from envpool_mgr.extend import Backend, Exit, Instance
from envpool_mgr.testing import BackendContract
from tests.support import stub


class StubContract(BackendContract):
    @pytest.fixture(autouse=True)
    def _folder(self, tmp_path):
        self.folder = tmp_path

    def use(self, endpoint):
        stub.ask(endpoint, "step")


class TestCommand(StubContract):
    def make_backend(self):
        return stub.backend(self.folder, ports=2)


class TestAttached(StubContract):
    @pytest.fixture(autouse=True)
    def _servers(self, tmp_path):
        with stub.running(tmp_path) as (_, first), stub.running(tmp_path) as (_, second):
            self.addresses = [first, second]
            yield

    def make_backend(self):
        return Attached(self.addresses, probe=stub.ask)


@pytest.mark.slow
class TestGrpcServer(BackendContract):
    def make_backend(self):
        return GrpcServer("CartPole-v1")

    def use(self, endpoint):
        with GrpcEnv(endpoint) as env:
            env.reset()
            env.step(0)


class Homemade(Backend):
    """A backend as a user might write it, from the public names alone."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, launch):
        process = subprocess.Popen([*stub.SERVER, "0", self.folder], stdout=subprocess.PIPE)
        with process.stdout:
            port = int(process.stdout.readline().split()[-1])
        threading.Thread(target=lambda: launch.on_exit(Exit(process.wait())), daemon=True).start()
        instance = Instance(endpoint=Endpoint(launch.host, port), pid=process.pid)
        instance.process = process
        return instance

    def probe(self, instance, timeout):
        stub.ask(instance.endpoint, timeout=timeout)

    def stop(self, instance, grace):
        instance.process.kill()
        instance.process.wait()


class TestHomemade(StubContract):
    def make_backend(self):
        return Homemade(self.folder)


def test_a_backend_that_only_asks_politely_fails_the_contract(tmp_path):
    class Polite(Homemade):
        def stop(self, instance, grace):
            instance.process.terminate()

    contract = BackendContract()
    contract.make_backend = lambda: Polite(tmp_path)
    with pytest.raises(AssertionError, match="were alive"):
        contract.test_stop_ends_a_frozen_instance()
