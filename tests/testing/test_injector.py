import psutil
import pytest

from envpool_mgr import Attached, ConfigError
from envpool_mgr.testing import FaultInjector
from tests.support import slot_of, stub, until


def test_it_prefers_a_leased_instance_and_thaws_what_it_froze(make_pool):
    pool = make_pool(size=3)
    with pool.lease() as lease, FaultInjector(pool, limit=0) as injector:
        injection = injector.freeze()
        assert (injection.kind, injection.slot, injection.leased) == ("freeze", lease.slot, True)
        server = psutil.Process(slot_of(pool, lease.slot).pid)
        assert server.status() == psutil.STATUS_STOPPED
        assert injector.kill(lease.slot) is None
    assert stub.ask(lease.endpoint) == server.pid


def test_in_the_background_it_injects_each_kind_up_to_its_limit(make_pool):
    pool = make_pool(size=2)
    with FaultInjector(pool, interval=0.01, limit=4, seed=0) as injector:
        until(lambda: pool.status().restarts == 4)
    assert [injection.kind for injection in injector.injected] == ["kill", "freeze"] * 2


def test_it_refuses_servers_that_are_not_ours(make_pool, tmp_path):
    with stub.running(tmp_path) as (_, address), pytest.raises(ConfigError, match="never killed"):
        FaultInjector(make_pool(Attached([address], probe=stub.ask)))
