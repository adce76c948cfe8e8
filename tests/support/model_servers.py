"""Runs the stand-in model servers and the commands before them, and talks to them."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

from envpool_mgr import Command, HttpProbe
from tests.support import users_environment
from tests.support.services import noted, raw

SERVER = [sys.executable, "-IS", str(Path(__file__).with_name("model_server.py"))]


def backend(folder, kind="vllm", *key, probe=None):
    return Command([*SERVER, kind, "{port}", str(folder), *key], probe=probe or HttpProbe())


class Restartable:
    """A process that the test may kill and start again. Its errors go to the file `log`."""

    def __init__(self, folder, argv, announcement="", **variables):
        self._argv, self._announcement = [str(word) for word in argv], announcement
        self._folder, self._variables, self.log = folder, variables, folder / "errors.log"
        self.start()

    def start(self):
        with self.log.open("a") as log:
            options = {"cwd": self._folder, "env": users_environment(**self._variables)}
            self.process = subprocess.Popen(
                self._argv, stdout=subprocess.PIPE, stderr=log, text=True, **options
            )
        is_up = any(self._announcement in line for line in iter(self.process.stdout.readline, ""))
        assert is_up, self.log.read_text()

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.communicate(timeout=60)

    def restart(self, how=signal.SIGKILL):
        self.stop(how)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


class Port:
    """Kept bound, so that no other test takes it while its server is down."""

    def __init__(self, stack):
        self._socket = stack.enter_context(socket.socket())
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("127.0.0.1", 0))
        self.number = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.number}"


def attached(stack, folder, kind="vllm", *key):
    """A replica that no pool owns."""
    port = Port(stack)
    server = stack.enter_context(Restartable(folder, [*SERVER, kind, port.number, folder, *key]))
    server.url = port.url
    return server


def gateway_before(stack, folder, servers, *options, **variables):
    port, urls = Port(stack), [server.url for server in servers]
    argv = [sys.executable, "-m", "envpool_mgr", "gateway", *urls, "--port", port.number]
    argv += ["--probe-interval", 0.1, *options]
    gateway = stack.enter_context(Restartable(folder, argv, "Gateway", **variables))
    gateway.url = port.url
    return gateway


def served(stack, folder, size):
    """`envpool-mgr serve`, with replicas of its own behind a gateway."""
    port, command = Port(stack), json.dumps([*SERVER, "vllm", "{port}", str(folder)])
    (folder / "pool.toml").write_text(
        f'[pools.policy]\ncommand = {command}\nprobe = "/health"\nsize = {size}\ncapacity = 16\n'
        f"probe_interval = 0.2\ngateway = {{ port = {port.number} }}\n"
    )
    argv = [sys.executable, "-m", "envpool_mgr", "serve"]
    gateway = stack.enter_context(Restartable(folder, argv, "Gateway", TMPDIR=str(folder)))
    gateway.url = port.url
    return gateway


def weights(folder, version):
    """Writes that version, as a trainer does, and gives its folder."""
    (path := folder / f"step_{version}").mkdir(exist_ok=True)
    (path / "version").write_text(str(version))
    return str(path)


def call(url, route, key=None, **job):
    """The status and the JSON of a POST."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    status, _, body = raw(url, "POST", route, json.dumps(job), **headers)
    return status, json.loads(body)


def heard(folder, pid, *routes):
    """The routes of the requests that a process has had, or those among `routes`."""
    own = [route for route, by, _ in noted(folder, "heard") if int(by) == pid]
    return [route for route in own if route in routes or not routes]
