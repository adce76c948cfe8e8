"""A launched server that binds every interface, seen from another network namespace."""

import io
import os
import socket

import pytest

from envpool_mgr._backends import ports
from tests.support.engine import ordinary_user
from tests.support.network import HERE, two_machines

# Its second port opens only after it has passed its probe.
SERVER = """
import socket, sys

def listen(port):
    six = ":" in sys.argv[1]
    family = socket.AF_INET6 if six else socket.AF_INET
    return socket.create_server((sys.argv[1], port), family=family, dualstack_ipv6=six)

first = listen(int(sys.argv[2]))
for number in range(10000):
    first.accept()[0].close()
    if number == 2:
        late = listen(int(sys.argv[2]) + 1)
"""
OWNER = f"""
import socket, sys
from pathlib import Path
from envpool_mgr import Command, TcpProbe
from envpool_mgr._backends.base import Launch
from envpool_mgr._backends.process import Log
from tests.support import until

def passes():
    try:
        backend.probe(instance, 5)
    except ConnectionRefusedError:
        return False
    return True

socket.setdefaulttimeout(30)  # which must not make the server's socket one that does not block
host, bound, first_port = sys.argv[1:]
argv = [sys.executable, "-Sc", {SERVER!r}, bound, "{{port}}"]
backend = Command(argv, probe=TcpProbe(), ports=2, first_port=int(first_port) or None)
log = Log(Path.home() / "log", 2**20, "", print)
instance = backend.start(Launch(slot=0, generation=1, host=host, log=log, on_exit=id))
until(lambda: passes() and not instance.unopened)
print(*instance.endpoint.ports, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("host", "bound", "first_port", "is_reached"),
    [
        ("127.0.0.1", "0.0.0.0", 0, False),
        ("127.0.0.1", "::", 0, False),
        ("127.0.0.1", "0.0.0.0", 2000, True),
        (HERE, "0.0.0.0", 0, True),
    ],
)
def test_only_a_pool_that_is_meant_to_be_reached_is(host, bound, first_port, is_reached):
    if bound == "::" and not os.path.exists("/proc/net/tcp6"):
        pytest.skip("it needs IPv6")
    with (
        two_machines() as (here, there),
        ordinary_user() as (home, user),
        here.python(OWNER, host, bound, first_port, user=user, cwd=home) as owner,
    ):
        opened = owner.stdout.readline().split()
        assert [here.reaches(host, port) for port in opened] == [True, True]
        assert [there.reaches(HERE, port) for port in opened] == [is_reached] * 2
        warnings = owner.communicate(timeout=30)[1]
    assert warnings.count("Other machines can reach") == bool(first_port)


# A stand-in for a kernel that refuses: Linux before 5.7, gVisor, or a container without ptrace.
REFUSED = """
import errno, os, sys
from envpool_mgr import Command, Pool, TcpProbe, _linux

def refuse(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

_linux.pidfd_getfd = refuse
for bound in ("{host}", "0.0.0.0"):
    argv = [sys.executable, "-Sm", "http.server", "-b", bound, "{port}"]
    with Pool(Command(argv, probe=TcpProbe()), size=2) as pool:
        pool.wait_ready(60)
        pool.restart(0)
    print("done with", bound, file=sys.stderr)
"""


def test_where_it_cannot_be_enforced_that_is_said_once(tmp_path):
    with two_machines() as (here, _), here.python(REFUSED, cwd=tmp_path) as owner:
        before, _, after = owner.communicate(timeout=100)[1].partition("done with {host}")
    assert "can reach" not in before
    assert after.count("Other machines can reach port") == 1
    assert "Function not implemented" in after
    assert "done with 0.0.0.0" in after


# The owner plays a daemon that listens for the command.
DAEMON = """
import socket
from envpool_mgr import Command, Pool, TcpProbe
from tests.support import slot_of, until

with Pool(Command("sleep 600", probe=TcpProbe(), verify_listener=False)) as pool:
    with socket.create_server(("", until(lambda: slot_of(pool).endpoint).port)) as daemon:
        pool.wait_ready(60)
        print(daemon.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))
"""


def test_a_daemons_socket_is_reported_and_left_alone(tmp_path):
    with two_machines() as (here, _), here.python(DAEMON, cwd=tmp_path) as owner:
        device, warnings = owner.communicate(timeout=100)
    assert (device, warnings.count("a daemon or another user holds the socket")) == ("b''\n", 1)


def test_a_listener_is_found_behind_a_connection(monkeypatch):
    """A stand-in for gVisor's table, which has no order: the real one, with its rows reversed."""

    def reversed_table(path):
        with open(path) as table:
            heading, *rows = table
        return io.StringIO("".join([heading, *reversed(rows)]))

    monkeypatch.setattr(ports, "open", reversed_table, raising=False)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        assert ports.is_listening(server.getsockname()[1])
        assert not ports.is_listening(client.getsockname()[1])
