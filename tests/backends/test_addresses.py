"""Attached servers whose addresses change."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading

import pytest

from envpool_mgr import AddressFile, Attached, ConfigError, Pool, PoolUnavailable
from envpool_mgr._backends.host_lists import parse_list
from tests.support import slot_of, stub, until, users_environment


@pytest.fixture
def servers(tmp_path):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(stub.running(tmp_path))[1] for _ in range(3)]


def serving(pool):
    slots = pool.status().slots
    return [s.endpoint.address for s in slots if s.state == "ready" and not s.draining]


def test_servers_join_after_their_probe_and_leave_when_their_work_ends(make_pool, servers):
    first, second, third = servers
    listed, is_well = [first], {first, third}
    pool = make_pool(Attached(lambda: listed, probe=lambda at: at.address in is_well))
    with pool.lease() as lease:
        listed = [second]
        until(lambda: pool.size == 2 and pool.status().slots[0].draining)
        until(lambda: pool.status().slots[1].last_miss)
        assert (serving(pool), lease.lost, lease.renew()) == ([], None, False)
    is_well.add(second)
    with pool.lease() as lease:
        assert lease.endpoint.address == second
    until(lambda: pool.status().slots[0].state == "stopped")
    with pytest.raises(PoolUnavailable, match="no longer listed"):
        pool.restart(0)
    listed = [second, third, third]
    until(lambda: serving(pool) == [third, second])
    listed = []
    until(lambda: not serving(pool))
    listed = [second]
    until(lambda: serving(pool) == [second] and pool.size == 1)
    left = slot_of(pool)
    until(lambda: slot_of(pool).state_seconds["stopped"] > left.state_seconds["stopped"])
    assert slot_of(pool).uptime == left.uptime > 0


def test_an_env_follows_its_servers_without_a_fault(make_pool, make_env, servers):
    listed = []
    pool = make_pool(Attached(lambda: listed, probe=stub.ask), ready=False)
    with pytest.raises(PoolUnavailable, match="not ready"):
        pool.wait_ready(0.05)
    listed = servers[:1]
    env, pids = make_env(stub.Client, pool=pool), []
    for address in servers:
        listed = [address]
        until(lambda: serving(pool) == listed)  # noqa: B023
        pids.append(env.reset()[0][0])
        assert stub.finish_episode(env)[2]
    assert (len(set(pids)), env.last_fault) == (3, None)


def test_a_server_has_one_slot_under_whatever_names_it_is_listed(make_pool, servers):
    first, second, third = servers
    aliases = [address.replace("127.0.0.1", "localhost") for address in servers]
    listed, asked = [first, aliases[0]], []
    pool = make_pool(Attached(lambda: asked.append(1) or listed, probe=stub.ask))
    with pool.lease() as lease:
        listed = [aliases[0], second, aliases[1], third]
        asked.clear()
        until(lambda: len(asked) > 3 and serving(pool) == servers)
        assert (pool.size, lease.renew()) == (3, True)


@pytest.mark.parametrize("trouble", ["raises", "hangs", "None", "nonsense", "short once"])
def test_if_the_source_fails_the_last_list_stands(make_pool, servers, caplog, monkeypatch, trouble):
    monkeypatch.setattr("envpool_mgr._pool.roster._ANSWER_SECONDS", 0.5)
    calls, over = [], threading.Event()

    def source():
        calls.append(1)
        if len(calls) == 1 or over.is_set():
            return servers[: 2 + over.is_set()]
        if trouble == "short once":
            return servers[: 0 if len(calls) == 2 else 2]
        if trouble == "hangs":
            over.wait(60)
        return {"None": None, "nonsense": ["no port"]}[trouble]

    pool = make_pool(Attached(source, probe=stub.ask))
    until(lambda: len(calls) > 3)
    over.set()
    until(lambda: serving(pool) == servers)
    assert pool.status().restarts == 0
    assert caplog.text.count("the last list stands") == (trouble != "short once")


WAYS = {
    "plain": b"a:1\nb:2\n",
    "windows": b"\xef\xbb\xbfa:1\r\nb:2",
    "old mac": b"a:1\rb:2\r",
    "utf-16": "a:1\r\nb:2\r\n".encode("utf-16"),
    "comments": "# caf\xe9\n\n  a:1  # first\n\tb:2\xa0\n#c:3".encode(),
    "one line": b"a:1, b:2;",
    "quoted": '"a:1",\n\u201cb:2\u201d'.encode(),
    "urls": b"http://A:1/ http://b:2",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_file_of_addresses_reads_the_same_however_it_is_saved(tmp_path, way):
    (tmp_path / "servers").write_bytes(WAYS[way])
    assert [each.url for each in AddressFile(tmp_path / "servers")()] == [
        "http://a:1",
        "http://b:2",
    ]


NODES = ["node01:8000", "node02:8000", "gpu7:8000"]
LISTS = {
    "slurm": ("node[01-02],gpu7:8000", None),
    "slurm and a port": ("node[01,02],gpu7", 8000),
    "slurm in a url": ("http://node[01-02],gpu7:8000/", None),
    "shell": ("node{01..02}:8000 gpu7:8000", None),
    "open mpi": ("node01 slots=4\nnode02\tslots = 4 max-slots=8 # big\ngpu7\n", 8000),
    "with ports": ("node[01-02]:8000 slots=4\ngpu7:8000 slots=1", None),
    "horovod": ("node01:4,node02:4,gpu7:128", 8000),
    "one of its own": ("node[01-02]:8000\ngpu7", 8000),
}


@pytest.mark.parametrize("way", LISTS)
def test_a_list_of_hosts_gives_one_server_for_each(tmp_path, way):
    text, port = LISTS[way]
    (tmp_path / "hosts").write_text(text)
    assert [each.address for each in AddressFile(tmp_path / "hosts")(port)] == NODES


def test_the_option_port_is_for_each_host_that_names_none():
    assert [each.address for each in parse_list("a b:9000", 8000)] == ["a:8000", "b:9000"]


def test_ranges_of_ports_and_ipv6_are_told_apart():
    assert [each.address for each in parse_list("[::1]:8000, [::2] a:[81-82] b", 9000)] == [
        *("[::1]:8000", "[::2]:9000", "a:81", "a:82", "b:9000")
    ]


@pytest.mark.parametrize(
    ("text", "port", "message"),
    [
        ("node[01-04]", None, "it has no port"),
        ("node01 slots=4", None, "it has no port"),
        ("node01 4", 8000, "'4' is only a number"),
        ("node01 gpus=4", 8000, "no host has '='"),
        ("node{a,b}:8000", None, "no host has '{'"),
        ("$SLURM_JOB_NODELIST:8000", None, r"no host has '\$'"),
        ("node[04-01]:8000", None, "invalid values in range"),
        ("node[01-04:8000", None, "missing bracket"),
        ("node[1-99999999999]:8000", None, "more than 10000 servers"),
    ],
)
def test_a_list_that_cannot_be_read_names_the_cause(text, port, message):
    with pytest.raises(ConfigError, match=message):
        Attached([text], port=port, probe=lambda at: True)


@pytest.mark.parametrize("key", ['addresses = "$NODES"', 'addresses_file = "hosts"'])
def test_a_pool_file_takes_a_list_of_hosts_and_one_port(tmp_path, monkeypatch, servers, key):
    port = int(servers[0].rpartition(":")[2])
    monkeypatch.setenv("NODES", "127.0.0.[1]")
    (tmp_path / "hosts").write_text("127.0.0.1 slots=4\n127.0.0.1 slots=4\n")
    (tmp_path / "pool.toml").write_text(f'[pools.sim]\n{key}\nport = {port}\nprobe = "tcp"\n')
    with Pool.from_file(tmp_path / "pool.toml") as pool:
        until(lambda: serving(pool) == [servers[0]])
        assert pool.size == 1


def test_a_pool_file_follows_a_file_of_addresses(tmp_path, servers):
    config, listed = tmp_path / "pool.toml", tmp_path / "servers.txt"
    config.write_text(text := '[pools.sim]\naddresses_file = "servers.txt"\nprobe = "tcp"\n')
    with pytest.raises(ConfigError, match="must exist"):
        Pool.from_file(config)
    listed.write_text(f"{servers[0]}\nnode-2\n")
    with pytest.raises(ConfigError, match="line 2: 'node-2' is not an address"):
        Pool.from_file(config)
    listed.write_text(servers[0])
    with Pool.from_file(config, probe_interval=0.05) as pool:
        listed.write_text("\n".join(servers[1:]))
        until(lambda: sorted(serving(pool)) == sorted(servers[1:]))
    for more, error in (("size = 2", "fixed list"), ('addresses = "a:1"', "only one of")):
        config.write_text(text + more)
        with pytest.raises(ConfigError, match=error):
            Pool.from_file(config)


FOLLOW_RECORDS = """
import pathlib, socket
from envpool_mgr import Pool
from tests.backends.test_addresses import serving
from tests.support import until

hosts = pathlib.Path("hosts")
listeners = [socket.create_server((f"127.0.0.{n}", 8000), backlog=4096) for n in (2, 3, 4)]
with Pool.from_file("pool.toml", probe_interval=0.05) as pool:
    until(lambda: serving(pool) == ["127.0.0.2:8000", "127.0.0.3:8000"])
    with hosts.open("r+") as file:
        file.write(hosts.read_text().replace("127.0.0.2", "127.0.0.4"))
    until(lambda: sorted(serving(pool)) == ["127.0.0.3:8000", "127.0.0.4:8000"])
"""


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("ip"), reason="it needs root and ip")
def test_a_pool_file_follows_the_records_of_a_host(tmp_path):
    if subprocess.run([*(apart := ["unshare", "--mount", "--net"]), "true"]).returncode:
        pytest.skip("this root may not make namespaces")
    (tmp_path / "hosts").write_text("127.0.0.2 sims\n127.0.0.3 sims\n::1 sims\n")
    (tmp_path / "pool.toml").write_text('[pools.sim]\naddresses_host = "sims:8000"\nprobe = "tcp"')
    set_up = 'ip link set lo up && mount --bind hosts /etc/hosts && exec "$@"'
    argv = [*apart, "sh", "-c", set_up, "sh", sys.executable, "-c", FOLLOW_RECORDS]
    env = users_environment(RESOLV_MULTI="on")
    assert subprocess.run(argv, cwd=tmp_path, env=env, timeout=100).returncode == 0
