"""Two network namespaces of our own, joined by a wire and to nothing else."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys

import pytest

from tests.support import users_environment

HERE, THERE = "10.213.0.1", "10.213.0.2"
_CONNECT = "import socket, sys; socket.create_connection(sys.argv[1:], 10)"


class Machine:
    def __init__(self, name):
        self.words = ["ip", "netns", "exec", name]

    def reaches(self, host, port):
        argv = [*self.words, sys.executable, "-Sc", _CONNECT, host, str(port)]
        errors = subprocess.run(argv, capture_output=True, text=True, timeout=60).stderr
        assert not errors or "ConnectionRefusedError" in errors, errors
        return not errors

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


@contextlib.contextmanager
def two_machines():
    """The one at `HERE`, and the one at `THERE`."""
    if os.getuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    names = {address: f"envpool-{secrets.token_hex(4)}" for address in (HERE, THERE)}

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, timeout=30)

    with contextlib.ExitStack() as stack:
        for name in names.values():
            if subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("this root may not make network namespaces")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[HERE]} type veth peer name wire netns {names[THERE]}")
        for address, name in names.items():
            for line in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {line}")
        yield [Machine(name) for name in names.values()]
