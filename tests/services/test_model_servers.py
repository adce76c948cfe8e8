"""The gateway before stand-ins for vLLM and SGLang."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from envpool_mgr import Attached, Gateway, HttpProbe
from envpool_mgr._pool import updater
from envpool_mgr._services import routes
from tests.support import freeze, kill, slot_of, until, until_replaced
from tests.support.model_servers import (
    attached,
    backend,
    call,
    gateway_before,
    heard,
    served,
    weights,
)
from tests.support.services import noted, pids, raw


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(make_pool, tmp_path, stack):
    """Gives a pool and its gateway's address. No probe is late, however busy the machine."""

    def start(size, kind="vllm", *, servers=None, **options):
        source = servers and Attached([server.url for server in servers], probe=HttpProbe())
        source = source or backend(tmp_path, kind)
        pool = make_pool(source, size=size, capacity=8, probe_timeout=30)
        with_gateway.append(gateway := Gateway(pool, **options).__enter__())
        return pool, gateway.url

    with_gateway = []
    yield start
    for gateway in with_gateway:
        gateway.__exit__()


def generation(url, key=None):
    status, reply = call(url, "/v1/completions", key)
    assert status == 200, reply
    return reply


def of_each(pool, what):
    """What each replica says at its own address, once all are ready."""
    pool.wait_ready(60)
    return [generation(slot.endpoint.url)[what] for slot in pool.status().slots]


def load(url, folder, version, route="/load_lora_adapter", key=None):
    return call(url, route, key, lora_name="policy", lora_path=weights(folder, version))[0]


def take_down(pool, folder):
    (folder / "no-boot").touch()
    kill(pids(pool)[0])
    until(lambda: slot_of(pool).generation > 1)


def test_serve_goes_on_after_a_kill_and_starts_anew_after_ctrl_c(tmp_path, stack):
    gateway = served(stack, tmp_path, 1)
    assert call(gateway.url, "/update_weights", weight_dir=weights(tmp_path, 7))[0] == 200
    gateway.restart(signal.SIGKILL)
    assert generation(gateway.url)["weights"] == 7
    assert "Going on from update 1" in gateway.log.read_text()
    gateway.restart(signal.SIGINT)
    assert generation(gateway.url)["weights"] == 0
    assert "Not applying the record of updates" in gateway.log.read_text()
    gateway.stop(signal.SIGTERM)


TRAINER = """
import http.client, json, sys
for folder in sys.argv[2:]:
    gateway = http.client.HTTPConnection(sys.argv[1].removeprefix("http://"))
    gateway.request("POST", "/update_weights", json.dumps({"weight_dir": folder}))
    assert gateway.getresponse().status == 200
print(flush=True)
sys.stdin.read()
"""


def test_a_record_ends_with_its_trainer_but_not_with_a_command_that_sent_one_update(
    tmp_path, stack
):
    def train(*versions):
        argv = [sys.executable, "-IS", "-c", TRAINER, gateway.url]
        argv += [weights(tmp_path, version) for version in versions]
        process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert stack.enter_context(process).stdout.readline()
        return process

    def weights_after_a_kill_of_both(how=signal.SIGKILL):
        gateway.stop(how)
        replica.restart()
        gateway.start()
        return generation(gateway.url)["weights"]

    gateway = gateway_before(stack, tmp_path, [replica := attached(stack, tmp_path)])
    train(1, 2).communicate()
    train(3).communicate()
    assert weights_after_a_kill_of_both() == 3
    trainer = train(4, 5)
    assert weights_after_a_kill_of_both(signal.SIGINT) == 5
    trainer.kill()
    assert weights_after_a_kill_of_both() == 0
    assert f"ended with its trainer, process {trainer.pid}" in gateway.log.read_text()
    gateway.stop(signal.SIGTERM)


def test_a_restarted_gateway_learns_the_key_again_and_writes_it_nowhere(tmp_path, stack):
    kept, lost = (attached(stack, tmp_path, "sglang", "sesame") for _ in range(2))
    options = ["--health", "/v1/completions", "--health-json", "{}", "--probe-timeout", 30]
    gateway = gateway_before(stack, tmp_path, [kept, lost], *options, "--log-dir", tmp_path)
    generation(gateway.url, "sesame")
    assert load(gateway.url, tmp_path, 1, key="wrong") == 401
    assert load(gateway.url, tmp_path, 2, "/load_lora_adapter?api_key=sesame", "sesame") == 200
    assert call(gateway.url, "/pause_generation", "sesame", mode="in_place")[0] == 200
    gateway.stop()
    lost.restart()
    gateway.start()
    assert call(gateway.url, "/continue_generation", "sesame")[0] == 200
    seen = {}

    def both_have_served():
        reply = generation(gateway.url, "sesame")
        seen[reply["pid"]] = reply["adapters"]
        assert reply["adapters"] == {"policy": 2}
        return len(seen) == 2

    with ThreadPoolExecutor(4) as threads:
        until(lambda: any(threads.map(lambda _: both_have_served(), range(4))), timeout=60)
    gateway.stop(signal.SIGTERM)
    assert list(tmp_path.glob("updates/*.json"))
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"sesame" in p.read_bytes()]


@pytest.mark.parametrize("route", ["/update_weights", "/load_lora_adapter"])
def test_the_only_replica_returns_on_the_newest_folder_after_the_old_one_has_gone(
    start, tmp_path, route
):
    pool, url = start(1)

    def update(version):
        path = weights(tmp_path, version)
        assert call(url, route, weight_dir=path, lora_name="policy", lora_path=path)[0] == 200

    update(1)
    take_down(pool, tmp_path)
    shutil.rmtree(tmp_path / "step_1")
    (tmp_path / "no-boot").unlink()
    until(lambda: len(noted(tmp_path, "heard")) > 1)
    update(2)
    reply = generation(url)
    assert reply["adapters"].get("policy", reply["weights"]) == 2
    assert pool.status().restarts == 1


def test_a_whole_update_is_answered_while_no_replica_is_up(start, tmp_path):
    pool, url = start(1)
    take_down(pool, tmp_path)
    assert call(url, "/pause?mode=keep")[0] == 200
    assert call(url, "/update_weights", weight_dir=weights(tmp_path, 1))[0] == 200
    assert call(url, "/resume")[0] == 200
    (tmp_path / "no-boot").unlink()
    assert generation(url)["weights"] == 1
    assert heard(tmp_path, pids(pool)[0]) == ["/update_weights", "/v1/completions"]


@pytest.mark.parametrize("size", [1, 2])
def test_a_mishap_in_a_load_costs_neither_the_run_nor_a_replica(start, tmp_path, size):
    pool, url = start(size)
    for version, mishap in enumerate(["drop", "404", "503"], 1):
        (tmp_path / f"once-{pids(pool)[0]}").write_text(f"/load_lora_adapter {mishap}")
        assert load(url, tmp_path, version) == 200
        assert generation(url)["adapters"] == {"policy": version}
        assert of_each(pool, "adapters") == [{"policy": version}] * size
    assert pool.status().restarts == 0


def test_only_reload_weights_is_kept_of_the_methods_of_collective_rpc(start, tmp_path):
    pool, url = start(2)
    named = {"weights_path": weights(tmp_path, 3)}
    for job in ({"kwargs": named}, {}, {"method": "save_sharded_state"}):
        assert call(url, "/collective_rpc", **{"method": "reload_weights", **job})[0] == 200
    assert of_each(pool, "weights") == [3, 3]
    kill(pids(pool)[0])
    until_replaced(pool)
    assert of_each(pool, "weights") == [3, 3]
    assert [line[2] for line in noted(tmp_path, "heard")].count("save_sharded_state") == 2


def test_an_unknown_route_is_refused_until_an_option_places_it(start, tmp_path):
    pool, url = start(2)
    status, reply = call(url, "/set_temperature")
    assert (status, reply["error"]["code"]) == (400, "cannot_broadcast")
    assert "--broadcast /set_temperature" in reply["error"]["message"]
    for option, total in (("idempotent", 1), ("broadcast", 3)):
        with Gateway(pool, **{option: ["/set_temperature"]}) as gateway:
            assert call(gateway.url, "/set_temperature")[0] == 404
        assert sum(len(heard(tmp_path, pid, "/set_temperature")) for pid in pids(pool)) == total


def test_a_tool_keeps_the_names_that_model_servers_have_too(replicas):
    with Gateway(pool := replicas(2)) as gateway:
        for route in ("/props", "/score", "/anything"):
            assert call(gateway.url, route)[1]["target"] == route
        assert json.loads(raw(gateway.url, "GET", "/metrics")[2])["target"] == "/metrics"
        assert pool.status().update == 0
        assert call(gateway.url, "/sleep")[0] == call(gateway.url, "/score")[0] == 200


def test_a_stuck_engine_delays_no_update_and_is_out_until_it_has_caught_up(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(updater, "_GRACE_SECONDS", 0.5)
    pool, url = start(3)
    (stuck := tmp_path / f"stuck-{pids(pool)[0]}").touch()
    for version in (1, 2):
        assert call(url, "/pause?mode=keep")[0] == 200
        assert call(url, "/update_weights", weight_dir=weights(tmp_path, version))[0] == 200
        assert call(url, "/resume")[0] == 200
        assert {generation(url)["weights"] for _ in range(6)} == {version}
    assert slot_of(pool).state == "suspect"
    stuck.unlink()
    assert (of_each(pool, "weights"), pool.status().restarts) == ([2] * 3, 0)


def test_a_load_is_answered_in_time_although_the_only_engine_is_stuck(start, tmp_path, monkeypatch):
    route = routes.route_of("/load_lora_adapter")
    assert route.answer_within < 30
    monkeypatch.setattr(routes, "route_of", lambda _: route._replace(answer_within=0.3))
    pool, url = start(1)
    (stuck := tmp_path / f"stuck-{pids(pool)[0]}").touch()
    assert (load(url, tmp_path, 1), slot_of(pool).state) == (200, "suspect")
    monkeypatch.undo()
    stuck.unlink()
    assert generation(url)["adapters"] == {"policy": 1}


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_each_poll_of_the_metrics_shows_every_engine_under_its_own_name(start, kind):
    pool, url = start(2, kind)
    for _ in range(4):
        [family] = text_string_to_metric_families(raw(url, "GET", "/metrics")[2].decode())
        counts = {sample.labels["engine"][0]: sample.value for sample in family.samples}
        assert (family.type, counts) == ("counter", dict(zip("01", pids(pool), strict=True)))


@pytest.mark.parametrize(
    ("kind", "route"), [("vllm", "/reset_prefix_cache"), ("sglang", "/flush_cache")]
)
def test_a_busy_cache_is_tried_again_and_its_generations_go_on(
    start, tmp_path, monkeypatch, kind, route
):
    monkeypatch.setattr(updater, "_GRACE_SECONDS", 0.2)
    pool, url = start(2, kind)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(call, url, "/generate", until="go")
        pid = int(until(lambda: noted(tmp_path, "heard"))[0][1])
        (busy := tmp_path / f"busy-{pid}").touch()
        assert call(url, route)[0] == 200
        until(lambda: len(heard(tmp_path, pid, route)) > 2)
        (tmp_path / "go").touch()
        assert running.result()[1]["pid"] == pid
    busy.unlink()
    pool.wait_ready(60)
    assert pool.status().restarts == 0


def test_a_transfer_in_chunks_or_over_nccl_is_refused_where_the_user_sees_it(start, caplog):
    import httpx

    pool, url = start(1)
    assert call(url, "/start_weight_update")[0] == 400
    assert call(url, "/update_weights", update_info={"names": ["a"]})[0] == 400
    assert call(url, "/init_broadcaster", rank_offset=0)[0] == 400
    assert "/init_broadcaster belongs to a transfer of weights over NCCL" in caplog.text
    with pytest.raises(httpx.HTTPStatusError, match="type = 'filesystem'"):
        httpx.post(f"{url}/pause", trust_env=False).raise_for_status()
    assert (pool.status().update, call(url, "/pause")[0]) == (0, 200)


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_fresh_replica_gets_no_undo_and_a_released_one_no_work(
    start, tmp_path, stack, is_attached
):
    servers = [attached(stack, tmp_path, "sglang")] if is_attached else None
    pool, url = start(1, "sglang", servers=servers)

    def replace():
        before = slot_of(pool).generation
        servers[0].stop() if is_attached else kill(pids(pool)[0])
        until(lambda: slot_of(pool).generation > before)
        if is_attached:
            servers[0].start()
        pool.wait_ready(60)

    with ThreadPoolExecutor() as threads:
        assert call(url, "/release_memory_occupation")[0] == 200
        waiting = threads.submit(generation, url)
        until(lambda: pool.status().leases)
        assert raw(url, "GET", "/health")[0] == 200
        assert call(url, "/resume_memory_occupation", tags=["weights"])[0] == 200
        replace()
        assert call(url, "/update_weights_from_disk", model_path=weights(tmp_path, 1))[0] == 200
        assert call(url, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])[0] == 200
        assert waiting.result(60)["weights"] == 1
    replace()
    assert (generation(url)["weights"], noted(tmp_path, "crashes")) == (1, [])


def test_an_attached_replica_that_has_slept_through_the_resume_is_woken_once(
    start, tmp_path, stack, monkeypatch
):
    monkeypatch.setattr(updater, "_SLEEP_GRACE_SECONDS", 0.3)
    monkeypatch.setattr(updater, "_GRACE_SECONDS", 0.3)
    servers = [attached(stack, tmp_path, "sglang") for _ in range(2)]
    pool, url = start(2, servers=servers)
    assert call(url, "/release_memory_occupation")[0] == 200
    freeze(servers[0].process.pid)
    assert call(url, "/resume_memory_occupation", tags=["weights"])[0] == 200
    assert call(url, "/update_weights_from_disk", model_path=weights(tmp_path, 1))[0] == 200
    assert call(url, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])[0] == 200
    servers[0].process.send_signal(signal.SIGCONT)
    assert (of_each(pool, "weights"), noted(tmp_path, "crashes")) == ([1, 1], [])


def test_after_abort_all_each_caller_gets_its_part_and_nothing_runs_again(start, tmp_path):
    pool, url = start(2, "sglang")
    with ThreadPoolExecutor(6) as threads:
        running = [threads.submit(call, url, "/generate", until="never") for _ in range(6)]
        until(lambda: len(noted(tmp_path, "heard")) == 6)
        assert call(url, "/abort_request", abort_all=True)[0] == 200
        replies = [each.result(60) for each in running]
    assert {(status, r["meta_info"]["finish_reason"]["type"]) for status, r in replies} == {
        (200, "abort")
    }
    assert sum(len(heard(tmp_path, pid, "/generate")) for pid in pids(pool)) == 6
    assert sum(pool.status().counts.faults.values()) == 0


@pytest.mark.parametrize("route", ["/v1/chat/completions/tokens", "/score"])
def test_a_cut_call_that_is_safe_to_repeat_is_repeated(start, tmp_path, route):
    pool, url = start(2)
    (mishap := tmp_path / f"once-{pids(pool)[0]}").write_text(f"{route} drop")
    with ThreadPoolExecutor(4) as threads:
        statuses = threads.map(lambda _: call(url, route, seconds=0.1)[0], range(12))
        assert (set(statuses), mishap.exists()) == ({200}, False)


@pytest.mark.long
def test_a_busy_sglang_whose_health_is_late_runs_each_generation_once(make_pool, tmp_path):
    pool = make_pool(backend(tmp_path, "sglang"), size=2, capacity=8, probe_interval=0.5)
    with Gateway(pool) as gateway, ThreadPoolExecutor(4) as threads:
        running = [threads.submit(call, gateway.url, "/generate", until="go") for _ in range(4)]
        until(lambda: len(noted(tmp_path, "heard")) == 4)
        for pid in (before := pids(pool)):
            (tmp_path / f"health-{pid}").write_text("4")
        began = sum(slot_of(pool).state_seconds.values())
        until(lambda: sum(slot_of(pool).state_seconds.values()) > began + 12)
        assert call(gateway.url, "/v1/completions")[0] == 200
        (tmp_path / "go").touch()
        assert {each.result(60)[0] for each in running} == {200}
    assert (pids(pool), sum(len(heard(tmp_path, pid, "/generate")) for pid in before)) == (
        before,
        4,
    )


@pytest.mark.long
def test_a_healthy_generation_that_outlasts_the_timeout_runs_once(start, tmp_path):
    pool, url = start(2, "sglang", timeout=3)
    with ThreadPoolExecutor(5) as threads:
        slow = threads.submit(call, url, "/generate", until="never")
        while not slow.done():
            quick = threads.map(lambda _: call(url, "/v1/completions", seconds=0.1)[0], range(4))
            assert set(quick) == {200}
    runs = sum(len(heard(tmp_path, pid, "/generate")) for pid in pids(pool))
    assert (slow.result()[0], runs, pool.status().restarts) == (502, 1, 0)
