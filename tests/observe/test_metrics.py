import contextlib
import multiprocessing
import os
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from envpool_mgr import ConfigError, ResilientEnv
from envpool_mgr._observe.counts import FAULT_KINDS
from tests.support import freeze, slot_of, stub, until, until_replaced
from tests.support.envs import Puppet, segfault
from tests.support.pages import fetch, scrape
from tests.support.stub import finish_episode


def test_every_series_is_there_from_the_start(make_pool):
    before = time.time()
    metric = scrape(make_pool(size=2, name="my sim").serve_metrics(port=0))
    assert metric("simulator_up", pool="my sim", slot="1") == 1
    assert before <= metric("simulator_start_time_seconds", slot="0") <= time.time()
    assert metric("simulator_state_seconds_total", slot="0", state="starting") > 0
    assert metric("instances", state="ready") == metric("instances") == 2
    assert metric("instances_desired") == 2
    for name, labels in (
        ("leases", {}),
        ("waiters", {}),
        ("steps_total", {}),
        ("restarts_total", {"slot": "1", "reason": "exited"}),
        ("episodes_total", {"outcome": "fault"}),
        *(("faults_total", {"kind": kind}) for kind in FAULT_KINDS),
        ("call_duration_seconds_count", {"operation": "step"}),
        ("acquire_duration_seconds_bucket", {"le": "+Inf"}),
        ("recovery_duration_seconds_sum", {}),
    ):
        assert metric(name, pool="my sim", **labels) == 0


def play_two_episodes(pool):
    with ResilientEnv(stub.Client, pool=pool) as env:
        for _ in range(2):
            env.reset()
            finish_episode(env)


def test_one_page_counts_every_process(make_pool, make_env):
    pool = make_pool(size=3)
    url = pool.serve_metrics()
    env = make_env(stub.Client, pool=pool, step_timeout=0.5)
    server = int(env.reset()[0][0])
    others = [
        multiprocessing.get_context(method).Process(target=play_two_episodes, args=(pool,))
        for method in ("spawn", "fork")
    ]
    for process in others:
        process.start()
    for process in others:
        process.join()
    env.step(0)
    assert scrape(url)("leases") == 1
    freeze(server)
    env.step(0)
    metric = scrape(url)
    assert metric("steps_total") == 21
    assert metric("episodes_total", outcome="terminated") == 4
    assert metric("episodes_total", outcome="fault") == 1
    assert metric("faults_total", kind="timeout") == metric("faults_total") == 1
    assert metric("call_duration_seconds_count", operation="step") == 22
    assert metric("call_duration_seconds_bucket", operation="step", le="0.5") == 21
    assert metric("call_duration_seconds_count", operation="reset") == 5


def test_an_outage_between_two_scrapes_shows_in_the_uptime(make_pool, tmp_path):
    pool = make_pool()
    url = pool.serve_metrics()
    before = scrape(url)("simulator_state_seconds_total", state="starting")
    (tmp_path / "no-boot").touch()
    os.kill(slot_of(pool).pid, signal.SIGKILL)
    until(lambda: slot_of(pool).state_seconds["starting"] > before + 0.3)
    assert scrape(url)("simulator_up") == 0
    (tmp_path / "no-boot").unlink()
    until_replaced(pool)
    metric = scrape(url)
    assert metric("simulator_up") == metric("restarts_total", reason="exited") == 1
    assert metric("recovery_duration_seconds_count") == 1
    assert metric("recovery_duration_seconds_sum") > 0.3
    assert metric("simulator_state_seconds_total", state="starting") > before + 0.3


def test_an_env_without_a_pool_has_a_page_too(make_env):
    env = make_env(Puppet, name="solo")
    url = env.serve_metrics()
    env.reset()
    env.step(0)
    env.step(segfault)
    assert scrape(url)("simulator_up") == 0
    env.reset()
    metric = scrape(url)
    for name in (
        "simulator_up",
        "steps_total",
        "restarts_total",
        "recovery_duration_seconds_count",
    ):
        assert metric(name, pool="solo") == 1
    assert metric("faults_total", kind="crash") == 1
    env.close()
    with pytest.raises(urllib.error.URLError, match="refused"):
        fetch(url)


def test_beyond_loopback_a_token_is_needed_and_checked(make_pool):
    pool = make_pool()
    with pytest.raises(ConfigError, match="needs a token"):
        pool.serve_metrics(host="0.0.0.0")
    url = pool.serve_metrics(token="sesame")
    for headers in ({}, {"Authorization": "Bearer sésame"}):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            fetch(url, headers)
    assert "envpool_mgr_leases" in fetch(url, {"Authorization": "Bearer sesame"})
    with pytest.raises(ConfigError, match="in use"):
        pool.serve_metrics(port=int(url.split(":")[2].split("/")[0]))


def test_a_call_that_hangs_is_in_flight_and_a_pause_is_not(make_pool, make_env, tmp_path):
    pool = make_pool()
    env = make_env(stub.Client, pool=pool)
    hang = tmp_path / f"hang-{env.reset()[0][0]:.0f}"
    hang.touch()
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        stack.callback(hang.unlink)
        threads.submit(env.step, 0)
        until(lambda: pool.status().calls_in_flight == 1)
    assert (pool.status().calls_in_flight, pool.status().leases) == (0, 1)
