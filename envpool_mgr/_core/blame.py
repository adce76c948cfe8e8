"""What becomes of an instance on which holders have met success or failure."""

from __future__ import annotations

from envpool_mgr._core.agenda import Agenda
from envpool_mgr._core.events import Accused, Released
from envpool_mgr._core.ledger import Ledger
from envpool_mgr._core.lifecycle import Lifecycle
from envpool_mgr._core.rules import OUTLIER_SHARE, STABLE_SECONDS, Rules
from envpool_mgr._core.slot import Slot


class Blame:
    def __init__(self, rules: Rules, agenda: Agenda, ledger: Ledger, lifecycle: Lifecycle) -> None:
        self._rules, self._agenda = rules, agenda
        self._ledger, self._lifecycle = ledger, lifecycle

    def worked(self, slot: Slot) -> None:
        slot.doubted, slot.misses_left = False, self._rules.probe_misses
        if slot.on_trial and not slot.draining:
            slot.on_trial = slot.is_outlier = False
            self._ledger.review(slot)

    def faulted(self, slot: Slot, event: Released) -> None:
        """A lease has come back in doubt, or worse."""
        lifecycle = self._lifecycle
        slot.on_trial |= event.outcome == "unanswered"
        if event.outcome == "broken" or self._rules.single_use:
            lifecycle.restart(slot, "faulted", f"faulted: {event.detail}")
        elif not slot.doubted:
            slot.doubted, slot.witnesses = True, frozenset(slot.leases)
            lifecycle.may_have_restarted(slot, is_likely=event.outcome == "suspect")
            lifecycle.doubt(slot)
        elif event.ticket not in slot.witnesses:
            detail = f"passed its probe but faulted again: {event.detail}"
            lifecycle.restart(slot, "faulted", detail)
        else:
            lifecycle.recycle_if_due(slot)

    def accused(self, slot: Slot, event: Accused) -> None:
        if event.charge == "stale":
            self._lifecycle.restart(slot, "faulted", event.detail)
        elif event.charge == "slow":
            self._lifecycle.excuse_late_probes(slot)
        elif event.charge == "busy":
            self._lifecycle.rest(slot, event.rest)
        elif event.charge == "outlier" and self._may_withdraw(slot):
            self._withdraw(slot, event.detail)
        elif slot.is_up:
            self._lifecycle.doubt(slot)

    def _may_withdraw(self, slot: Slot) -> bool:
        slots = self._lifecycle.slots
        out = sum(other.is_outlier for other in slots if other is not slot)
        has_room = out + 1 <= OUTLIER_SHARE * self._lifecycle.size
        is_free = not slot.draining and slot.state != "starting"
        return has_room and is_free and self._lifecycle.has_peers(slot)

    def _withdraw(self, slot: Slot, detail: str) -> None:
        has_lasted = self._agenda.now - slot.launched_at >= STABLE_SECONDS and not slot.is_outlier
        slot.withdrawals = 1 if has_lasted else slot.withdrawals + 1
        slot.on_trial = slot.is_outlier = True
        self._lifecycle.drain(slot, "faulted", f"fails what its peers answer: {detail}")
