"""Outliers, trials, busy instances and updates, on a fake clock."""

import itertools

import pytest

from envpool_mgr._core import commands, events
from envpool_mgr._core.events import Accused, Preference
from envpool_mgr._core.experiment import Finding, verdict
from tests.core.bench import Bench, failing


def accuse(bench, slot, charge="outlier", **more):
    bench.send(Accused(bench.slots[slot].instance, charge, **more))


def restarts(bench):
    return [(note.slot, note.reason) for note in bench.all(commands.NoteRestart)]


def test_no_more_than_half_are_withdrawn_and_never_the_last():
    bench = Bench(size=5)
    for slot in range(5):
        accuse(bench, slot)
    assert restarts(bench) == [(0, "faulted"), (1, "faulted")]

    bench = Bench(size=2)
    bench.send(events.Ordered(1, drained=True, force=True))
    accuse(bench, 0)
    assert bench.slots[0].in_service
    assert restarts(bench) == [(1, "requested")]


def test_an_outlier_ends_its_work_first_and_that_work_is_no_trial():
    bench = Bench(capacity=4)
    ticket = bench.lease()
    accuse(bench, 0)
    accuse(bench, 0, "wrong")
    assert (restarts(bench), bench.slots[0].in_service) == ([], False)
    bench.send(events.Released(ticket, "worked"))
    assert (restarts(bench), bench.slots[0].on_trial) == ([(0, "faulted")], True)


def test_it_comes_back_through_one_call_at_a_time():
    bench = Bench(capacity=4)
    accuse(bench, 0)
    tickets = [bench.lease() for _ in range(8)]
    grants = bench.all(commands.Grant)
    assert [(grant.slot, grant.is_trial) for grant in grants] == [(0, True)] + [(1, False)] * 4
    bench.send(events.Released(tickets[0], "worked"))
    assert [(g.slot, g.is_trial) for g in bench.all(commands.Grant)[5:]] == [(0, False)] * 3


def test_a_retry_does_not_wait_beside_a_restarted_server_that_is_on_trial():
    bench = Bench()
    bench.lease(preference=Preference(prefer=bench.slots[1].instance))
    accuse(bench, 0)
    bench.lease(preference=Preference(avoid=((0, 1),)))
    assert [grant.slot for grant in bench.all(commands.Grant)] == [1, 0]


def test_the_pause_grows_with_each_failed_trial_up_to_a_limit():
    bench, pauses = Bench(), []
    for _ in range(12):
        accuse(bench, 0)
        began = bench.now
        while bench.slots[0].state != "ready":
            bench.wait(0.1)
        pauses.append(bench.now - began)
    assert all(before <= after for before, after in itertools.pairwise(pauses[:9]))
    assert pauses[0] == 0
    assert 40 <= pauses[-1] <= 80.1


def test_an_accusation_of_an_instance_that_has_gone_spares_its_successor():
    bench = Bench()
    old = bench.slots[0].instance
    bench.kill(0)
    bench.send(Accused(old, "stale"))
    bench.send(events.Updated(old, 7))
    assert (restarts(bench), bench.slots[0].update) == ([(0, "exited")], 0)


def test_a_second_opinion_waits_its_turn_but_not_for_a_peer_that_stays_down():
    bench = Bench()
    bench.lease(), bench.lease()
    opinion = Preference(avoid=(bench.slots[0].instance,), is_second_opinion=True)
    bench.lease(timeout=600, preference=opinion)
    bench.wait(100)
    assert not bench.all(commands.Refuse)
    bench.fails = failing(commands.Start)
    bench.kill(1)
    bench.wait(10)
    assert [refusal.exhausted for refusal in bench.all(commands.Refuse)] == [True]


def test_late_probes_spare_an_instance_only_while_a_call_waits_on_it():
    bench = Bench(size=1, capacity=2)
    ticket = bench.lease()
    bench.send(events.Awaited(ticket, is_awaited=True))
    bench.fails = failing(commands.Probe, result=None)
    bench.wait(300)
    assert (restarts(bench), bench.slots[0].state) == ([], "suspect")
    assert bench.all(commands.Overdue)[0].ticket == ticket
    bench.send(events.Awaited(ticket, is_awaited=False))
    bench.wait(4)
    assert restarts(bench) == [(0, "unresponsive")]


def test_a_server_that_is_seen_to_answer_stays_in_service_through_late_probes():
    bench = Bench(size=1, capacity=2)
    bench.send(events.Awaited(bench.lease(), is_awaited=True))
    bench.fails = failing(commands.Probe, result=None)
    bench.wait(4)
    assert (bench.slots[0].state, len(bench.all(commands.Overdue))) == ("suspect", 1)
    for _ in range(5):
        accuse(bench, 0, "slow")
        bench.wait(6)
        assert bench.slots[0].in_service
    bench.wait(10)
    assert not bench.slots[0].in_service


CONTROLLED = {"was_alone": True, "worked_before": True}
TWICE, CROWDED = [Finding(name, "cut", was_alone=True) for name in "ab"], Finding("b", "cut")


@pytest.mark.parametrize(
    ("findings", "expected"),
    [
        ([], "try again"),
        ([*TWICE, Finding("c", None)], "instance"),
        ([*TWICE, Finding("c", "cut", **CONTROLLED)], "input"),
        ([*TWICE, Finding("c", "cut", was_alone=True)], "try again"),
        ([*TWICE, Finding("c", "cut", worked_before=True)], "try again"),
        ([*TWICE, Finding("c", "silence", **CONTROLLED)], "try again"),
        ([*TWICE, Finding("a", "cut", **CONTROLLED)], "try again"),
        ([TWICE[0], CROWDED, Finding("c", "cut", **CONTROLLED)], "try again"),
        ([CROWDED, Finding("b", "cut", **CONTROLLED, worked_after=True)], "input"),
        ([Finding("b", "cut", **CONTROLLED, worked_after=True)], "try again"),
        ([CROWDED] * 8, "unknown"),
    ],
)
def test_an_input_is_blamed_only_when_it_fails_again_alone_after_a_control(findings, expected):
    assert verdict(findings) == expected


def test_an_update_of_twelve_minutes_is_no_fault():
    bench = Bench()
    bench.send(events.Updating(0, is_running=True, is_paused=False))
    bench.fails = failing(commands.Probe, result=None)
    bench.wait(12 * 60)
    assert [slot.state for slot in bench.slots] == ["ready"] * 2
    bench.send(events.Updating(0, is_running=False, is_paused=False))
    bench.wait(15)
    assert restarts(bench) == [(0, "unresponsive"), (1, "unresponsive")]


def test_one_that_has_missed_an_update_is_out_until_it_has_caught_up_and_runs_on():
    bench = Bench()
    bench.fails = failing(commands.CatchUp, result=None)
    bench.send(events.Updated(bench.slots[0].instance, 1))
    bench.send(events.Updating(1, is_running=False, is_paused=False))
    bench.wait(12 * 60)
    assert [slot.state for slot in bench.slots] == ["ready", "suspect"]
    bench.send(events.Updated(bench.slots[1].instance, 1))
    bench.send(events.Succeeded(1, bench.slots[1].pending.number))
    assert (bench.slots[1].state, restarts(bench)) == ("ready", [])


def test_a_newcomer_is_prepared_and_caught_up_before_its_whole_probe():
    bench = Bench(size=1, prepares=True)
    bench.send(events.Updated(bench.slots[0].instance, 3))
    bench.send(events.Updating(3, is_running=False, is_paused=False))
    bench.fails = failing(commands.CatchUp, result=None)
    bench.log.clear()
    bench.kill(0)
    bench.wait(12 * 60)
    bench.send(events.Updated(bench.slots[0].instance, 3))
    bench.send(events.Succeeded(0, bench.slots[0].pending.number))
    steps = [type(work).__name__ for work in bench.all(commands.Work)]
    assert steps == ["Kill", "Start", "Knock", "Prepare", "CatchUp", "Probe"]
    assert bench.slots[0].state == "ready"
