"""Who waits, who holds what, and which slot the next lease comes from."""

from __future__ import annotations

from collections import OrderedDict

from envpool_mgr._core.agenda import Agenda
from envpool_mgr._core.commands import Grant, Revoke
from envpool_mgr._core.events import Ticket
from envpool_mgr._core.slot import Slot


class Ledger:
    """Nothing here takes longer in a larger pool or with a longer queue."""

    def __init__(self, capacity: int, agenda: Agenda) -> None:
        self._capacity = capacity
        self._agenda = agenda
        self.waiters: OrderedDict[Ticket, tuple[str, float]] = OrderedDict()
        self.leases: dict[Ticket, Slot] = {}
        self._by_holder: dict[int, dict[Ticket, None]] = {}
        # Slots with room, by their number of leases, each group in the order of arrival.
        self._offers: dict[int, OrderedDict[Slot, None]] = {}
        self._offered_at: dict[Slot, int] = {}

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self.waiters or ticket in self.leases

    def tickets_of(self, holder: int) -> list[Ticket]:
        return list(self._by_holder.get(holder, ()))

    def free_seats(self, without: Slot) -> int:
        """How many more leases the other slots could take, beyond those that are waited for."""
        seats = sum((self._capacity - load) * len(slots) for load, slots in self._offers.items())
        own = self._capacity - self._offered_at.get(without, self._capacity)
        return seats - own - len(self.waiters)

    def enqueue(self, ticket: Ticket, label: str) -> None:
        self.waiters[ticket] = (label, self._agenda.now)
        self._by_holder.setdefault(ticket.holder, {})[ticket] = None

    def remove(self, ticket: Ticket) -> Slot | None:
        """Forgets a waiter or a lease. Returns the slot, if it was a lease."""
        if ticket not in self:
            return None
        tickets = self._by_holder[ticket.holder]
        del tickets[ticket]
        if not tickets:
            del self._by_holder[ticket.holder]
        self._agenda.cancel(ticket)
        self.waiters.pop(ticket, None)
        slot = self.leases.pop(ticket, None)
        if slot is not None:
            del slot.leases[ticket]
            self.review(slot)
        return slot

    def revoke(self, ticket: Ticket, detail: str) -> None:
        self.remove(ticket)
        self._agenda.emit(Revoke(ticket, detail))

    def review(self, slot: Slot) -> None:
        """Offers `slot` or withdraws it, after any change to it."""
        load = len(slot.leases)
        has_room = slot.state == "ready" and not slot.draining and load < self._capacity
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
        """Gives the first waiter the least loaded slot, if there are both."""
        if not (self.waiters and self._offers):
            return None
        slot = next(iter(self._offers[min(self._offers)]))
        ticket, (label, since) = self.waiters.popitem(last=False)
        self._agenda.cancel(ticket)
        self.leases[ticket] = slot
        slot.leases[ticket] = label
        self.review(slot)
        self._agenda.emit(Grant(ticket, slot.index, slot.generation, self._agenda.now - since))
        return slot
