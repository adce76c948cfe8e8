import logging
import math
import os
import pickle
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import envpool_mgr
from envpool_mgr import ConfigError, EnvPoolError, Pool, PoolUnavailable
from envpool_mgr._core import shortage
from envpool_mgr._core.machine import Machine
from envpool_mgr._pool.pool import info_of
from tests.support import freeze, is_alive, slot_of, stub, until, until_replaced


def test_waiters_are_served_in_order(make_pool):
    pool, served = make_pool(), []

    def wait(number):
        with pool.lease():
            served.append(number)

    with ThreadPoolExecutor(8) as threads, pool.lease():
        for number in range(8):
            threads.submit(wait, number)
            until(lambda number=number: pool.status().waiters == number + 1)
    assert served == list(range(8))


def test_a_time_out_says_who_holds_what_and_the_last_failure(make_pool):
    pool = make_pool(name="sim")
    os.kill(slot_of(pool).pid, signal.SIGKILL)
    until_replaced(pool)
    with pool.lease(holder="the evaluator"), pytest.raises(PoolUnavailable) as raised:
        pool.lease(timeout=0)
    for text in (
        "Pool 'sim' had no free instance after 0 s (1 leased, 0 waiting).",
        f"Slot 0 is held by the evaluator in process {os.getpid()}.",
        "Last failure: slot 0 was killed by SIGKILL.",
        "listening on",
        str(pool.log_dir),
    ):
        assert text in str(raised.value)
    assert pool.lease(timeout=0).slot == 0


def test_a_spare_takes_over_while_the_restart_goes_on(make_pool, tmp_path):
    pool = make_pool(size=2)
    lease = pool.lease()
    (tmp_path / "no-boot").touch()
    os.kill(slot_of(pool, lease.slot).pid, signal.SIGKILL)
    assert lease.wait_lost(30)
    assert lease.lost == f"slot {lease.slot} was killed by SIGKILL"
    assert pool.lease(timeout=0).slot != lease.slot
    (tmp_path / "no-boot").unlink()
    fresh = pool.lease(timeout=30)
    lease.release()  # too late to mean anything
    assert (fresh.slot, fresh.generation, pool.status().leases) == (lease.slot, 2, 2)


def test_a_frozen_idle_instance_is_replaced(make_pool):
    pool = make_pool()
    pid = slot_of(pool).pid
    freeze(pid)
    assert until_replaced(pool).restarts["unresponsive"] == 1
    assert not is_alive(pid)


def test_fewer_misses_than_the_limit_restart_nothing(make_pool, tmp_path):
    answers = iter([True, False, False, True, False, False, True])
    pool = make_pool(stub.backend(tmp_path, probe=lambda at: next(answers, None) is not False))
    until(lambda: not answers.__length_hint__())
    pool.wait_ready(30)
    assert slot_of(pool).generation == 1


def test_a_probe_that_never_returns_counts_as_missed(make_pool, tmp_path):
    first, release = [], threading.Event()

    def probe(endpoint):
        pid = stub.ask(endpoint)
        first.append(pid)
        return len(first) == 1 or pid != first[0] or release.wait(60)

    pool = make_pool(stub.backend(tmp_path, probe=probe), probe_timeout=0.3, ready=False)
    assert "no answer within 0.3 s" in until_replaced(pool).last_failure
    release.set()


def test_a_long_boot_is_not_a_failure_and_boots_are_capped(make_pool, tmp_path):
    (tmp_path / "no-boot").touch()
    probes = []
    backend = stub.backend(tmp_path, probe=lambda at: probes.append(at) or stub.ask(at))
    pool = make_pool(backend, size=5, max_starting=2, ready=False)
    until(lambda: len(probes) > 20)
    with pytest.raises(PoolUnavailable, match=r"2 starting, 3 queued"):
        pool.wait_ready(0)
    (tmp_path / "no-boot").unlink()
    pool.wait_ready(60)
    assert pool.status().restarts == 0


def test_a_boot_that_never_ends_meets_its_own_deadline(make_pool, tmp_path):
    (tmp_path / "no-boot").touch()
    pool = make_pool(startup_timeout=0.2, ready=False)
    with pytest.raises(PoolUnavailable, match=r"gave up(?s:.*)startup_timeout=0.2 s"):
        pool.lease()


def test_a_pool_that_has_worked_outlasts_an_outage(make_pool, tmp_path):
    pool = make_pool(max_backoff=0.1)
    (tmp_path / "no-start").touch()
    os.kill(slot_of(pool).pid, signal.SIGKILL)
    until(lambda: slot_of(pool).restarts["start_failed"] > 5)
    (tmp_path / "no-start").unlink()
    assert stub.ask(pool.lease(timeout=30).endpoint)


def take_three_of_four_down(pool, folder):
    (folder / "no-start").touch()
    for slot in pool.status().slots:
        if not slot.holders:
            os.kill(slot.pid, signal.SIGKILL)


def test_a_degraded_pool_warns_again_and_again(make_pool, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(shortage, "WARN_AFTER_SECONDS", 0.1)
    monkeypatch.setattr(shortage, "WARN_EVERY_SECONDS", 0.1)
    pool = make_pool(size=4)
    with pool.lease() as lease:
        take_three_of_four_down(pool, tmp_path)
        until(lambda: caplog.text.count("degraded: 3 of 4 instances are down") >= 3)
        assert lease.lost is None


def test_below_min_ready_even_a_healthy_env_gets_the_error(make_pool, make_env, tmp_path):
    pool = make_pool(size=4, min_ready=2, min_ready_grace=0.3)
    env = make_env(stub.Client, pool=pool)
    env.reset()
    take_three_of_four_down(pool, tmp_path)
    until(lambda: pool.status().ended)
    with pytest.raises(PoolUnavailable, match=r"only 1 of 4.*min_ready=2"):
        env.reset()


def test_an_instance_is_offered_only_after_its_hook_has_worked(make_pool):
    seen, go = [], threading.Event()

    def load_map(endpoint):
        seen.append(stub.ask(endpoint))
        if len(seen) == 2:
            raise FileNotFoundError("Town99")
        return len(seen) == 1 or go.wait(60)

    pool = make_pool(prepare=load_map)
    os.kill(seen[0], signal.SIGKILL)
    until(lambda: len(seen) == 3)
    with pytest.raises(PoolUnavailable, match="prepare hook: FileNotFoundError: Town99"):
        pool.lease(timeout=0.05)
    go.set()
    assert stub.ask(pool.lease(timeout=30).endpoint) == seen[2]
    assert not is_alive(seen[1])


def test_a_block_that_ends_in_a_connection_error_casts_doubt(make_pool):
    pool = make_pool()
    for error, restarts in ((KeyError, 0), (KeyError, 0), (BrokenPipeError, 0), (TimeoutError, 1)):
        with pytest.raises(error), pool.lease():
            raise error
        assert pool.status().restarts == restarts


def test_a_single_use_instance_is_replaced_after_each_lease(make_pool, tmp_path):
    pool, pids = make_pool(stub.backend(tmp_path, single_use=True)), set()
    for _ in range(3):
        with pool.lease() as lease:
            pids.add(stub.ask(lease.endpoint))
    assert len(pids) == 3
    assert pool.status().last_failure is None


def test_capacity_shares_an_instance_up_to_its_limit(make_pool):
    pool = make_pool(size=2, capacity=2)
    assert sorted(pool.lease(timeout=0).slot for _ in range(4)) == [0, 0, 1, 1]
    with pytest.raises(PoolUnavailable):
        pool.lease(timeout=0)


def test_an_interrupted_waiter_leaves_no_lease(make_pool):
    pool = make_pool()

    def interrupt():
        until(lambda: pool.status().waiters)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pool.lease(), ThreadPoolExecutor() as threads:
        threads.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            pool.lease()
    assert (pool.status().leases, pool.status().waiters) == (0, 0)


@pytest.mark.parametrize("ending", ["close", "crash"])
def test_when_the_runtime_ends_every_waiter_and_holder_hears(
    make_pool, monkeypatch, ending, caplog
):
    pool = make_pool()
    lease, pid = pool.lease(), slot_of(pool).pid
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(pool.lease)
        until(lambda: pool.status().waiters)
        if ending == "close":
            pool.close()
        else:
            monkeypatch.setattr(Machine, "handle", lambda *_: 1 / 0)
        assert isinstance(waiter.exception(30), PoolUnavailable)
    assert lease.wait_lost(30)
    until(lambda: not is_alive(pid))
    with pytest.raises(PoolUnavailable):
        pool.lease()
    assert any(r.levelno == logging.ERROR for r in caplog.records) == (ending == "crash")


def test_only_the_owner_can_open_the_socket_and_it_goes_at_close(make_pool):
    pool = make_pool()
    folder = os.path.dirname(info_of(pool).address)
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    pool.close()
    pool.close()
    assert not os.path.exists(folder)
    assert [slot.state for slot in pool.status().slots] == ["stopped"]


def test_a_backends_defaults_yield_to_the_users_options(make_pool, make_env, tmp_path):
    backend = stub.backend(tmp_path)
    backend.defaults = {"step_timeout": 0.2, "startup_timeout": 1e-6}
    pool = make_pool(backend, startup_timeout=60)
    env = make_env(stub.Client, pool=pool)
    freeze(int(env.reset()[0][0]))
    env.step(0)
    assert env.last_fault.detail == "no answer within 0.2 s"


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("size", 0),
        ("size", 1.5),
        ("capacity", True),
        ("name", "../up"),
        ("startup_timeout", -1),
        ("probe_interval", 0),
        ("probe_timeout", math.nan),
        ("lease_timeout", math.inf),
        ("backoff", "1s"),
        ("min_ready", 2),
        ("prepare", lambda: None),
        ("recycle_memory", 500),
        ("log_dir", 3),
    ],
)
def test_a_wrong_option_is_named(tmp_path, option, value):
    with pytest.raises(ConfigError, match=f"^{option} "):
        Pool(stub.backend(tmp_path), **{option: value})


@pytest.mark.parametrize(
    "name", ["ConfigError", "FaultBudgetExceeded", "InstanceLost", "PoisonInput", "PoolUnavailable"]
)
def test_errors_share_a_base_and_survive_pickling(name):
    error = pickle.loads(pickle.dumps(getattr(envpool_mgr, name)("why")))
    assert isinstance(error, EnvPoolError)
    assert (type(error).__name__, error.args) == (name, ("why",))


def test_probes_that_hung_on_old_instances_do_not_disable_the_slot(make_pool, tmp_path):
    seen, release = set(), threading.Event()

    def probe(endpoint):
        pid = stub.ask(endpoint)
        if pid in seen:
            release.wait(60)
        seen.add(pid)

    backend = stub.backend(tmp_path, probe=probe)
    pool = make_pool(backend, probe_timeout=0.1, probe_interval=0.01, max_backoff=0.01, ready=False)
    until(lambda: slot_of(pool).restarts["unresponsive"] > 5)
    release.set()


def test_work_on_a_shared_instance_clears_an_old_doubt(make_pool):
    pool = make_pool(capacity=2)
    with pool.lease() as steady:
        for _ in range(3):
            steady.renew()
            pool.lease().fail("its client crashed")
            pool.wait_ready(30)
        assert steady.lost is None
