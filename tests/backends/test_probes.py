import http.server
import socket
import threading
import urllib.error
import urllib.request

import grpc
import pytest
import requests

from envpool_mgr import Endpoint, HttpProbe, TcpProbe
from envpool_mgr._backends.fault_rules import is_connection_error
from envpool_mgr._backends.probes import as_probe


class StatusFromPath(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(self.path[1:]))
        self.send_header("Location", "/200")
        self.end_headers()


@pytest.fixture
def web():
    with http.server.HTTPServer(("127.0.0.1", 0), StatusFromPath) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield Endpoint(*server.server_address)
        server.shutdown()


@pytest.fixture
def closed():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield Endpoint(*bound.getsockname())


def test_http_probe_wants_a_2xx_and_ignores_proxies(web, closed, monkeypatch):
    monkeypatch.setenv("http_proxy", closed.url)
    passed = [status for status in (200, 204, 302, 404, 503) if HttpProbe(f"/{status}")(web)]
    assert passed == [200, 204]
    assert not HttpProbe()(closed)


def test_http_probe_gives_up_on_a_server_that_only_accepts():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        endpoint = Endpoint(*mute.getsockname())
        assert TcpProbe()(endpoint)
        with pytest.raises(TimeoutError):
            HttpProbe().check(endpoint, 0.05)


def test_a_function_fails_by_raising_or_by_a_false_value(closed):
    probes = [lambda at: True, lambda at: None, lambda at: False, lambda at: 0, lambda at: 1 / 0]
    assert [as_probe(probe)(closed) for probe in probes] == [True, True, False, False, False]
    assert not TcpProbe()(closed)


def error_of(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("it worked")


def test_real_clients_connection_errors_are_known_and_their_other_errors_are_not(web, closed):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    session = requests.Session()
    session.trust_env = False
    with grpc.insecure_channel(closed.address, [("grpc.enable_http_proxy", 0)]) as channel:
        refused = [
            error_of(lambda: direct.open(closed.url)),
            error_of(lambda: session.get(closed.url)),
            error_of(lambda: channel.unary_unary("/a/b")(b"", timeout=30)),
        ]
    others = [
        error_of(lambda: direct.open(f"{web.url}/404")),
        error_of(lambda: session.get(f"{web.url}/500").raise_for_status()),
        urllib.error.URLError("unknown url type"),
        FileNotFoundError(2, "map.xml"),
    ]
    assert [is_connection_error(error) for error in refused] == [True] * 3
    assert [is_connection_error(error) for error in others] == [False] * 4
