import contextlib
import gzip
import http.client
import json
import logging
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from envpool_mgr import Attached, ConfigError, Endpoint, Gateway
from envpool_mgr.testing import FaultInjector
from tests.support import slot_of, until
from tests.support.pages import fetch, scrape
from tests.support.services import chat, client_of, command, noted, raw, running, said

openai = pytest.importorskip("openai")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_the_openai_client_loses_no_unstarted_request(replicas, tmp_path, size, stream):
    pool = replicas(size)
    with (
        Gateway(pool) as gateway,
        client_of(gateway.url) as client,
        ThreadPoolExecutor(24) as threads,
    ):
        texts = [f"hello {number}" for number in range(24)]
        calls = [threads.submit(said, client, t, stream, id=0, until="go") for t in texts]
        until(lambda: len(noted(tmp_path)) == 8 * size and pool.status().waiters == 24 - 8 * size)
        FaultInjector(pool).kill(0)
        until(lambda: slot_of(pool).generation == 2)
        (tmp_path / "go").touch()
        assert [call.result() for call in calls] == texts
    assert scrape(pool.serve_metrics())("faults_total") == 8


def test_a_stream_is_not_buffered_and_a_cut_one_does_not_look_complete(replicas, tmp_path):
    pool = replicas(2)
    with Gateway(pool) as gateway, client_of(gateway.url) as client:
        chunks = iter(chat(client, "first |go |never", stream=True, id=0))
        first = next(chunks)
        (tmp_path / "go").touch()
        assert next(chunks).choices[0].delta.content == "|go"
        os.kill(int(first.id), signal.SIGKILL)
        with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
            next(chunks)
    assert len(noted(tmp_path)) == 1


@pytest.mark.parametrize("kind", ["text/event-stream", "text/plain"])
@pytest.mark.parametrize("dies", [False, True])
def test_a_reply_that_ends_with_its_connection_is_checked(make_pool, kind, dies):
    alive = [True]

    def serve(listener):
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(
                f"HTTP/1.0 200 OK\r\nContent-Type: {kind}\r\n\r\ndata: 1\n\n".encode()
            )
            alive[0] = not dies

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        listener.settimeout(30)
        threads.submit(serve, listener)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with Gateway(make_pool(Attached([address], probe=lambda at: alive[0]))) as gateway:
            try:
                status, _, body = raw(gateway.url, "POST", "/events")
            except http.client.IncompleteRead:
                status, body = None, None
    assert (status == 200 and body == b"data: 1\n\n") != dies


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request_upstream(replicas, tmp_path, stream):
    pool = replicas(1)
    job = {"model": "m", "id": 7, "stream": stream, "messages": [{"content": "a |never"}]}
    with Gateway(pool) as gateway:
        at = Endpoint.parse(gateway.url)
        with contextlib.closing(http.client.HTTPConnection(at.host, at.port)) as connection:
            body = json.dumps(job if stream else {**job, "until": "never"})
            connection.request("POST", "/v1/chat/completions", body)
            until(lambda: noted(tmp_path))
        until(lambda: noted(tmp_path, "cancelled") == [["7"]] and pool.status().leases == 0)
    assert sum(pool.status().counts.faults.values()) == 0


def test_other_routes_are_repeated_only_by_option(replicas, tmp_path):
    pool = replicas(3)
    for routes, runs in (([], 1), (["/wo*"], 3)):
        with Gateway(pool, idempotent=routes) as gateway:
            status, _, body = raw(
                gateway.url, "POST", "/work", json.dumps({"id": runs, "do": "drop"})
            )
        assert (status, json.loads(body)["error"]["code"]) == (502, "instance_lost")
        assert [number for number, _ in noted(tmp_path)].count(str(runs)) == runs


def test_a_session_stays_on_its_replica_until_that_is_lost(replicas):
    pool = replicas(3, capacity=2)
    with Gateway(pool) as gateway, ThreadPoolExecutor(8) as threads:

        def replicas_of(session):
            calls = threads.map(
                lambda _: raw(gateway.url, "GET", "/", X_Session_ID=session), range(16)
            )
            return {json.loads(body)["pid"] for _, _, body in calls}

        [first], [second] = replicas_of("a"), replicas_of("b")
        assert (replicas_of("a"), replicas_of("b")) == ({first}, {second})
        os.kill(first, signal.SIGKILL)
        [moved] = replicas_of("a")
        pool.wait_ready(60)
        assert replicas_of("a") == {moved} != {first}


def test_headers_pass_and_the_key_is_never_logged(replicas, caplog):
    caplog.set_level(logging.DEBUG, "envpool_mgr")
    caplog.set_level(logging.DEBUG, "aiohttp")
    pool, secret = replicas(1), {"Authorization": "Bearer sesame"}
    with Gateway(pool) as gateway:
        packed = gzip.compress(b"x" * 1000)
        for _ in range(2):  # the first reply's cookie is not for the second caller
            options = {"Content_Encoding": "gzip", "Connection": "X-Hop", "X_Hop": "1", **secret}
            _, headers, body = raw(gateway.url, "PATCH", "/a%2Fb?q=%20", packed, **options)
        raw(gateway.url, "POST", "/work", '{"do": "exit"}', **secret)
        at = Endpoint.parse(gateway.url)
        with socket.create_connection((at.host, at.port), 30) as sock:
            sock.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer sesame\x01\r\n\r\n")
            assert b" 400 " in sock.recv(100)
    seen = json.loads(body)
    assert (seen["method"], seen["target"], seen["size"]) == ("PATCH", "/a%2Fb?q=%20", 1000)
    assert seen["headers"]["Authorization"] == "Bearer sesame"
    assert not {"X-Hop", "Cookie", "User-Agent"} & set(seen["headers"])
    assert headers["X-Mine"] == "kept"
    pool.close()
    assert "sesame" not in caplog.text + (pool.log_dir / "incidents.jsonl").read_text()


def test_an_outage_is_an_openai_shaped_503(replicas, tmp_path):
    pool = replicas(1)
    (tmp_path / "no-boot").touch()
    FaultInjector(pool).kill()
    until(lambda: slot_of(pool).state == "starting")
    with (
        Gateway(pool, acquire_timeout=0.1) as gateway,
        client_of(gateway.url) as client,
        pytest.raises(openai.InternalServerError) as raised,
    ):
        chat(client, "hello")
    error = raised.value
    assert (error.status_code, error.type, error.code) == (503, "server_error", "pool_unavailable")


def test_a_body_past_the_limit_gets_413(replicas):
    with Gateway(replicas(1), max_body_bytes=5_000_000) as gateway:
        assert json.loads(raw(gateway.url, "POST", "/", b"x" * 5_000_000)[2])["size"] == 5_000_000
        assert raw(gateway.url, "POST", "/", Content_Length=str(10**12))[0] == 413
        status, _, body = raw(gateway.url, "POST", "/", iter([b"x" * 1_000_001] * 5))
    assert (status, json.loads(body)["error"]["code"]) == (413, "request_too_large")


def test_requests_reach_the_pools_instances_and_nothing_else(replicas):
    pool = replicas(1)
    with socket.create_server(("127.0.0.1", 0)) as bystander, Gateway(pool) as gateway:
        other = f"127.0.0.1:{bystander.getsockname()[1]}"
        for target in (f"http://{other}/x", f"//{other}/x", f"/@{other}/x", f"/../\\{other}"):
            seen = json.loads(raw(gateway.url, "GET", target, Host=other)[2])
            assert seen["headers"]["Host"] == slot_of(pool).endpoint.address
        for method, target in (("CONNECT", other), ("GET", f"@{other}/"), ("OPTIONS", "*")):
            assert raw(gateway.url, method, target)[0] == 400
        assert raw(gateway.url, "GET", f"/?redirect=http://{other}/")[0] == 302
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


def test_beyond_loopback_a_token_is_needed_and_checked(replicas):
    pool = replicas(1)
    with pytest.raises(ConfigError, match="token"):
        Gateway(pool, host="0.0.0.0")
    with Gateway(pool, token="sk-sesame") as gateway, client_of(gateway.url) as client:
        assert said(client, "hello", stream=False) == "hello"
        assert raw(gateway.url, "GET", "/")[0] == 401


@pytest.mark.parametrize("gate", ["check", "hook"])
def test_the_command_holds_a_restarted_replica_back_until_its_weights_are_current(tmp_path, gate):
    get = f"{sys.executable} -c 'import sys; from envpool_mgr import *; "
    get += 'sys.exit(not HttpProbe("/current")(Endpoint.parse(sys.argv[1])))\' {url}'
    option = (
        ["--prepare", get] if gate == "hook" else ["--health", "/health", "--health", "/current"]
    )
    with contextlib.ExitStack() as stack:
        old, url = stack.enter_context(running(tmp_path))
        (tmp_path / f"weights-{old.pid}").touch()
        options = [*option, "--metrics-port", 0, "--log-dir", tmp_path]
        next_url = stack.enter_context(command(f"{url}/v1/", *options))
        metrics, client = next_url(), stack.enter_context(client_of(next_url()))
        assert chat(client, "hello").id == str(old.pid)
        old.kill()
        old.wait()
        call = stack.enter_context(ThreadPoolExecutor()).submit(chat, client, "hello")
        until(lambda: scrape(metrics)("restarts_total"))
        new, _ = stack.enter_context(running(tmp_path, Endpoint.parse(url).port))
        assert fetch(f"{url}/health")
        down = scrape(metrics)("simulator_state_seconds_total")
        until(lambda: scrape(metrics)("simulator_state_seconds_total") > down + 1.5)
        assert not call.done()
        (tmp_path / f"weights-{new.pid}").touch()
        assert call.result(60).id == str(new.pid)
