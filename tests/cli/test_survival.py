"""`serve` outlasts what a shared machine does to it, and does not stay up without its pool."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from envpool_mgr import Pool, read_incidents
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._pool import messages, registry
from envpool_mgr._pool.relay import Relay
from tests.support import cli, cli_process, kill, slot_of, stub, until, until_replaced
from tests.support.pages import fetch
from tests.support.services import on_a_loop

# Linux does not hold root to the limit on processes. This user can still use root's files.
NOT_ROOT = "setpriv --reuid 54321 --inh-caps +dac_override --ambient-caps +dac_override"
AT_THE_LIMIT = """
import sys
from tests.cli.test_survival import meet_the_limit_on_processes
meet_the_limit_on_processes(sys.argv[1])
"""
# A stand-in for a bug of ours, which strikes in the pool's thread.
WITH_A_BUG = """
from envpool_mgr._cli import main
from envpool_mgr._core.machine import Machine
Machine.obstacle_to_draining = None
main()
"""


def write_pool_file(folder, *names):
    command = [*stub.SERVER, "{port}", str(folder)]
    tables = (f'[pools.{name}]\ncommand = {command}\nprobe = "tcp"\n' for name in names)
    (folder / "pool.toml").write_text("".join(tables))


def meet_the_limit_on_processes(folder):
    with Pool(stub.backend(folder), backoff=0.05, max_backoff=0.1, log_dir=folder) as pool:
        pool.wait_ready(60)
        metrics, us = pool.serve_metrics(), psutil.Process()
        usual = us.rlimit(psutil.RLIMIT_NPROC)
        us.rlimit(psutil.RLIMIT_NPROC, (1, usual[1]))
        kill(slot_of(pool).pid)
        until(lambda: {"exited", "start_failed"} <= {i.kind for i in read_incidents(folder)})
        assert all("envpool_mgr_" in fetch(metrics) for _ in range(40))
        us.rlimit(psutil.RLIMIT_NPROC, usual)
        assert stub.ask(until_replaced(pool).endpoint)


def test_a_pool_survives_the_limit_on_processes_during_its_first_incident(tmp_path):
    as_user = NOT_ROOT.split() if os.getuid() == 0 else []
    if as_user and (not shutil.which("setpriv") or subprocess.run([*as_user, "true"]).returncode):
        pytest.skip("this root cannot act as another user")
    program = [*as_user, sys.executable, "-B", "-c", AT_THE_LIMIT]
    with cli_process(tmp_path, tmp_path, program=program) as process:
        assert process.wait(100) == 0


def test_a_message_that_cannot_be_read_costs_only_its_connection(make_pool):
    pool = make_pool()
    incident = Incident(time=0, pool="pool", event="fault", kind="crash", detail="")
    incident.recent_actions = ["@"]
    body = messages.pack(messages.Record(0, incident))[4:]
    body = body.replace(b"\xa1@", b"\x91" * 500_000 + b"\x00")  # lists within lists
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(30)
        sock.connect(pool._info.address)
        sock.sendall(len(body).to_bytes(4, "little") + body)
        assert sock.recv(1) == b""
    with pool.lease(timeout=30) as lease:
        assert stub.ask(lease.endpoint)


@pytest.mark.parametrize("command", ["serve", "gateway"])
def test_the_command_fails_if_a_pools_thread_ends(tmp_path, tmp_path_factory, command):
    write_pool_file(tmp_path, "sim", "other")
    short = tmp_path_factory.mktemp("t")  # a socket's path must fit in 108 bytes
    with stub.running(tmp_path) as (_, address):
        arguments = [address, "--port", 0] if command == "gateway" else []
        program = [sys.executable, "-c", WITH_A_BUG, command]
        with cli_process(tmp_path, *arguments, program=program, TMPDIR=str(short)) as process:
            process.stdout.readline()
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(str(next(short.glob("*/pool.sock"))))
                sock.sendall(messages.pack(messages.Order(1, 0, drained=True, force=False)))
                assert process.wait(60) == 1


def test_serve_listens_again_after_a_cleaner_has_emptied_its_folders(tmp_path):
    write_pool_file(tmp_path, "sim")
    with cli_process(tmp_path, "serve", TMPDIR=str(tmp_path)) as serve:
        serve.stdout.readline()
        (pool := Pool.connect("sim")).wait_ready(60)
        socket_folder = Path(pool._info.address).parent
        folders = [socket_folder, pool.log_dir, Path(os.environ["ENVPOOL_MGR_RUN_DIR"])]
        with pool.lease() as lease:
            for folder in folders:
                folder.rename(tmp_path / f"removed-{folder.name}")
            until(lambda: "1 of 1 ready" in cli(tmp_path, "status", status=None))
            assert lease.lost is None
        assert "is running already" in cli(tmp_path, "serve", status=1)
        assert {folder.stat().st_mode & 0o777 for folder in folders} == {0o700}
        kill(slot_of(pool).pid)
        until(lambda: read_incidents(pool.log_dir))
        serve.terminate()
        assert serve.wait(30) == 0
    assert not socket_folder.exists()


def test_a_pool_leaves_its_name_to_one_that_has_taken_it_meanwhile(make_pool):
    old, new = make_pool(name="sim"), make_pool(name="sim")
    old.publish()
    with registry.turn():
        Path(os.environ["ENVPOOL_MGR_RUN_DIR"], "sim.json").unlink()
        new._entry = registry.Entry(new._info)
    old.close()
    assert Pool.connect("sim")._info.address == new._info.address


@on_a_loop
async def test_a_nodes_relay_listens_again_too(tmp_path_factory):
    address = tmp_path_factory.mktemp("relay") / "node" / "sock"
    await (relay := Relay(str(address), lease_timeout=30)).start()
    shutil.rmtree(address.parent)
    await relay.pull(0)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(str(address))
        sock.sendall(b"hello")
        assert await relay.pull(30) == [(0, b"hello")]
    relay.close()
