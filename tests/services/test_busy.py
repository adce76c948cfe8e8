"""Servers that are slow or say "not now", and clients that stop reading."""

import contextlib
import json
import socket

import pytest

from envpool_mgr import Attached, Endpoint, Gateway, HttpProbe, InstanceLost, ServicePool
from envpool_mgr._services import room
from tests.support import freeze, slot_of, until
from tests.support.services import (
    eventually,
    in_parallel,
    noted,
    on_a_loop,
    raw,
    running,
    start,
)

QUICK_PROBES = {"probe_interval": 0.05, "probe_timeout": 0.2}


@on_a_loop
async def test_a_request_that_every_replica_puts_off_waits_alone(replicas, tmp_path):
    pool = replicas(3)
    async with ServicePool(pool) as services:
        [greedy] = start(services, {"busy": "429 3600"})
        await eventually(lambda: len(noted(tmp_path, "busy")) == 3)
        replies = await in_parallel(
            lambda _: services.post("/work", json={"sleep": 0.01}), total=60, at_once=6
        )
        assert {reply.slot for reply in replies} == {0, 1, 2}
        assert not greedy.done()
        greedy.cancel()
    assert len(noted(tmp_path, "busy")) == 3


@pytest.mark.parametrize("refusal", ["503", "503 3600"])
@on_a_loop
async def test_a_pin_moves_from_an_instance_that_stays_busy(replicas, tmp_path, refusal):
    async with ServicePool(replicas(3), acquire_timeout=60) as services:
        home = (await services.post("/work", json={}, pin="a")).json()["pid"]
        (busy := tmp_path / f"busy-{home}").write_text(refusal)
        moved = (await services.post("/work", json={}, pin="a")).json()["pid"]
        busy.unlink()
        assert (await services.post("/work", json={}, pin="a")).json()["pid"] == moved != home


@on_a_loop
async def test_a_pin_outlasts_a_brief_refusal(replicas, tmp_path):
    async with ServicePool(replicas(2)) as services:
        home = (await services.post("/work", json={}, pin="a")).json()["pid"]
        (busy := tmp_path / f"busy-{home}").write_text("503")
        [call] = start(services, {}, pin="a")
        await eventually(lambda: len(noted(tmp_path, "busy")) > 1)
        busy.unlink()
        assert (await call).json()["pid"] == home


@pytest.mark.parametrize(("size", "idempotent"), [(1, False), (1, True), (3, True)])
@on_a_loop
async def test_a_one_thread_server_may_miss_probes_over_a_long_job(replicas, size, idempotent):
    pool = replicas(size, **QUICK_PROBES)
    async with ServicePool(pool) as services:
        reply = await services.post("/work", json={"block": 2.5, "x": 2}, idempotent=idempotent)
        assert reply.json()["y"] == 4
        await eventually(lambda: all(slot.state == "ready" for slot in pool.status().slots))
    assert any(slot.state_seconds["suspect"] for slot in pool.status().slots)
    assert pool.status().restarts == 0


@on_a_loop
async def test_a_server_that_never_ends_its_job_is_still_found(replicas):
    pool = replicas(1, **QUICK_PROBES)
    async with ServicePool(pool, timeout=2) as services:
        with pytest.raises(InstanceLost, match="no answer within 2 s"):
            await services.post("/work", json={"block": 3600})
        await eventually(lambda: slot_of(pool).generation == 2)


@on_a_loop
async def test_a_frozen_replica_of_somebody_elses_does_not_cost_the_time_out(make_pool, tmp_path):
    with running(tmp_path) as (one, first), running(tmp_path) as (other, second):
        pool = make_pool(Attached([first, second], probe=HttpProbe()), capacity=4, **QUICK_PROBES)
        async with ServicePool(pool, timeout=3600) as services:
            calls = start(services, *[{"id": 0, "until": "go"}] * 4, idempotent=True)
            await eventually(lambda: len(noted(tmp_path)) == 4)
            freeze(one.pid)
            (tmp_path / "go").touch()
            assert {(await call).json()["pid"] for call in calls} == {other.pid}
            await eventually(lambda: slot_of(pool).restarts["unresponsive"])


def test_clients_that_stop_reading_hold_no_more_than_the_limit(replicas, tmp_path, monkeypatch):
    monkeypatch.setattr(room, "_STALL_SECONDS", 0.2)
    size, pool = 10 * 2**20, replicas(1, capacity=32)
    job = json.dumps({"size": size, "id": 0})
    with Gateway(pool, max_held_bytes=5 * size) as gateway, contextlib.ExitStack() as stack:
        at, held = Endpoint.parse(gateway.url), []
        for _ in range(12):
            sock = stack.enter_context(socket.create_connection((at.host, at.port)))
            head = f"POST /work HTTP/1.1\r\nHost: x\r\nContent-Length: {len(job)}\r\n\r\n"
            sock.sendall((head + job).encode())
        until(lambda: len(noted(tmp_path)) == 12)
        assert raw(gateway.url, "POST", "/work", "{}")[0] == 200
        until(lambda: held.append(gateway._replies.held) or pool.status().leases == 0)
        assert len(raw(gateway.url, "POST", "/work", job)[2]) > size
        assert 2 * size < max(held) < 3.6 * size  # its half, and one reply more
        stack.close()
        until(lambda: gateway._replies.held == 0)
    assert pool.status().restarts == 0
