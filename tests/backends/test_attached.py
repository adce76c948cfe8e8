import signal
import socket

import pytest

from envpool_mgr import Attached, ConfigError, Endpoint, Pool, PoolUnavailable, TcpProbe
from tests.support import freeze, slot_of, stub, until


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("127.0.0.1:2000", "http://127.0.0.1:2000"),
        (" localhost:2000/ ", "http://localhost:2000"),
        ("https://localhost/v1/", "https://localhost:443/v1"),
        ("[::1]:2000", "http://[::1]:2000"),
    ],
)
def test_addresses_as_people_type_them(typed, url):
    assert Endpoint.parse(typed).url == url


@pytest.mark.parametrize(
    "typed", ["localhost", ":2000", "a:b", "a:70000", "u:secret@a:1", "a\x01:1", "", 2000]
)
def test_what_is_no_address_is_refused(typed):
    with pytest.raises(ConfigError, match="address") as raised:
        Attached([typed], probe=TcpProbe())
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "alias",
    [
        "127.0.0.1:2000",
        "localhost:2000",
        "tcp://LOCALHOST:2000",
        "http://127.0.0.1:2000/v1",
        "127.1:2000",
        "0.0.0.0:2000",
        "[::1]:2000",
        "[::ffff:127.0.0.1]:2000",
    ],
)
def test_one_server_cannot_fill_two_slots(alias):
    with pytest.raises(ConfigError, match="twice"):
        Attached(["127.0.0.1:2000", alias], probe=TcpProbe())


@pytest.mark.parametrize(
    "addresses",
    [
        ["127.0.0.2:2000", "127.0.0.3:2000"],
        ["http://localhost:2000/first", "http://localhost:2000/second"],
        ["https://first.localhost", "https://second.localhost"],
    ],
)
def test_servers_that_share_a_port_or_a_proxy_are_kept_apart(addresses):
    assert Attached(addresses, probe=TcpProbe()).size == 2


def test_two_names_that_prove_to_be_one_server_when_it_is_up_get_one_lease(make_pool):
    with socket.socket() as server:
        server.bind(("0.0.0.0", 0))
        addresses = [f"127.0.0.{number}:{server.getsockname()[1]}" for number in (1, 2)]
        pool = make_pool(Attached(addresses, probe=TcpProbe()), ready=False)
        server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        server.listen(4096)
        with pool.lease(timeout=30):
            until(lambda: "is the server that slot" in pool.status().summary)
            with pytest.raises(PoolUnavailable, match="no free instance"):
                pool.lease(timeout=0.3)
        with pytest.raises(ConfigError, match="twice"):
            Attached(addresses, probe=TcpProbe())


@pytest.mark.parametrize("options", [{"size": 2}, {"recycle_age": 60}])
def test_options_that_need_our_own_servers_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Pool(Attached(["127.0.0.1:2000"], probe=TcpProbe()), **options)


def test_a_frozen_server_is_withdrawn_never_killed_and_prepared_again(make_pool, tmp_path):
    prepared = []
    with stub.running(tmp_path) as (server, address):
        pool = make_pool(
            Attached([address], probe=stub.ask), probe_timeout=0.3, prepare=prepared.append
        )
        freeze(server.pid)
        until(lambda: slot_of(pool).restarts["unresponsive"])
        before = len(prepared)
        with pytest.raises(PoolUnavailable, match="no answer"):
            pool.lease(timeout=0.05)
        server.send_signal(signal.SIGCONT)
        with pool.lease(timeout=30) as lease:
            assert stub.ask(lease.endpoint) == server.pid
        assert len(prepared) == before + 1
        pool.close()
        assert server.poll() is None


def test_an_env_reconnects_when_its_only_server_is_back(make_pool, make_env, tmp_path):
    with stub.running(tmp_path) as (_, address):
        pool = make_pool(Attached([address], probe=stub.ask))
        env = make_env(stub.Client, pool=pool)
        env.reset()
    assert env.step(0)[4] == {"envpool_fault": "disconnect"}
    until(lambda: slot_of(pool).state == "starting")
    with stub.running(tmp_path, address.split(":")[1]) as (server, _):
        assert env.reset()[0][0] == server.pid
