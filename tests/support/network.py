"""Network namespaces of our own, joined to each other and to nothing else."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys

import pytest

from tests.support import users_environment

HERE, THERE = "198.51.100.1", "198.51.100.2"
_CONNECT = "import socket, sys; socket.create_connection(sys.argv[1:], 10)"


class Machine:
    def __init__(self, name):
        self.words = ["ip", "netns", "exec", name]

    def reaches(self, host, port):
        argv = [*self.words, sys.executable, "-Sc", _CONNECT, host, str(port)]
        errors = subprocess.run(argv, capture_output=True, text=True, timeout=60).stderr
        assert not errors or "ConnectionRefusedError" in errors, errors
        return not errors

    def cut_off(self):
        """Nothing is refused: packets to and from this machine vanish."""
        rules = """table inet cut {
            chain in { type filter hook input priority 0; iifname wire drop; }
            chain out { type filter hook output priority 0; oifname wire drop; }
        }"""
        argv = [*self.words, "nft", "-f", "-"]
        subprocess.run(argv, input=rules, text=True, check=True, timeout=30)

    def mend(self):
        subprocess.run([*self.words, "nft", "delete table inet cut"], check=True, timeout=30)

    @contextlib.contextmanager
    def python(self, source, *args, user=(), cwd):
        argv = [*self.words, *user, sys.executable, "-uc", source, *map(str, args)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(
            argv, cwd=cwd, env=users_environment(), text=True, **pipes
        ) as process:
            try:
                yield process
            finally:
                process.kill()


class Network:
    """The first machine has a bridge, and each other one a cable to it. They go with `stack`."""

    def __init__(self, stack):
        if os.geteuid() != 0 or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        self._stack, self._first = stack, None

    def add(self, address):
        """A machine whose interface `wire` has that address."""
        name = f"envpool-{secrets.token_hex(4)}"
        if subprocess.run(["ip", "netns", "add", name], timeout=30).returncode:
            pytest.skip("this root may not make network namespaces")
        self._stack.callback(_ip, f"netns delete {name}")
        if self._first is None:
            self._first = name
            _ip(f"-n {name} link add wire type bridge")
        else:
            port = f"port{address.split('.')[-1]}"
            _ip(f"link add wire netns {name} type veth peer name {port} netns {self._first}")
            _ip(f"-n {self._first} link set {port} master wire up")
        for line in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
            _ip(f"-n {name} {line}")
        return Machine(name)


@contextlib.contextmanager
def two_machines():
    """The one at `HERE`, and the one at `THERE`."""
    with contextlib.ExitStack() as stack:
        network = Network(stack)
        yield [network.add(HERE), network.add(THERE)]


def _ip(line):
    subprocess.run(["ip", *line.split()], check=True, timeout=30)
