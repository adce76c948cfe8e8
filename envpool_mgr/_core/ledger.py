"""Who waits, who holds what, and which slot the next lease comes from."""

from __future__ import annotations

import itertools
from collections import OrderedDict

from envpool_mgr._core.agenda import Agenda
from envpool_mgr._core.commands import Grant, Reclaim, Revoke
from envpool_mgr._core.events import Preference, Requested, Ticket
from envpool_mgr._core.rules import (
    LEAST_RETRIES,
    LONGEST_OWN_REST,
    MAX_APART_DELAY,
    MAX_RETRY_DELAY,
    RETRY_SHARE,
    Rules,
)
from envpool_mgr._core.slot import Slot


class Ledger:
    """No request takes longer with a longer queue, and no plain one in a larger pool."""

    def __init__(self, rules: Rules, slots: list[Slot], agenda: Agenda) -> None:
        self._capacity, self._is_attached = rules.capacity, rules.attached
        self._slots = slots
        self._agenda = agenda
        self.waiters: OrderedDict[Ticket, tuple[str, float]] = OrderedDict()
        self.leases: dict[Ticket, Slot] = {}
        self._by_holder: dict[int, dict[Ticket, None]] = {}
        # Slots with room, by their number of leases, each group in the order of arrival.
        self._offers: dict[int, OrderedDict[Slot, None]] = {}
        self._offered_at: dict[Slot, int] = {}
        self._in_service: set[Slot] = set()
        self._on_trial: dict[Slot, None] = {}
        self.service_changed = False
        self._preferences: dict[Ticket, Preference] = {}
        # Waiters with the same preference can be served alike, so only the first is looked at.
        self._queues: dict[Preference | None, OrderedDict[Ticket, int]] = {}
        self._arrivals = itertools.count()
        self._nodes: dict[Ticket, str] = {}
        # Waiting retries that the budget may still hold back, or that must still run apart.
        self._budgeted: set[Ticket] = set()
        self._apart: set[Ticket] = set()
        # Leases that are retries, and the slots of those that are a call's last chance.
        self._retries: set[Ticket] = set()
        self._last_chances: dict[Ticket, Slot] = {}
        # Leases that their holders would give up, oldest first, and those that they were asked to.
        self._offered_leases: dict[Ticket, None] = {}
        self._reclaimed: set[Ticket] = set()

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self.waiters or ticket in self.leases

    def tickets_of(self, holder: int) -> list[Ticket]:
        return list(self._by_holder.get(holder, ()))

    def free_seats(self, without: Slot) -> int:
        """How many more leases the other slots could take, beyond those that are waited for."""
        seats = sum((self._capacity - load) * len(slots) for load, slots in self._offers.items())
        own = self._capacity - self._offered_at.get(without, self._capacity)
        return seats - own - len(self.waiters)

    def enqueue(self, request: Requested) -> None:
        ticket, preference = request.ticket, request.preference
        self.waiters[ticket] = (request.label, self._agenda.now)
        self._by_holder.setdefault(ticket.holder, {})[ticket] = None
        self._queues.setdefault(preference, OrderedDict())[ticket] = next(self._arrivals)
        if request.node is not None:
            self._nodes[ticket] = request.node
        if preference is None:
            return
        self._preferences[ticket] = preference
        # Both rules delay a retry, and lapse long before they could fail it.
        if preference.avoid:
            self._budgeted.add(ticket)
            delay = min(MAX_RETRY_DELAY, request.timeout / 2)
            self._agenda.after(("budget", ticket), delay, lambda: self._budgeted.discard(ticket))
        if len(preference.avoid) > 1:
            self._apart.add(ticket)
            delay = min(MAX_APART_DELAY, request.timeout / 2)
            self._agenda.after(("apart", ticket), delay, lambda: self._apart.discard(ticket))

    def exhausted(self) -> list[Ticket]:
        """The waiters that avoid every instance, when none is about to be replaced."""
        return [
            ticket
            for preference, queue in self._queues.items()
            if preference is not None
            and preference.avoid
            and not all(s.drained or s.is_surplus for s in self._slots)
            and all(
                s.drained or s.is_surplus or (s.state == "ready" and s.instance in preference.avoid)
                for s in self._slots
            )
            for ticket in queue
        ]

    def most_avoided(self) -> int:
        """The most instances that are up and that one waiter cannot use."""
        lists = [preference.avoid for preference in self._queues if preference is not None]
        up = {slot.instance for slot in self._slots if slot.is_up} if any(lists) else set()
        return max((len(up.intersection(avoid)) for avoid in lists), default=0)

    def remove(self, ticket: Ticket) -> Slot | None:
        """Forgets a waiter or a lease. Returns the slot, if it was a lease."""
        if ticket not in self:
            return None
        tickets = self._by_holder[ticket.holder]
        del tickets[ticket]
        if not tickets:
            del self._by_holder[ticket.holder]
        self._stop_waiting(ticket)
        self.settle(ticket)
        self._offered_leases.pop(ticket, None)
        self._reclaimed.discard(ticket)
        slot = self.leases.pop(ticket, None)
        if slot is not None:
            del slot.leases[ticket]
            slot.awaited.pop(ticket, None)
            self.review(slot)
        return slot

    def settle(self, ticket: Ticket) -> None:
        """The lease is no longer a retry, and so holds no other back."""
        self._retries.discard(ticket)
        self._last_chances.pop(ticket, None)

    def set_offered(self, ticket: Ticket, is_offered: bool) -> None:
        self._offered_leases.pop(ticket, None)
        self._reclaimed.discard(ticket)
        if is_offered and ticket in self.leases:
            self._offered_leases[ticket] = None

    def reclaim_for_waiters(self) -> None:
        """Asks for one of the leases on offer for each request that still waits."""
        while self._offered_leases and len(self._reclaimed) < len(self.waiters):
            ticket = next(iter(self._offered_leases))
            del self._offered_leases[ticket]
            self._reclaimed.add(ticket)
            self._agenda.emit(Reclaim(ticket))

    def revoke(self, ticket: Ticket, detail: str) -> None:
        self.remove(ticket)
        self._agenda.emit(Revoke(ticket, detail))

    def review(self, slot: Slot) -> None:
        """Offers `slot` or withdraws it, after any change to it."""
        load = len(slot.leases)
        if slot.in_service != (slot in self._in_service):
            self._in_service ^= {slot}
            self.service_changed = True
        if slot.in_service and slot.on_trial:
            self._on_trial[slot] = None
            self.service_changed |= not load  # or calls would pass their leases on without end
        elif slot in self._on_trial:
            del self._on_trial[slot]
            self.service_changed = True
        has_room = slot.in_service and load < self._capacity
        before = self._offered_at.get(slot)
        if has_room and before == load:
            return
        if before is not None:
            del self._offered_at[slot], self._offers[before][slot]
            if not self._offers[before]:
                del self._offers[before]
        if has_room:
            self._offered_at[slot] = load
            self._offers.setdefault(load, OrderedDict())[slot] = None

    def grant_next(self) -> Slot | None:
        """Gives the first waiter that can be served the least loaded slot that suits it."""
        firsts = [next(iter(queue.items())) for queue in self._queues.values() if self._offers]
        for ticket, _ in sorted(firsts, key=lambda first: first[1]):
            if (slot := self._choose(ticket)) is not None:
                self._grant(ticket, slot)
                return slot
        return None

    def _choose(self, ticket: Ticket) -> Slot | None:
        preference = self._preferences.get(ticket)
        if preference is None and self._holds_trials:
            idle = next((slot for slot in self._on_trial if not slot.leases), None)
            return idle or self._least_loaded(self._in_service - self._on_trial.keys())
        if preference is None:
            offers, node = self._offers[min(self._offers)], self._nodes.get(ticket)
            nearby = (slot for slot in offers if slot.node == node) if node else iter(())
            return next(nearby, None) or next(iter(offers))
        most_retries = max(LEAST_RETRIES, int(RETRY_SHARE * len(self._slots) * self._capacity))
        if ticket in self._budgeted and len(self._retries) >= most_retries:
            return None
        if preference.prefer is not None and preference.prefer not in preference.avoid:
            slot = self._slots[preference.prefer[0]]
            if slot.instance == preference.prefer and self._is_worth_waiting_for(slot):
                return slot if slot in self._offered_at else None
        allowed = {slot for slot in self._in_service if slot.instance not in preference.avoid}
        willing = {slot for slot in allowed if slot.instance not in preference.skip} or allowed
        # One of the calls that have lost two instances may be the cause. Apart, it loses the
        # third alone.
        taken = self._last_chances.values() if ticket in self._apart else ()
        proven = willing - self._on_trial.keys() or willing
        # Rather than wait for leases that may be held for long, it tries a server of our own.
        unused = {slot for slot in willing if not (slot.leases or self._is_attached)}
        return self._least_loaded(proven - set(taken)) or self._least_loaded(unused)

    @property
    def _holds_trials(self) -> bool:
        """If all that serve are on trial, they serve as usual."""
        return 0 < len(self._on_trial) < len(self._in_service)

    def _is_worth_waiting_for(self, slot: Slot) -> bool:
        rests_long = slot.resting and slot.rests_until > self._agenda.now + LONGEST_OWN_REST
        lives = slot.state in ("ready", "suspect") and slot.misses_left > 0
        return lives and not (slot.draining or slot.is_surplus or rests_long)

    def _least_loaded(self, slots: set[Slot]) -> Slot | None:
        offers = (slot for load in sorted(self._offers) for slot in self._offers[load])
        return next((slot for slot in offers if slot in slots), None)

    def _grant(self, ticket: Ticket, slot: Slot) -> None:
        label, since = self.waiters[ticket]
        if (preference := self._preferences.get(ticket)) is not None and preference.avoid:
            self._retries.add(ticket)
            if len(preference.avoid) > 1:
                self._last_chances[ticket] = slot
        is_trial = preference is None and self._holds_trials and slot.on_trial
        self._stop_waiting(ticket)
        self.leases[ticket] = slot
        slot.leases[ticket] = label
        self.review(slot)
        waited = self._agenda.now - since
        self._agenda.emit(Grant(ticket, slot.index, slot.generation, waited, is_trial))

    def _stop_waiting(self, ticket: Ticket) -> None:
        if self.waiters.pop(ticket, None) is None:
            return
        self._nodes.pop(ticket, None)
        self._agenda.cancel(ticket)
        preference = self._preferences.pop(ticket, None)
        del self._queues[preference][ticket]
        if not self._queues[preference]:
            del self._queues[preference]
        if preference is not None:
            for rule in ("budget", "apart", "opinion"):
                self._agenda.cancel((rule, ticket))
            self._budgeted.discard(ticket)
            self._apart.discard(ticket)
