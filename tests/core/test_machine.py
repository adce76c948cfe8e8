"""The core's rules one by one, on a fake clock."""

import itertools

from envpool_mgr._core import commands, events
from envpool_mgr._core.events import Preference, Ticket
from envpool_mgr._options import RecycleLimits
from tests.core.bench import Bench, failing


def test_the_first_restart_is_immediate_and_later_ones_back_off_with_jitter():
    bench = Bench(size=1)
    bench.fails = failing(commands.Start)
    bench.kill(0)
    bench.wait(100)
    starts = bench.times(commands.Start)[1:]
    gaps = [after - before for before, after in itertools.pairwise(starts)]
    assert starts[0] == 0
    assert len(gaps) > 10
    for gap, most in zip(gaps, itertools.chain([0.5, 1, 2, 4], itertools.repeat(8)), strict=False):
        assert most / 2 <= gap <= most
    assert len(set(gaps)) == len(gaps)
    assert bench.machine.ended is None  # it has worked once, so it keeps trying


def test_an_episode_or_a_long_life_clears_the_backoff():
    bench = Bench(size=1)
    bench.kill(0)
    bench.send(events.EpisodeEnded(bench.lease(), worked=True))
    bench.kill(0)
    bench.wait(61)
    bench.kill(0)
    assert bench.slots[0].state == "ready"
    bench.kill(0)
    assert bench.slots[0].state == "backoff"


def test_a_server_that_leaves_normally_after_each_episode_is_never_held_back():
    bench = Bench(size=1)
    for _ in range(5):
        bench.lease()
        bench.send(events.Exited(0, bench.slots[0].generation, "exited", clean=True))
        assert bench.slots[0].state == "ready"


def test_three_misses_condemn_and_fewer_only_withdraw():
    bench = Bench(size=1)
    bench.fails = failing(commands.Probe)
    bench.wait(4.5)
    bench.lease(timeout=60)
    assert (bench.slots[0].state, bench.all(commands.Grant)) == ("suspect", [])
    bench.fails = lambda command: False
    bench.wait(2)
    assert [grant.generation for grant in bench.all(commands.Grant)] == [1]

    bench = Bench(size=1)
    bench.fails = failing(commands.Probe)
    bench.wait(6.5)
    assert [note.reason for note in bench.all(commands.NoteRestart)] == ["unresponsive"]
    assert bench.all(commands.Kill)


def test_one_miss_condemns_a_suspect_while_a_spare_takes_over():
    bench = Bench()
    ticket = bench.lease()
    bench.fails = failing(commands.Probe, [0], result=None)
    bench.send(events.Released(ticket, "suspect"))
    bench.lease()
    assert [grant.slot for grant in bench.all(commands.Grant)] == [0, 1]
    bench.wait(2)
    assert bench.slots[0].restarts["unresponsive"] == 1


def test_a_second_fault_restarts_unless_work_succeeded_between():
    bench = Bench(size=1)
    bench.send(events.Released(bench.lease(), "suspect"))
    bench.send(events.Released(bench.lease(), "worked"))
    bench.send(events.Released(bench.lease(), "suspect"))
    assert bench.slots[0].generation == 1
    bench.send(events.Released(bench.lease(), "suspect"))
    assert bench.slots[0].generation == 2


def test_an_exclusive_lease_is_not_probed_but_a_shared_one_is():
    for capacity, probes in ((1, 1), (2, 6)):
        bench = Bench(size=1, capacity=capacity)
        bench.lease()
        bench.wait(10)
        assert len(bench.all(commands.Probe)) == probes


def test_the_least_loaded_instance_is_next():
    bench = Bench(size=2, capacity=3)
    first, *_ = [bench.lease() for _ in range(4)]
    bench.send(events.Released(first, "worked"))
    bench.lease()
    assert [grant.slot for grant in bench.all(commands.Grant)] == [0, 1, 0, 1, 0]


def test_a_full_queue_refuses_at_once():
    bench = Bench(size=1, max_waiters=2)
    *_, last = [bench.lease() for _ in range(4)]
    [refusal] = bench.all(commands.Refuse)
    assert refusal.ticket == last
    assert "max_waiters=2" in refusal.message


def test_one_bad_slot_does_not_doom_a_pool_that_boots_slowly():
    def fails(command):
        return failing(commands.Start, [0])(command) or failing(commands.Probe, [1])(command)

    bench = Bench(fails, startup_timeout=300)
    bench.wait(200)
    assert bench.machine.ended is None
    bench.wait(200)
    assert "no instance has ever started" in bench.machine.ended


def test_attached_servers_are_awaited_for_as_long_as_it_takes():
    bench = Bench(failing(commands.Probe), attached=True, max_starting=1)
    bench.wait(1000)
    bench.fails = failing(commands.Probe, [0])
    bench.wait(2)
    assert [(slot.state, slot.generation) for slot in bench.slots] == [
        ("starting", 1),
        ("ready", 1),
    ]


def test_a_shortage_warns_while_it_lasts_and_a_quick_restart_does_not():
    bench = Bench(size=4)
    bench.kill(0)
    bench.wait(100)
    assert not bench.all(commands.Announce)
    bench.fails = failing(commands.Start)
    for slot in range(3):
        bench.kill(slot)
    bench.wait(130)
    assert bench.times(commands.Announce) == [105, 165, 225]
    assert all("3 of 4 instances are down" in a.message for a in bench.all(commands.Announce))
    bench.fails = lambda command: False
    bench.wait(200)
    assert [a.level for a in bench.all(commands.Announce)] == ["warning"] * 3 + ["info"]


def test_min_ready_gives_up_only_after_an_unbroken_grace_time():
    bench = Bench(size=2, min_ready=2)
    bench.fails = failing(commands.Start)
    bench.kill(0)
    bench.wait(40)
    bench.fails = lambda command: False
    bench.wait(40)
    bench.fails = failing(commands.Start)
    bench.kill(0)
    bench.wait(59)
    assert bench.machine.ended is None
    bench.wait(2)
    assert "min_ready=2" in bench.machine.ended


def test_an_instance_that_its_holder_calls_worn_is_replaced_and_has_not_failed():
    bench = Bench(size=1)
    bench.send(events.Released(bench.lease(), "worn"))
    assert (bench.machine.slots[0].restarts["recycled"], bench.machine.last_failure) == (1, None)


def test_recycling_waits_for_the_episode_and_takes_one_slot_at_a_time():
    bench = Bench(size=2, recycle=RecycleLimits(age=10))
    first, second = bench.lease(), bench.lease()
    bench.wait(100)
    assert not bench.all(commands.Revoke)
    bench.fails = failing(commands.Probe)  # a slow boot
    for ticket in (first, second):
        bench.send(events.EpisodeEnded(ticket, worked=True))
    assert [bench.machine.may_keep(ticket) for ticket in (first, second)] == [False, True]
    bench.send(events.Released(first, "worked"))
    bench.send(events.EpisodeEnded(second, worked=True))
    assert bench.machine.may_keep(second)
    bench.fails = lambda command: False
    bench.wait(1)
    bench.send(events.EpisodeEnded(second, worked=True))
    assert not bench.machine.may_keep(second)
    assert len(bench.all(commands.Stop)) == 1


def test_too_low_a_memory_limit_still_lets_holders_in():
    bench = Bench(size=1, recycle=RecycleLimits(memory=1))
    bench.fails = failing(commands.Probe)
    bench.kill(0)
    bench.lease()
    bench.send(events.Measured(0, 2, 10**9))
    bench.fails = lambda command: False
    bench.wait(1)
    assert [grant.generation for grant in bench.all(commands.Grant)] == [2]


def test_a_holder_that_wakes_in_time_keeps_its_lease():
    bench = Bench()
    bench.lease()
    for silent in (True, False, True):
        bench.send(events.HolderSeen(1, silent))
        bench.wait(9)
    assert not bench.all(commands.Revoke)
    bench.wait(2)
    assert bench.slots[0].restarts["holder_silent"] == 1


def test_cancelled_timers_do_not_pile_up():
    bench = Bench(size=1)
    for _ in range(2000):
        bench.send(events.Released(bench.lease(timeout=600), "worked"))
    assert len(bench.machine._agenda._heap) < 100


def test_a_crash_loop_counts_as_down():
    bench = Bench(size=2, min_ready=2)
    for _ in range(200):
        if bench.slots[0].state == "ready":
            bench.wait(0.2)
            bench.kill(0)
        bench.wait(0.5)
    assert "degraded" in bench.all(commands.Announce)[0].message
    assert "min_ready=2" in bench.machine.ended


def test_a_pool_that_closes_with_a_slot_down_is_not_said_to_be_whole():
    bench = Bench(size=2)
    bench.fails = failing(commands.Probe)
    bench.kill(0)
    bench.wait(7)
    bench.send(events.Closed())
    bench.wait(7)
    assert "degraded" in bench.all(commands.Announce)[-1].message


def test_a_long_wait_is_explained_while_it_lasts():
    bench = Bench(size=1)
    bench.lease(holder=1)
    bench.lease(holder=2, timeout=100)
    bench.wait(1000)
    assert bench.times(commands.Announce) == [15, 75]
    assert "Slot 0 is held by holder 1" in bench.all(commands.Announce)[0].message


def granted(bench):
    return [grant.ticket for grant in bench.all(commands.Grant)]


def test_the_retry_budget_delays_retries_and_never_fails_one():
    bench, retry = Bench(size=2, capacity=10), Preference(avoid=((0, 1),))
    retries = [bench.lease(timeout=600, preference=retry) for _ in range(8)]
    plain = bench.lease()
    assert granted(bench) == [*retries[:4], plain]
    bench.send(events.Released(retries[0], "worked"))
    assert granted(bench)[-1] == retries[4]
    bench.wait(5)
    assert granted(bench)[-3:] == retries[5:]
    assert {grant.slot for grant in bench.all(commands.Grant) if grant.ticket in retries} == {1}


def test_calls_on_their_last_chance_do_not_share_an_instance():
    bench, last = Bench(size=2, capacity=10), Preference(avoid=((0, 0), (1, 0)))
    tickets = [bench.lease(timeout=600, preference=last) for _ in range(3)]
    bench.wait(29)
    assert [grant.slot for grant in bench.all(commands.Grant)] == [0, 1]
    bench.wait(2)
    assert granted(bench) == tickets


def test_one_failure_that_many_shared_leases_report_restarts_nothing():
    bench = Bench(size=1, capacity=4)
    for ticket in [bench.lease() for _ in range(4)]:
        bench.send(events.Released(ticket, "suspect"))
    assert bench.slots[0].generation == 1
    bench.send(events.Released(bench.lease(), "suspect"))
    assert bench.slots[0].generation == 2


def test_a_lease_on_offer_is_reclaimed_once_for_each_waiter_and_oldest_first():
    bench = Bench(size=3)
    first, second, third = (bench.lease(holder) for holder in (1, 2, 3))
    for ticket in (third, second, first):
        bench.send(events.Offered(ticket, is_offered=True))
    bench.send(events.Offered(third, is_offered=False))
    assert not bench.all(commands.Reclaim)
    waiter = bench.lease(4)
    bench.wait(1)
    assert bench.all(commands.Reclaim) == [commands.Reclaim(second)]
    bench.send(events.Released(second, "worked"))
    assert bench.all(commands.Grant)[-1].ticket == waiter
    assert len(bench.all(commands.Reclaim)) == 1


def test_a_request_gets_an_instance_on_its_own_node():
    bench = Bench(size=2)
    bench.slots[0].node, bench.slots[1].node = "far", "near"
    bench.send(events.Requested(Ticket(1, 0), "holder", 5, None, node="near"))
    assert bench.all(commands.Grant)[0].slot == 1


def test_a_shared_instance_is_drained_only_if_its_holders_have_somewhere_to_go():
    for size, has_obstacle in ((1, True), (2, False)):
        bench = Bench(size=size, capacity=3)
        for holder in range(3):
            bench.lease(holder, preference=Preference(prefer=(0, 1)))
        assert bool(bench.machine.obstacle_to_draining(0, callers=[])) == has_obstacle
        assert bench.machine.obstacle_to_draining(0, callers=[1, 2]) is None


def test_the_summary_names_only_the_first_holders():
    bench = Bench(size=1, capacity=100)
    for holder in range(100):
        bench.lease(holder)
    summary = bench.machine.summary()
    assert f"There are {100 - summary.count('is held by')} more leases." in summary


def test_an_instance_that_has_answered_since_is_given_another_chance():
    for vouches, restarts in ((True, 0), (False, 1)):
        bench = Bench(size=1)
        bench.send(events.Released(gone := bench.lease(), "suspect"))
        ticket = bench.lease()
        bench.send(events.Vouched(ticket if vouches else gone))
        bench.send(events.Released(ticket, "suspect"))
        assert bench.slots[0].restarts["faulted"] == restarts


def test_a_measure_of_an_earlier_instance_is_ignored():
    bench = Bench(size=1)
    bench.kill(0)
    bench.send(events.Measured(0, 1, 10**9))
    assert bench.slots[0].memory == 0


def test_an_episode_that_did_not_work_clears_no_doubt():
    bench = Bench(size=1)
    bench.send(events.Released(bench.lease(), "suspect"))
    bench.send(events.EpisodeEnded(bench.lease(), worked=False))
    assert bench.slots[0].doubted


def test_a_holder_that_may_still_be_running_costs_its_instance():
    for is_unsure in (False, True):
        bench = Bench(size=1)
        bench.lease(holder=7)
        bench.send(events.HolderDied(7, is_unsure))
        assert bench.slots[0].generation == 1 + is_unsure


def test_a_request_that_comes_twice_is_served_once():
    bench = Bench(size=2)
    bench.send(events.Requested(bench.lease(), "again", 5, None))
    assert len(bench.all(commands.Grant)) == 1


def test_a_closed_pool_refuses_everybody_and_takes_no_orders():
    bench = Bench(size=1)
    bench.lease()
    waiting = bench.lease()
    for event in (events.Closed(), events.Closed(), events.Ordered(0, drained=False, force=True)):
        bench.send(event)
    late = bench.lease()
    assert [refusal.ticket for refusal in bench.all(commands.Refuse)] == [waiting, late]
    assert (len(bench.all(commands.Start)), bench.slots[0].state) == (1, "stopped")


def test_an_attached_server_that_refuses_a_probe_is_given_up_at_once():
    bench = Bench(size=1, attached=True)
    bench.fails = failing(commands.Probe, result=None)
    bench.wait(2.5)
    bench.send(events.Failed(0, bench.slots[0].pending.number, "refused", refused=True))
    assert sum(bench.slots[0].restarts.values()) == 1


def test_an_attached_pool_that_has_never_worked_gives_up_only_if_all_of_it_is_set_up_wrongly():
    bench = Bench(failing(commands.Probe, result=None), size=2, attached=True)
    for slot in bench.slots:
        assert bench.machine.ended is None
        number = slot.pending.number
        bench.send(events.Failed(slot.index, number, "old", final=True, misconfigured=True))
    assert "no instance has ever started" in bench.machine.ended


def test_a_recovery_is_timed_from_the_first_of_two_doubts():
    bench = Bench(size=1, capacity=3)
    first, second, third = (bench.lease() for _ in range(3))
    bench.fails = failing(commands.Probe, result=None)
    bench.send(events.Released(first, "suspect"))
    bench.wait(1)
    bench.send(events.Vouched(second))
    bench.fails = lambda command: False
    bench.send(events.Released(third, "suspect"))
    assert bench.all(commands.NoteRecovery) == [commands.NoteRecovery(1.0)]


def test_min_ready_needs_enough_instances_back_and_waits_for_one_on_probation():
    bench = Bench(size=3, min_ready=3, min_ready_grace=10, max_backoff=0.5)
    bench.fails = failing(commands.Start, slots=[0])
    for slot in (0, 1):
        bench.kill(slot)
    bench.wait(8)
    bench.fails = lambda command: False
    bench.wait(7)  # past the grace time, slot 0 is up, but has not yet lasted
    assert bench.machine.ended is None
    bench.fails = failing(commands.Start)
    bench.kill(0)
    bench.wait(2)
    assert "min_ready=3" in bench.machine.ended


def test_a_busy_instance_rests_as_long_as_it_asks_and_no_longer_for_its_other_calls():
    bench = Bench(size=1, capacity=2)
    first, second = bench.lease(), bench.lease()
    for ticket, rest in ((first, 3), (second, None)):
        bench.send(events.Released(ticket, "unused"))
        bench.send(events.Accused((0, 1), "busy", rest=rest))
    bench.lease()
    bench.wait(4)
    assert (bench.times(commands.Grant), bench.slots[0].busy_replies) == ([0, 0, 3], 1)
    assert bench.slots[0].state_seconds(bench.now)["ready"] == 4
