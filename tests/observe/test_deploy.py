"""The alerts and the dashboard, on a real Prometheus."""

import json
import math
import re
import shutil
import subprocess
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import pytest

from envpool_mgr import Command, HttpProbe
from envpool_mgr._observe import trouble
from envpool_mgr.testing import FaultInjector
from tests.support import ROOT, kill, slot_of, stub, until, until_replaced
from tests.support.pages import fetch

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="it needs Prometheus: apt-get install prometheus",
)


def test_the_alerts_fire_when_they_should():
    argv = ["promtool", "test", "rules", ROOT / "deploy/alerts_test.yml"]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def prometheus(make_pool, tmp_path):
    """Starts one that scrapes those pools, with our alerts. Returns its URL."""

    def start(*pools, interval="250ms"):
        targets = [urllib.parse.urlsplit(pool.serve_metrics()).netloc for pool in pools]
        config = {
            "global": {"scrape_interval": interval, "evaluation_interval": "5s"},
            "rule_files": [str(ROOT / "deploy/alerts.yml")],
            "scrape_configs": [
                {"job_name": "envpool-mgr", "static_configs": [{"targets": targets}]}
            ],
        }
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        argv = "prometheus --config.file=prometheus.yml --storage.tsdb.path=data"
        argv += " --web.listen-address={host}:{port}"
        backend = Command(argv, probe=HttpProbe("/-/ready"), cwd=tmp_path)
        patient = {"probe_interval": 2, "probe_timeout": 10}
        return slot_of(make_pool(backend, name="prometheus", **patient)).endpoint.url

    return start


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_stalled_run_fires_within_five_minutes_and_one_with_a_spare_fires_nothing(
    prometheus, make_pool, make_env
):
    """Every instance of the stalled pool is ready: it has one too few."""
    stalled = make_pool(name="stalled", probe_interval=2)
    spared = make_pool(size=2, name="spared", probe_interval=2)
    server, env = prometheus(stalled, spared, interval="5s"), make_env(stub.Client, pool=spared)
    env.reset()
    kill(next(slot.pid for slot in spared.status().slots if slot.holders))
    with ThreadPoolExecutor() as threads, stalled.lease():
        threads.submit(lambda: stalled.lease().release())
        deadline, seen, firing = time.monotonic() + 300, set(), []
        while "EnvpoolLosingTime" not in firing:
            assert time.monotonic() < deadline
            stub.finish_episode(env)
            env.reset()
            time.sleep(2)  # as a trainer learns
            alerts = json.loads(fetch(f"{server}/api/v1/alerts"))["data"]["alerts"]
            firing = [each["labels"]["alertname"] for each in alerts if each["state"] == "firing"]
            seen |= {each["labels"].get("pool") for each in alerts if each["state"] == "firing"}
        assert "Every instance is leased" in trouble.needs_person(stalled.status(history=True))
    assert seen == {"stalled"}
    assert spared.status().seconds_lost > 0
    assert trouble.needs_person(spared.status(history=True)) is None


@pytest.mark.slow
def test_prometheus_computes_the_known_outage_and_answers_each_query(
    prometheus, make_pool, make_env, tmp_path
):
    pool = make_pool(size=2, name="sim")
    server = prometheus(pool)

    def query(expression, at=None):
        arguments = urllib.parse.urlencode({"query": expression, "time": at or time.time()})
        answer = json.loads(fetch(f"{server}/api/v1/query?{arguments}"))
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    def scraped_past(moment):
        return until(lambda: [at for at in query("timestamp(up)") if at > moment], timeout=60)[0]

    began, env = scraped_past(0), make_env(stub.Client, pool=pool)
    scraped_past(began + 1)
    env.reset()
    stub.finish_episode(env)
    env.reset()
    (tmp_path / "no-boot").touch()
    down_at, hit = time.time(), FaultInjector(pool).kill()
    env.step(0)
    env.reset()
    scraped_past(down_at + 3)
    (tmp_path / "no-boot").unlink()
    until_replaced(pool, hit.slot)
    outage, ended = time.time() - down_at, scraped_past(time.time() + 2)

    dashboard = json.loads((ROOT / "deploy/dashboard.json").read_text())
    window, results = f"{1000 * (ended - began) + 1:.0f}ms", {}
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            expression = re.sub(r"\$__\w+", window, target["expr"]).replace("$pool", "sim")
            results[panel["title"]] = values = query(expression, ended)
            assert any(map(math.isfinite, values)), expression
    assert results["Uptime"] == [pytest.approx(1 - outage / (2 * (ended - began)), abs=0.04)]
    assert results["Time lost"] == [pytest.approx(pool.status().seconds_lost, rel=0.1)]
    assert results["Episodes cut"] == [pytest.approx(0.5, abs=0.05)]
    for name in set(re.findall(r"envpool_mgr_\w+", (ROOT / "deploy/alerts.yml").read_text())):
        assert query(name), name
