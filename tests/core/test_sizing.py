"""How the pool grows and shrinks. The storms check its limits; these check its timing."""

import pytest

from envpool_mgr._core import commands, events
from envpool_mgr._core.events import Preference
from envpool_mgr._core.rules import IDLE_SECONDS
from tests.core.bench import Bench, failing


def elastic(**changes):
    return Bench(**{"size": 1, "max_size": 8, "spares": 1, **changes})


def ready(bench):
    return [slot.index for slot in bench.slots if slot.state == "ready"]


def release(bench, *tickets):
    for ticket in tickets:
        bench.send(events.Released(ticket, "worked"))


@pytest.mark.parametrize(
    ("capacity", "spares", "leases", "size"),
    [(1, 1, 0, 1), (1, 1, 3, 4), (1, 0, 3, 3), (1, 2, 0, 2), (4, 1, 5, 3), (1, 1, 20, 8)],
)
def test_it_grows_to_its_leases_plus_its_spares(capacity, spares, leases, size):
    bench = elastic(capacity=capacity, spares=spares)
    for _ in range(leases):
        bench.lease()
    assert ready(bench) == list(range(size))
    assert len(bench.all(commands.Grant)) == min(leases, 8)


def test_a_request_that_finds_no_room_is_told_of_max_size():
    bench = elastic(max_size=2)
    for _ in range(3):
        bench.lease()
    bench.wait(5)
    assert "has reached max_size=2" in bench.all(commands.Refuse)[0].message


def test_each_instance_stops_when_it_has_not_been_needed_for_a_while_and_that_is_no_fault():
    bench = elastic()
    for ticket in [bench.lease() for _ in range(3)]:
        bench.wait(10)
        release(bench, ticket)
    bench.wait(1000)
    assert bench.times(commands.Stop) == [IDLE_SECONDS + 10, IDLE_SECONDS + 20, IDLE_SECONDS + 30]
    assert (ready(bench), bench.all(commands.NoteRestart)) == ([0], [])


def test_demand_that_comes_in_bursts_starts_each_instance_once():
    bench = elastic()
    for _ in range(20):
        release(bench, *[bench.lease() for _ in range(5)])
        bench.wait(IDLE_SECONDS - 1)
    assert (len(bench.all(commands.Start)), bench.all(commands.Stop)) == (6, [])


def test_a_crash_takes_the_spare_and_adds_no_slot():
    bench = elastic()
    bench.lease()
    bench.kill(0)
    bench.lease()
    assert (len(bench.slots), [grant.slot for grant in bench.all(commands.Grant)]) == (2, [0, 1])


def test_slots_that_cannot_start_keep_nobody_waiting_while_others_could():
    bench = elastic(fails=failing(commands.Start, [1, 2]))
    bench.lease(), bench.lease(timeout=60)
    bench.wait(30)
    assert [grant.slot for grant in bench.all(commands.Grant)] == [0, 3]
    bench.wait(3 * IDLE_SECONDS)
    assert (ready(bench), len(bench.slots)) == ([0, 3, 4], 5)


def test_a_pool_that_never_works_gives_up_although_it_has_grown():
    bench = elastic(fails=failing(commands.Start))
    bench.lease(timeout=600)
    bench.wait(30)
    assert "no instance has ever started" in bench.machine.ended


def test_a_retry_gets_a_new_instance_rather_than_a_refusal():
    bench = elastic(spares=0, max_size=2)
    bench.lease(preference=Preference(avoid=((0, 1),)))
    assert [grant.slot for grant in bench.all(commands.Grant)] == [1]
    bench.lease(preference=Preference(avoid=((0, 1), (1, 1))))
    assert bench.all(commands.Refuse)[0].exhausted


def test_a_drained_slot_stays_drained_and_another_stands_in():
    bench = elastic()
    bench.send(events.Ordered(0, drained=True, force=False))
    release(bench, bench.lease())
    bench.wait(2 * IDLE_SECONDS)
    assert (ready(bench), bench.slots[0].drained) == ([1], True)


def test_envs_that_share_an_instance_get_another_for_its_restart():
    bench = elastic(spares=0, capacity=4)
    first, *_ = [bench.lease() for _ in range(3)]
    assert bench.machine.obstacle_to_draining(0, callers=()) is None
    bench.send(events.Ordered(0, drained=False, force=False))
    release(bench, first)
    bench.lease()
    assert bench.all(commands.Grant)[-1].slot == 1


def test_a_new_instance_has_the_latest_weights_before_it_serves():
    bench = elastic(spares=0, fails=failing(commands.CatchUp, result=None))
    bench.send(events.Updated((0, 1), 1))
    bench.send(events.Updating(1, is_running=False, is_paused=False))
    bench.lease(), bench.lease()
    [work] = bench.all(commands.CatchUp)
    assert (work.slot, len(bench.all(commands.Grant))) == (1, 1)


def test_a_resize_stops_idle_instances_at_once_and_leased_ones_when_they_are_back():
    bench = Bench(size=4)
    first, *others = [bench.lease() for _ in range(4)]
    release(bench, first)
    bench.send(events.Resized(2))
    assert ready(bench) == [1, 2, 3]
    bench.lease()
    release(bench, others[1])
    assert (ready(bench), len(bench.machine.ledger.waiters)) == ([1, 3], 1)
    bench.send(events.Resized(3))
    assert (ready(bench), bench.all(commands.Revoke)) == ([0, 1, 3], [])


def test_a_shared_instance_that_is_to_go_gets_no_more_leases_unless_it_is_needed_again():
    bench = Bench(size=2, capacity=4)
    _, second = bench.lease(), bench.lease()
    bench.send(events.Resized(1))
    bench.lease(preference=Preference(prefer=(1, 1)))
    assert bench.all(commands.Grant)[-1].slot == 0
    bench.send(events.Resized(2))
    assert (bench.slots[1].in_service, bench.slots[1].generation) == (True, 1)
    bench.send(events.Resized(1))
    release(bench, second)
    assert ready(bench) == [0]


def test_a_resize_sets_the_least_of_a_pool_that_sizes_itself():
    bench = elastic()
    bench.send(events.Resized(4))
    bench.wait(2 * IDLE_SECONDS)
    assert len(ready(bench)) == 4
    bench.lease()
    bench.send(events.Resized(1))
    assert len(ready(bench)) == 2


def test_min_ready_counts_the_slots_that_are_in_use():
    bench = Bench(size=4, min_ready=2)
    bench.send(events.Resized(2))
    bench.fails = failing(commands.Start)
    bench.kill(0)
    bench.wait(61)
    assert "only 1 of 2 instances were up" in bench.machine.ended
