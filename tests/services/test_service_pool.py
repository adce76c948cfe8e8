import asyncio
import contextlib
import itertools
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from envpool_mgr import (
    Attached,
    BlockingServicePool,
    ConfigError,
    HttpProbe,
    InstanceLost,
    PoisonInput,
    PoolUnavailable,
    ServicePool,
    read_incidents,
)
from envpool_mgr.testing import FaultInjector
from tests.support import Marked, freeze, slot_of, until, until_replaced
from tests.support.envs import Puppet
from tests.support.pages import scrape
from tests.support.services import eventually, noted, on_a_loop, pids, running, start


@pytest.mark.parametrize("idempotent", [True, False])
@on_a_loop
async def test_2000_requests_through_a_kill_and_a_freeze(replicas, tmp_path, idempotent):
    pool = replicas(3, capacity=64)
    injector, numbers, answers = FaultInjector(pool), iter(range(2000)), {}

    async def caller(services):
        for x in numbers:
            if x in (500, 1000):
                kind, slot = ("kill", 0) if x == 500 else ("freeze", 1)
                await asyncio.to_thread(injector.inject, kind, slot)
            with contextlib.suppress(InstanceLost):
                job = {"x": x, "id": x, "sleep": 0.01}
                answers[x] = (await services.post("/work", json=job, idempotent=idempotent)).json()

    async with ServicePool(pool) as services:
        await asyncio.gather(*(caller(services) for _ in range(128)))
    assert [injection.leased for injection in injector.injected] == [True, True]
    assert all(answer["y"] == 2 * x for x, answer in answers.items())
    if idempotent:
        assert len(answers) == 2000
    else:
        assert 2000 - 2 * 64 <= len(answers) < 2000
        assert set(Counter(number for number, _ in noted(tmp_path)).values()) == {1}
    status = pool.status()
    assert (status.leases, status.waiters, status.restarts) == (0, 0, 2)


@on_a_loop
async def test_the_least_loaded_gets_the_call_and_the_rest_queue_in_order(replicas, tmp_path):
    pool = replicas(2, capacity=2)
    async with ServicePool(pool, timeout=30) as services:
        held = start(services, *({"id": "held", "until": f"go{n}"} for n in range(4)))
        await eventually(lambda: len(noted(tmp_path)) == 4)
        assert sorted(Counter(pid for _, pid in noted(tmp_path)).values()) == [2, 2]
        queued = start(services, *({"id": n} for n in range(10)))
        await eventually(lambda: pool.status().waiters == 10)
        (tmp_path / "go0").touch()
        await asyncio.gather(*queued)
        assert [int(number) for number, _ in noted(tmp_path)[4:]] == list(range(10))
        for task in held:
            task.cancel()


@on_a_loop
async def test_a_busy_client_neither_starves_another_nor_ignores_a_new_instance(replicas):
    pool, seen = replicas(2, capacity=4), Counter()

    async def hog(services):
        while True:
            reply = await services.post("/work", json={"sleep": 0.002}, idempotent=True)
            seen[reply.json()["pid"]] += 1

    async with ServicePool(pool) as services:
        hogs = [asyncio.ensure_future(hog(services)) for _ in range(4)]
        await eventually(lambda: seen.total() > 100)
        os.kill(pids(pool)[0], signal.SIGKILL)
        fresh = (await asyncio.to_thread(until_replaced, pool)).pid
        await eventually(lambda: seen[fresh] > 20)
        hogs += [asyncio.ensure_future(hog(services)) for _ in range(4)]
        await eventually(lambda: pool.status().leases == 8)
        (await asyncio.to_thread(pool.lease, timeout=30)).release()
        for task in hogs:
            task.cancel()


@on_a_loop
async def test_in_an_outage_calls_wait_and_the_wait_is_not_their_time_out(replicas, tmp_path):
    pool = replicas(1)
    (tmp_path / "no-boot").touch()
    os.kill(pids(pool)[0], signal.SIGKILL)
    await eventually(lambda: slot_of(pool).state == "starting")
    async with (
        ServicePool(pool, acquire_timeout=0.1) as hasty,
        ServicePool(pool, timeout=1) as patient,
    ):
        [call] = start(patient, {"x": 4})
        with pytest.raises(PoolUnavailable, match="SIGKILL"):
            await hasty.get("/")
        before = slot_of(pool).state_seconds["starting"]
        await eventually(lambda: slot_of(pool).state_seconds["starting"] > before + 1.2)
        (tmp_path / "no-boot").unlink()
        assert (await call).json()["y"] == 8


@on_a_loop
async def test_a_refused_request_fails_over_even_if_not_idempotent(make_pool, tmp_path):
    with running(tmp_path) as (dead, first), running(tmp_path) as (alive, second):
        pool = make_pool(Attached([first, second], probe=HttpProbe()), probe_interval=3600)
        dead.kill()
        dead.wait()
        async with ServicePool(pool) as services:
            for _ in range(2):
                assert (await services.post("/work", json={})).json()["pid"] == alive.pid
        assert pool.status().counts.faults["disconnect"] == 1


@pytest.mark.parametrize("failure", ["drop", "cut", "hang"])
@on_a_loop
async def test_what_may_have_run_fails_over_only_if_idempotent(replicas, tmp_path, failure):
    pool = replicas(4)
    job = {"until": "never"} if failure == "hang" else {"do": failure}
    async with ServicePool(pool, timeout=0.5) as services:
        with pytest.raises(InstanceLost, match=r"third instance|3 attempts"):
            await services.post("/work", json={**job, "id": "safe"}, idempotent=True)
        with pytest.raises(InstanceLost, match="idempotent=True"):
            await services.request("PUT", "/work", json={**job, "id": "unsafe"})
    runs = noted(tmp_path)
    assert [name for name, _ in runs] == ["safe"] * 3 + ["unsafe"]
    assert len({pid for _, pid in runs[:3]}) == 3
    assert sum(pool.status().counts.faults.values()) == 4


@on_a_loop
async def test_with_no_other_instance_it_does_not_wait_for_one(replicas, tmp_path):
    async with ServicePool(replicas(1)) as services:
        with pytest.raises(InstanceLost, match="no other instance"):
            await services.post("/work", json={"id": 1, "do": "drop"}, idempotent=True)
    assert len(noted(tmp_path)) == 1


@on_a_loop
async def test_4xx_and_500_are_replies(replicas):
    pool = replicas(1)
    async with ServicePool(pool) as services:
        for status in (400, 404, 422, 500):
            reply = await services.post("/work", json={"status": status, "x": 1}, idempotent=True)
            assert (reply.status, reply.ok, reply.json()["y"]) == (status, False, 2)
        assert pool.status().leases == 0
    assert slot_of(pool).state_seconds["suspect"] == 0


@pytest.mark.parametrize("status", [429, 503])
@on_a_loop
async def test_a_busy_instance_is_left_alone_as_long_as_it_asks(replicas, tmp_path, status):
    pool = replicas(2)
    busy, free = pids(pool)
    (tmp_path / f"busy-{busy}").write_text(f"{status} 3600")
    async with ServicePool(pool) as services:
        for _ in range(20):
            assert (await services.post("/work", json={})).json()["pid"] == free
    assert len(noted(tmp_path, "busy")) == 1
    assert (pool.status().restarts, sum(pool.status().counts.faults.values())) == (0, 0)


@pytest.mark.parametrize("sticky", [False, True])
@on_a_loop
async def test_when_all_are_busy_a_call_backs_off_and_at_last_gives_up(replicas, tmp_path, sticky):
    pool = replicas(1)
    busy = tmp_path / f"busy-{pids(pool)[0]}"
    busy.write_text("503")
    async with ServicePool(pool, acquire_timeout=0.5) as hasty, ServicePool(pool) as services:
        with pytest.raises(PoolUnavailable):
            await hasty.post("/work", json={})
        tries = len(noted(tmp_path, "busy"))
        assert 1 < tries < 15
        busy.write_text("429 1")
        async with services.sticky() if sticky else contextlib.nullcontext(services) as server:
            [call] = start(server, {"x": 1})
            await eventually(lambda: len(noted(tmp_path, "busy")) > tries)
            refused_at = (tmp_path / "busy").stat().st_mtime
            busy.unlink()
            assert (await call).json()["y"] == 2
            assert time.time() >= refused_at + 1
    assert pool.status().restarts == 0


@on_a_loop
async def test_a_stale_keep_alive_connection_is_no_fault(make_pool):
    requests, close_now, closed = [], threading.Semaphore(0), threading.Semaphore(0)

    def serve(listener):
        for _ in range(3):
            with listener.accept()[0] as connection:
                requests.append(connection.recv(65536))
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
                close_now.acquire(timeout=30)
            closed.release()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        listener.settimeout(30)
        threads.submit(serve, listener)
        pool = make_pool(Attached([f"127.0.0.1:{listener.getsockname()[1]}"], probe=lambda at: 1))
        async with ServicePool(pool) as services, services.sticky() as server:
            for _ in range(3):
                assert (await server.post("/once")).text() == "ok"
                close_now.release()
                closed.acquire(timeout=30)  # blocks the loop, so that it cannot see the close
    assert len(requests) == 3
    assert sum(pool.status().counts.faults.values()) == 0


@on_a_loop
async def test_a_drop_on_a_used_connection_is_not_taken_for_a_stale_one(replicas, tmp_path):
    async with ServicePool(replicas(1)) as services:
        for number, failure in enumerate(["drop", "exit"]):
            await services.get("/")
            with pytest.raises(InstanceLost):
                await services.request("DELETE", "/work", json={"id": number, "do": failure})
    assert [number for number, _ in noted(tmp_path)] == ["0", "1"]


@on_a_loop
async def test_slow_requests_do_not_kill_a_replica_that_answers_others(replicas):
    pool = replicas(1)
    async with ServicePool(pool) as services:
        for _ in range(3):
            slow = start(services, *[{"until": "never"}] * 2, timeout=0.3)
            while not all(call.done() for call in slow):
                await services.post("/work", json={})
            assert all(isinstance(call.exception(), InstanceLost) for call in slow)
    assert pool.status().restarts == 0


@on_a_loop
async def test_a_replica_whose_work_hangs_is_taken_out(replicas, tmp_path):
    pool = replicas(2)
    sick = pids(pool)[0]
    (tmp_path / f"hang-{sick}").touch()
    async with ServicePool(pool, timeout=0.5) as services:
        for _ in range(10):
            replies = await asyncio.gather(*start(services, *[{}] * 4, idempotent=True))
            assert sick not in {reply.json()["pid"] for reply in replies}
        await eventually(lambda: slot_of(pool).restarts["faulted"] == 1)


@on_a_loop
async def test_a_poisonous_request_is_named_and_its_bystanders_succeed(replicas, tmp_path):
    pool = replicas(1)  # so that they follow it from one instance to the next
    poison = {"id": "poison", "do": "exit", "sleep": 0.1}
    async with ServicePool(pool) as services:
        jobs = [poison, *({"x": x, "sleep": 0.5} for x in range(2))]
        first, *others = await asyncio.gather(
            *start(services, *jobs, idempotent=True), return_exceptions=True
        )
        assert isinstance(first, PoisonInput)
        assert [reply.json()["y"] for reply in others] == [0, 2]
        with pytest.raises(PoisonInput, match=r"POST /work.*refused for"):
            await services.post("/work", json=poison)
    assert len(noted(tmp_path)) == pool.status().restarts == 5  # twice in company, then alone


@on_a_loop
async def test_a_request_that_is_never_repeated_is_still_found_out_and_later_forgiven(replicas):
    async with ServicePool(replicas(3), poison_timeout=1e-6) as services:
        for error in (InstanceLost, InstanceLost, PoisonInput, InstanceLost):
            with pytest.raises(error):
                await services.post("/work", json={"do": "exit"})


@on_a_loop
async def test_copies_of_one_request_that_meet_one_outage_are_no_poison(replicas, tmp_path):
    pool, job = replicas(3), {"id": "copy", "until": "go", "x": 1}
    async with ServicePool(pool) as services:
        calls = start(services, *[job] * 6, idempotent=True)
        await eventually(lambda: len(noted(tmp_path)) == 6)
        for pid in pids(pool):
            freeze(pid)
        (tmp_path / "go").touch()
        for pid in pids(pool):
            os.kill(pid, signal.SIGKILL)
        assert [reply.json()["y"] for reply in await asyncio.gather(*calls)] == [2] * 6


@on_a_loop
async def test_a_client_without_descriptors_blames_no_server(replicas):
    pool, limits = replicas(1, lease_timeout=0.2), resource.getrlimit(resource.RLIMIT_NOFILE)
    async with ServicePool(pool, acquire_timeout=0.3) as services:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(PoolUnavailable, match="open files"):
                await services.get("/")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert (await services.get("/")).ok
    assert (pool.status().restarts, sum(pool.status().counts.faults.values())) == (0, 0)


@on_a_loop
async def test_a_hung_replica_is_taken_out_even_if_callers_give_up_first(replicas, tmp_path):
    pool = replicas(1)
    (tmp_path / f"hang-{pids(pool)[0]}").touch()
    async with ServicePool(pool, timeout=1) as services:
        for _ in range(2):
            with pytest.raises((asyncio.TimeoutError, InstanceLost)):
                await asyncio.wait_for(services.post("/work", json={}), 0.8)
        await eventually(lambda: slot_of(pool).restarts["faulted"] == 1)


@on_a_loop
async def test_closing_ends_the_calls_in_flight_and_blames_nobody(replicas, tmp_path):
    pool = replicas(1, capacity=1)
    async with ServicePool(pool) as services:
        calls = start(services, *[{"id": 0, "until": "never"}] * 2, idempotent=True)
        await eventually(lambda: noted(tmp_path) and pool.status().waiters)
    for result in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(result, PoolUnavailable)
    status = pool.status()
    assert (status.leases, status.waiters, sum(status.counts.faults.values())) == (0, 0, 0)


@on_a_loop
async def test_a_sticky_lease_that_works_clears_an_earlier_doubt(replicas):
    pool = replicas(1)
    async with ServicePool(pool) as services:
        for _ in range(3):
            async with services.sticky() as server:
                assert (await server.get("/")).ok
                with pytest.raises(InstanceLost):
                    await server.post("/work", json={"do": "drop"})
    assert pool.status().restarts == 0


@on_a_loop
async def test_one_dropped_call_does_not_move_its_pin(replicas):
    async with ServicePool(replicas(2)) as services:
        home = (await services.get("/", pin="a")).json()["pid"]
        with pytest.raises(InstanceLost):
            await services.post("/work", json={"do": "drop"}, pin="a", idempotent=True)
        assert (await services.get("/", pin="a")).json()["pid"] == home


@on_a_loop
async def test_sticky_keeps_one_instance_and_reports_its_restart(replicas):
    pool = replicas(2)
    async with ServicePool(pool) as services, services.sticky() as server:
        [pid] = {(await server.get("/")).json()["pid"] for _ in range(6)}
        os.kill(pid, signal.SIGKILL)
        await asyncio.to_thread(until_replaced, pool, server.slot)
        for _ in range(2):
            with pytest.raises(InstanceLost):
                await server.get("/")
    assert pool.status().leases == 0


@on_a_loop
async def test_cancelling_at_any_await_leaks_no_lease(replicas):
    pool = replicas(2, capacity=1, max_backoff=0.01)

    async def everything(services):
        await services.post("/work", json={})
        async with services.sticky() as server:
            await server.get("/")
        async with services.lease():
            await asyncio.sleep(0)
        job = {"model": "m", "stream": True, "messages": [{"content": "a b"}]}
        async with services.stream("POST", "/v1/chat/completions", json=job) as reply:
            assert [part async for part in reply]
        with pytest.raises(InstanceLost):
            await services.post("/work", json={"do": "drop"}, idempotent=True)

    class CancelledAt:
        """Runs a coroutine, and cancels it when it waits for the nth time."""

        def __init__(self, coroutine, nth):
            self.coroutine, self.nth = coroutine, nth

        def __await__(self):
            resume, value = self.coroutine.send, None
            for number in itertools.count():
                try:
                    waited_for = resume(value)
                except StopIteration:
                    return
                if number == self.nth:
                    asyncio.current_task().cancel()
                try:
                    resume, value = self.coroutine.send, (yield waited_for)
                except BaseException as error:
                    resume, value = self.coroutine.throw, error

    async with ServicePool(pool) as services:
        for nth in range(200):
            task = asyncio.ensure_future(CancelledAt(everything(services), nth))
            await asyncio.wait([task])
            status = pool.status()
            assert (status.leases, status.waiters) == (0, 0), f"at await {nth}"
            if not task.cancelled():
                break
        task.result()
    assert nth > 10


@on_a_loop
async def test_nothing_blocks_the_loop_while_the_pools_owner_is_stuck(replicas):
    pool, go = replicas(1), threading.Event()
    async with ServicePool(pool) as services:
        pool._owner.loop.call_soon_threadsafe(go.wait, 30)
        [call] = start(services, {"x": 1})
        for _ in range(100):
            await asyncio.sleep(0)
        assert not call.done()
        go.set()
        assert (await call).json()["y"] == 2


@on_a_loop
async def test_an_async_lease_serves_a_client_of_your_own(replicas):
    pool = replicas(1)
    async with ServicePool(pool) as services:
        for restarts in (0, 1):
            with pytest.raises(ConnectionResetError):  # noqa: PT012
                async with services.lease() as lease:
                    assert await asyncio.to_thread(HttpProbe(), lease.endpoint)
                    raise ConnectionResetError
            assert pool.status().restarts == restarts


@on_a_loop
async def test_faults_reach_the_metrics_and_the_journal_without_the_query(replicas, caplog):
    pool = replicas(1)
    async with ServicePool(pool) as services:
        await services.get("/")
        with pytest.raises(InstanceLost) as raised:
            await services.post("/work", params={"key": "sesame"}, json={"do": "exit"})
    metric = scrape(pool.serve_metrics())
    assert metric("faults_total") == 1
    assert metric("call_duration_seconds_count", operation="request") == 2
    pool.close()
    [fault] = [incident for incident in read_incidents(pool.log_dir) if incident.event == "fault"]
    assert (fault.operation, fault.slot) == ("request", 0)
    assert fault.detail.startswith("POST /work: ")
    assert "sesame" not in fault.detail + caplog.text + str(raised.value)


@on_a_loop
async def test_wrong_requests_are_refused_and_odd_paths_stay_paths(replicas):
    pool = replicas(1)
    async with ServicePool(pool, max_reply_bytes=2000) as services:
        for path, options in (("http://elsewhere/", {}), ("/", {"data": iter([b""])})):
            with pytest.raises(ConfigError):
                await services.post(path, **options)
        with pytest.raises(ConfigError, match="max_reply_bytes"):
            await services.get("/" + "x" * 2000)
        reply = await services.get("/é b\r\nX: y", params={"q": ["a b", "&"]})
        assert reply.json()["target"] == "/%C3%A9%20b%0D%0AX:%20y?q=a+b&q=%26"
        assert pool.status().leases == 0
    with pytest.raises(ConfigError, match="timeout"):
        ServicePool(pool, timeout=0)


def double(services, x, pipe):
    with services, services.sticky() as server:
        pipe.send(
            [target.post("/work", json={"x": x}).json()["y"] for target in (services, server)]
        )


def test_the_blocking_face_works_from_threads_and_other_processes(replicas):
    pool = replicas(2)
    with BlockingServicePool(pool) as services, ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda x: services.post("/work", json={"x": x}), range(50))
        assert [reply.json()["y"] for reply in replies] == list(range(0, 100, 2))
        for method in ("spawn", "fork"):
            context = multiprocessing.get_context(method)
            ours, theirs = context.Pipe()
            child = context.Process(target=double, args=(services, 4, theirs), daemon=True)
            child.start()
            assert ours.poll(60)
            assert ours.recv() == [8, 8]
            child.join()
        assert services.get("/").ok
    until(lambda: pool.status().leases == 0)


@on_a_loop
async def test_a_handle_serves_as_well_as_the_pool(replicas):
    async with ServicePool(pickle.loads(pickle.dumps(replicas(1)))) as services:
        assert (await services.get("/")).ok


def test_a_service_that_is_lost_inside_a_step_truncates_the_episode(replicas, make_env):
    rubric = BlockingServicePool(replicas(1))

    class Scored(Puppet):
        def step(self, action):
            return super().step(0) if rubric.post("/work", json=action).ok else None

    env = make_env(Scored)
    pid = env.reset()[1]["pid"]
    assert env.step({"do": "exit"})[4] == Marked("disconnect")
    assert env.reset()[1]["pid"] == pid
    assert env.step({})[1] == 1
