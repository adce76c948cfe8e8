"""Recycling by latency, and slots that join."""

import random

import pytest

from envpool_mgr._core import commands, events
from envpool_mgr._options import RecycleLimits
from tests.core.bench import Bench


def play(seconds, *, size, holders, episodes=200):
    """`seconds(slot, age, episode)` is a step's time. Returns the restarts, and the last times."""
    bench, rng = Bench(size=size, recycle=RecycleLimits(slowdown=2)), random.Random(0)
    tickets, last = [bench.lease(holder) for holder in range(holders)], {}
    for episode in range(episodes):
        for holder, ticket in enumerate(tickets):
            slot = bench.machine.ledger.leases[ticket]
            last[holder] = seconds(slot.index, slot.episodes, episode)
            bench.send(events.EpisodeEnded(ticket, True, last[holder] * rng.uniform(0.8, 1.2)))
            if not bench.machine.may_keep(ticket):
                bench.send(events.Released(ticket, "worked"))
                tickets[holder] = bench.lease(holder)
    return bench.all(commands.NoteRestart), list(last.values())


SHAPES = pytest.mark.parametrize(("size", "holders"), [(1, 1), (2, 1), (4, 4), (17, 16)])


@SHAPES
def test_servers_that_all_leak_are_all_recycled(size, holders):
    restarts, last = play(lambda slot, age, _: 0.1 + 0.004 * age, size=size, holders=holders)
    assert 3 * holders <= len(restarts) <= 8 * holders
    assert max(last) < 0.33
    assert all("ms for a step, against" in each.detail for each in restarts)


@SHAPES
def test_a_cause_that_no_restart_cures_costs_one(size, holders):
    restarts, _ = play(lambda slot, age, at: 0.1 if at < 50 else 0.3, size=size, holders=holders)
    assert len(restarts) == 1


def test_only_the_one_that_leaks_is_recycled_also_on_a_machine_that_has_become_busy():
    def seconds(slot, age, episode):
        return (0.1 + 0.004 * age * (slot == 2 and episode > 60)) * (1 if episode < 20 else 3)

    restarts, _ = play(seconds, size=4, holders=4)
    assert {each.slot for each in restarts[1:]} == {2}


def test_a_slow_first_or_single_episode_counts_for_nothing():
    def seconds(slot, age, episode):
        return 5 if age % 7 == 0 else 0.1 * (slot + 1)

    assert play(seconds, size=4, holders=4)[0] == []


def test_a_trial_whose_successor_is_never_used_does_not_block_the_others():
    bench = Bench(size=2, recycle=RecycleLimits(slowdown=2))
    first, second = bench.lease(), bench.lease()
    for seconds in [0.1] * 5 + [0.3] * 5:
        for ticket in (first, second):
            bench.send(events.EpisodeEnded(ticket, True, seconds))
    bench.send(events.Released(first, "worked"))
    assert bench.machine.may_keep(second)
    for _ in range(40):
        bench.send(events.EpisodeEnded(second, True, 0.3))
    assert not bench.machine.may_keep(second)


def test_a_server_joins_in_a_new_slot_or_a_drained_one_unless_the_pool_is_closed():
    bench = Bench(size=1, attached=True)
    bench.send(events.Ordered(0, drained=True, force=False))
    tickets = [bench.lease(), bench.lease()]
    for slot in (1, 0):
        bench.send(events.Joined(slot))
    assert [bench.machine.ledger.leases[ticket].index for ticket in tickets] == [1, 0]
    bench.send(events.Closed())
    bench.send(events.Joined(2))
    assert len(bench.slots) == 2
