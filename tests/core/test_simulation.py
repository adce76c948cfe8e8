from collections import Counter
from dataclasses import replace

import pytest

from envpool_mgr._core.lifecycle import Lifecycle
from envpool_mgr._core.machine import Machine
from envpool_mgr._core.sizing import Sizing
from envpool_mgr._core.slot import REASONS, TRANSITIONS, Slot
from tests.core.world import World


def simulate(seeds):
    seen = Counter()
    for seed in seeds:
        world = World(seed)
        try:
            world.run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, at {world.now:.2f} s: {error}") from error
        seen += world.seen
    return seen


def test_invariants_hold_under_faults_and_the_pool_recovers(monkeypatch):
    moves, enter = set(), Slot.enter
    monkeypatch.setattr(
        Slot, "enter", lambda slot, to, now: moves.add((slot.state, to)) or enter(slot, to, now)
    )
    seen = simulate(range(1000))
    assert moves == {(state, to) for state, allowed in TRANSITIONS.items() for to in allowed}
    assert set(seen) >= {*REASONS, "Grant", "Refuse", "Revoke", "Prepare", "Announce"}
    assert set(seen) >= {"CatchUp", "Knock", "Overdue"}


def test_it_notices_when_late_replies_are_believed(monkeypatch):
    answered = Lifecycle.answered

    def gullible(self, event):
        pending = self.slots[event.slot].pending
        answered(self, replace(event, number=pending.number) if pending else event)

    monkeypatch.setattr(Lifecycle, "answered", gullible)
    with pytest.raises(AssertionError, match="two live processes|offered unprepared"):  # noqa: RUF043
        simulate(range(1000))


def test_it_notices_when_the_pool_thrashes(monkeypatch):
    monkeypatch.setattr(Sizing, "_seconds_to_keep", lambda self: 0.0)
    with pytest.raises(AssertionError, match="needed a moment ago"):
        simulate(range(1000))


def test_it_notices_when_a_silent_holders_instance_is_not_restarted(monkeypatch):
    def trusting(self, holder, why):
        for ticket in self.ledger.tickets_of(holder):
            if ticket in self.ledger.leases:
                self.ledger.revoke(ticket, "expired")

    monkeypatch.setattr(Machine, "_expire", trusting)
    with pytest.raises(AssertionError, match="shared with a silent holder"):
        simulate(range(1000))
