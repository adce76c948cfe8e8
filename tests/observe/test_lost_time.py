"""Time lost, against a stopwatch around the caller's calls."""

import contextlib
import logging
import multiprocessing
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from envpool_mgr import Pool, ResilientEnv, ResilientVectorEnv
from envpool_mgr._observe import trouble
from envpool_mgr._observe.lost_time import LostTime, Span
from tests.support import kill, output_of, stub, until
from tests.support.envs import Puppet, hang
from tests.support.pages import scrape


class Stopwatch:
    seconds = 0.0

    def __enter__(self):
        self._began = time.monotonic()
        return self

    def __exit__(self, *error):
        self.seconds += time.monotonic() - self._began


def agrees_with(watch):
    return pytest.approx(watch.seconds, rel=0.1)


def summaries(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "envpool_mgr.summary"]


@contextlib.contextmanager
def boots_after(folder, seconds):
    """For so long, no server comes up."""
    (folder / "no-boot").touch()
    timer = threading.Timer(seconds, (folder / "no-boot").unlink)
    timer.start()
    yield
    timer.join()


def test_a_second_counts_once_and_for_the_span_that_came_first():
    rng = random.Random(0)
    for _ in range(200):
        lost, kinds = LostTime(), {}
        for _ in range(rng.randrange(12)):
            kind, began = rng.choice(["wait", "hang"]), rng.randrange(50)
            lost.add(span := Span(kind, began, began + rng.randrange(10)))
            kinds = dict.fromkeys(range(span.began, span.ended), kind) | kinds
        for kind, seconds in lost.by_kind().items():
            assert seconds == list(kinds.values()).count(kind)
        assert lost.seconds_after(20) == sum(second >= 20 for second in kinds)


def test_a_healthy_run_loses_nothing_though_its_pool_boots_slowly(make_env, tmp_path, caplog):
    with boots_after(tmp_path, 0.5), Pool(stub.backend(tmp_path), size=2) as pool:
        env = make_env(stub.Client, pool=pool)
        env.reset()
        stub.finish_episode(env)
        env.close()
    assert (pool.status().seconds_lost, summaries(caplog)) == (0, [])


def test_a_wait_shows_while_it_lasts_and_ends_in_one_summary(make_pool, make_env, tmp_path, caplog):
    pool = make_pool(name="sim")
    env, url = make_env(stub.Client, pool=pool), pool.serve_metrics()
    server = int(env.reset()[0][0])
    (tmp_path / "no-boot").touch()
    kill(server)

    def recover():
        with Stopwatch() as watch:
            assert env.step(0)[3]
            env.reset()
        return watch

    with ThreadPoolExecutor() as threads:
        recovery = threads.submit(recover)
        try:
            until(lambda: scrape(url)("seconds_lost_total", kind="wait") > 1.5)
            assert [stall.kind for stall in pool.status().loss.stalls] == ["wait"]
        finally:
            (tmp_path / "no-boot").unlink()
    stub.finish_episode(env)
    assert pool.status().seconds_lost == agrees_with(recovery.result())
    assert scrape(url)("seconds_lost_total") == agrees_with(recovery.result())
    assert pool.status().loss.stalls == ()
    for each in (env, env, pool, pool):
        each.close()
    [summary] = summaries(caplog)
    assert summary.startswith("Summary of 'sim'. Faults: 1 crash. Episodes cut: 1.\nTime lost: ")
    assert "\nTo save most, give the pool a spare instance" in summary


def test_envs_that_hang_side_by_side_cost_that_time_once(caplog):
    with ResilientVectorEnv(Puppet, num_envs=3, step_timeout=1.5) as envs:
        envs.reset()
        envs.step([0, 0, 0])
        with Stopwatch() as watch:
            envs.step(np.array([hang, hang, 0]))
            envs.step([0, 0, 0])
        metric = scrape(envs.serve_metrics())
    assert metric("seconds_lost_total") == agrees_with(watch)
    assert metric("seconds_lost_total", kind="hang") == pytest.approx(1.5, abs=0.5)
    [summary] = summaries(caplog)
    assert "Faults: 2 timeout. Episodes cut: 2." in summary


def test_a_step_that_seems_to_hang_is_shown_and_is_taken_back_if_it_answers(
    make_pool, make_env, tmp_path
):
    pool = make_pool()
    env, url = make_env(stub.Client, pool=pool), pool.serve_metrics()
    switch = tmp_path / f"hang-{env.reset()[0][0]:.0f}"
    env.step(0)
    switch.touch()
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        stack.callback(switch.unlink)
        threads.submit(env.step, 0)
        shown = until(lambda: scrape(url)("seconds_lost_total", kind="hang"))
    assert pool.status().seconds_lost == 0
    assert scrape(url)("seconds_lost_total") == shown > 2  # a counter must not fall


class Slow(stub.Client):
    def step(self, action):
        time.sleep(0.25)
        observation, *rest = super().step(action)
        return observation[1:2].repeat(3), *rest


def test_a_replay_is_its_own_kind(make_pool, make_env):
    pool = make_pool(size=2)
    env = make_env(lambda at: Slow(at, 99), pool=pool, resume=True, resume_key=lambda o, i: o[1])
    server = int(env.reset()[0][0])
    for _ in range(4):
        env.step(0)
    kill(server)
    with Stopwatch() as watch:
        assert not env.step(0)[3]
    env.step(0)
    assert pool.status().seconds_lost == agrees_with(watch)
    assert 1 <= pool.status().loss.by_kind["replay"] < watch.seconds - 0.25


def test_a_wait_for_a_pool_that_is_too_small_is_lost_and_names_the_idle_holder(make_pool, make_env):
    pool = make_pool()
    env = make_env(stub.Client, pool=pool)
    env.reset()

    def wait():
        with Stopwatch() as watch, pool.lease(holder="the second trial"):
            return watch

    with ThreadPoolExecutor() as threads, contextlib.closing(env):
        waiting = threads.submit(wait)
        until(lambda: pool.status().seconds_lost > 1.5 and pool.status().slots[0].idle_seconds > 1)
        text = trouble.stall(pool.status(history=True))
    assert "the second trial in process" in text
    assert "the pool is too small. Slot 0 is held by env " in text
    assert "which has made no step for" in text
    assert pool.status().seconds_lost == agrees_with(waiting.result())
    assert pool.status().slots[0].idle_seconds == 0


def hang_once(pool, folder, together, times):
    logging.basicConfig(filename=folder / "workers.log")
    with ResilientEnv(stub.Client, pool=pool, step_timeout=1.5) as env:
        (folder / f"hang-{env.reset()[0][0]:.0f}").touch()
        together.wait(60)
        began = time.monotonic()
        env.step(0)
        times.put((began, time.monotonic()))


def test_workers_that_stand_still_together_count_once_and_leave_the_summary_to_the_pool(
    make_pool, tmp_path, caplog
):
    pool, context = make_pool(size=2), multiprocessing.get_context("spawn")
    times = context.Queue()
    arguments = pool, tmp_path, context.Barrier(2), times
    workers = [context.Process(target=hang_once, args=arguments) for _ in range(2)]
    for worker in workers:
        worker.start()
    began, ended = zip(*(times.get(timeout=120) for _ in workers), strict=True)
    for worker in workers:
        worker.join()
    assert pool.status().seconds_lost == pytest.approx(max(ended) - min(began), rel=0.1)
    pool.close()
    [summary] = summaries(caplog)
    assert "Faults: 2 timeout." in summary
    assert "shorten step_timeout" in summary
    assert "Summary" not in (tmp_path / "workers.log").read_text()


def test_an_env_in_trouble_costs_nothing_until_recv_has_to_wait_for_it(make_pool, tmp_path):
    pool = make_pool(size=2)
    with ResilientVectorEnv(lambda at: stub.Client(at, 10**9), num_envs=2, pool=pool) as envs:
        envs.async_reset()
        observations, *_, info = envs.recv()
        (tmp_path / "no-boot").touch()
        kill(int(observations[0][0]))
        envs.send([0, 0], info["env_id"])
        began = time.monotonic()
        while not pool.status().waiters or time.monotonic() < began + 2:
            envs.send([0], envs.recv(1)[4]["env_id"])
        before = pool.status().seconds_lost
        assert before < 0.25 * (time.monotonic() - began)
        with boots_after(tmp_path, 1.5), Stopwatch() as watch:
            envs.recv(2)
        usual = pool.status().counts.usual_step
        assert pool.status().seconds_lost - before == pytest.approx(watch.seconds - usual, rel=0.15)


def test_an_env_that_is_never_closed_still_has_its_summary(tmp_path):
    source = """
        import logging, sys
        from envpool_mgr import ResilientEnv
        from tests.support.envs import Puppet, segfault
        logging.basicConfig(stream=sys.stdout)
        env = ResilientEnv(Puppet)
        env.reset()
        env.step(segfault)
    """
    assert output_of(tmp_path, source).count("Summary of 'env'. Faults: 1 crash.") == 1
