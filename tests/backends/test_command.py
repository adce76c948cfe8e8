import json
import os
import signal
import socket
import sys

import psutil
import pytest

from envpool_mgr import Command, ConfigError, PoolUnavailable, TcpProbe
from envpool_mgr._backends.ports import PortGroup
from tests.support import is_alive, slot_of, stub, until, until_replaced

REPORTER = (
    "import json, os, sys, time; "
    "print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)])); time.sleep(600)"
)


def launched_with(make_pool, *args, size=1, **options):
    """The endpoint, arguments, folder and environment of each instance."""
    command = Command([sys.executable, "-Sc", REPORTER, *args], probe=lambda at: True, **options)
    pool = make_pool(command, size=size)
    for slot in pool.status().slots:
        with open(slot.log_path) as log:
            line = until(lambda log=log: (text := log.readline()).startswith("[") and text)
        yield slot.endpoint, *json.loads(line)


def test_placeholders_are_filled_and_other_braces_stay(make_pool, tmp_path):
    typed = ['{"port": 1}', "${PORT}", "${port}", "{}", "{map}", "a b; $(c)"]
    args = ["{host}:{port}", "{port+2}", "{slot}", *typed]
    options = {"ports": 3, "env": {"AT": "{port}", "N": 4}, "cwd": tmp_path}
    reports = list(launched_with(make_pool, *args, size=2, **options))
    for slot, (endpoint, argv, cwd, env) in enumerate(reports):
        assert argv == [endpoint.address, str(endpoint.ports[2]), str(slot), *typed]
        assert (cwd, env["AT"], env["N"]) == (str(tmp_path), str(endpoint.port), "4")
        assert env["PATH"] == os.environ["PATH"]
    assert not set(reports[0][0].ports) & set(reports[1][0].ports)


def test_gpus_are_dealt_out_in_turn(make_pool, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    hidden = [env["CUDA_VISIBLE_DEVICES"] for *_, env in launched_with(make_pool, size=3, gpus=2)]
    assert hidden == ["0", "1", "0"]


@pytest.mark.parametrize(
    ("job", "gpus", "dealt"),
    [
        ("4,5,6", 2, ["4", "5"]),
        ("1, 0", 2, ["1", "0"]),
        ("GPU-aa,MIG-bb", 2, ["GPU-aa", "MIG-bb"]),
        ("4,5,6", [6, 4], ["6", "4"]),
        ("GPU-aa,GPU-bb,GPU-cc", [1, 2], ["GPU-bb", "GPU-cc"]),
    ],
)
def test_a_job_deals_out_its_own_gpus(make_pool, monkeypatch, job, gpus, dealt):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", job)
    reports = launched_with(make_pool, size=2, gpus=gpus)
    assert [env["CUDA_VISIBLE_DEVICES"] for *_, env in reports] == dealt


@pytest.mark.parametrize(("job", "gpus"), [("4,5", 3), ("4,-1,5", 2), ("4,5", [7]), ("0", [0, 1])])
def test_a_gpu_that_the_job_lacks_is_refused(monkeypatch, job, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", job)
    with pytest.raises(ConfigError, match=f"^gpus is .* CUDA_VISIBLE_DEVICES is '{job}'"):
        Command(["sim"], probe=TcpProbe(), gpus=gpus)


def test_a_job_with_no_gpu_is_refused_only_where_the_server_starts(make_pool, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    backend = Command(["sim"], probe=TcpProbe(), gpus=1)
    with pytest.raises(PoolUnavailable, match="this job has 0"):
        make_pool(backend)


def test_pytorchs_name_counts_among_the_visible_gpus(make_pool, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    reports = launched_with(make_pool, "{gpu}", "cuda:{gpu}", size=2, gpus=2)
    assert [argv for _, argv, *_ in reports] == [["4", "cuda:0"], ["5", "cuda:1"]]


def test_a_gpu_placeholder_leaves_every_device_visible(make_pool, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    [(_, argv, _, env)] = launched_with(make_pool, "cuda:{gpu}", gpus=[3])
    assert argv == ["cuda:3"]
    assert "CUDA_VISIBLE_DEVICES" not in env


@pytest.mark.parametrize(
    ("word", "hint"),
    [
        *((word, "{port}") for word in ("{prot}", "{PORT}", "{ports}", "{ port }", "{port2}")),
        ("{hots}", "{host}"),
        ("{slt}", "{slot}"),
        ("{gpus}", "{gpu}"),
        ("{gpu}", "gpus must be set"),
        ("{port+1}", "ports must be at least 2"),
    ],
)
def test_a_near_miss_is_an_error(word, hint):
    with pytest.raises(ConfigError) as raised:
        Command(["sim", f"--at={word}"], probe=TcpProbe())
    assert word in str(raised.value)
    assert hint in str(raised.value)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("argv", []),
        ("argv", ["sim", None]),
        ("argv", "sim 'unclosed"),
        ("probe", TcpProbe),
        ("probe", None),
        ("probe", lambda: True),
        ("ports", 0),
        ("first_port", 70000),
        ("env", {"A": "{prot}"}),
        ("cwd", "/no/such/folder"),
        ("gpus", "0,1"),
    ],
)
def test_a_wrong_option_is_named(option, value):
    with pytest.raises(ConfigError, match=f"^{option} "):
        Command(**{"argv": ["sim"], "probe": TcpProbe(), option: value})


def test_fixed_ports_stay_across_restarts(make_pool, tmp_path):
    group = PortGroup.anywhere("127.0.0.1", 4)
    group.release()
    pool = make_pool(stub.backend(tmp_path, first_port=group.first, ports=2), size=2)
    os.kill(slot_of(pool, 1).pid, signal.SIGKILL)
    until_replaced(pool, 1)
    assert [slot.endpoint.port for slot in pool.status().slots] == [group.first, group.first + 2]


def test_a_port_that_is_claimed_but_not_yet_bound_is_not_picked_again():
    group = PortGroup.anywhere("127.0.0.1", 2)
    with pytest.raises(OSError, match=f"port {group.first + 1}"):
        PortGroup("127.0.0.1", group.first + 1, 1)
    group.release()
    PortGroup("127.0.0.1", group.first + 1, 1).release()


def test_a_stranger_on_the_port_is_never_leased(make_pool, tmp_path):
    (tmp_path / "no-boot").touch()
    pool = make_pool(ready=False)
    taken = until(lambda: slot_of(pool).endpoint).port
    with stub.running(tmp_path / "elsewhere", taken) as (stranger, _):
        until(lambda: slot_of(pool).generation == 2)
        (tmp_path / "no-boot").unlink()
        with pool.lease() as lease:
            assert lease.endpoint.port != taken
            assert stub.ask(lease.endpoint) == slot_of(pool).pid
        assert f"listens on port {taken}" in pool.status().last_failure
        pool.close()
        assert stranger.poll() is None


def test_an_old_server_on_a_fixed_port_is_reported_and_left_alone(make_pool, tmp_path):
    with stub.running(tmp_path) as (old, address):
        port = int(address.split(":")[1])
        pool = make_pool(stub.backend(tmp_path, first_port=port), ready=False)
        with pytest.raises(PoolUnavailable, match=f"port {port}: Address already in use"):
            pool.lease()
        assert old.poll() is None


def test_a_daemon_may_listen_for_the_command_if_the_user_says_so(make_pool):
    pool = make_pool(Command("sleep 600", probe=TcpProbe(), verify_listener=False), ready=False)
    with socket.create_server(("127.0.0.1", until(lambda: slot_of(pool).endpoint).port)):
        assert pool.lease(timeout=30).generation == 1


@pytest.mark.parametrize(
    ("argv", "quoted"),
    [
        (["./no-such-file"], ["code 127", "no-such-file", "No such file"]),
        ([sys.executable, "--bad-flag"], ["code 2", "--bad-flag"]),
    ],
)
def test_a_command_that_can_never_start_says_why(make_pool, argv, quoted):
    pool = make_pool(Command(argv, probe=TcpProbe()), size=3, backoff=0.5, ready=False)
    for wait in (pool.lease, pool.wait_ready):
        with pytest.raises(PoolUnavailable, match="gave up") as raised:
            wait(timeout=20)
        assert all(text in str(raised.value) for text in quoted)


def test_a_launcher_scripts_children_end_with_it(make_pool, tmp_path):
    launcher = (
        f"setsid sleep 600 & (sleep 600 &); {' '.join(stub.SERVER)} {{port}} {tmp_path}; true"
    )
    pool = make_pool(Command(["sh", "-c", launcher], probe=stub.ask))
    for end in (lambda: os.kill(slot_of(pool).pid, signal.SIGKILL), pool.close):
        tree = psutil.Process(slot_of(pool).pid).parent().children(recursive=True)
        assert len(tree) == 4
        end()
        until(lambda tree=tree: not any(is_alive(process.pid) for process in tree))
        if pool.status().ended is None:
            until_replaced(pool)


def test_a_killed_keeper_takes_its_server_along(make_pool):
    pool = make_pool()
    server = psutil.Process(slot_of(pool).pid)
    server.parent().kill()
    until_replaced(pool)
    assert not is_alive(server.pid)


def test_closing_asks_first_and_then_insists(make_pool, tmp_path):
    polite = (
        f"trap 'touch {tmp_path}/asked' TERM; touch {tmp_path}/up; while :; do sleep 0.05; done"
    )
    command = Command(["sh", "-c", polite], probe=lambda at: (tmp_path / "up").exists())
    pool = make_pool(command, stop_timeout=1)
    pid = slot_of(pool).pid
    pool.close()
    assert (tmp_path / "asked").exists()
    assert not is_alive(pid)
