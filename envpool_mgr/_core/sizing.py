"""How many slots the pool uses, and which of them go when it needs fewer."""

from __future__ import annotations

from envpool_mgr._core.agenda import Agenda
from envpool_mgr._core.commands import Announce
from envpool_mgr._core.ledger import Ledger
from envpool_mgr._core.lifecycle import Lifecycle
from envpool_mgr._core.rules import Rules
from envpool_mgr._core.slot import Slot


class Sizing:
    """It grows at once, and shrinks only to the most that it has needed in `idle_seconds`.

    So no pattern of demand makes it stop and start an instance more often than that.
    """

    def __init__(self, rules: Rules, agenda: Agenda, ledger: Ledger, lifecycle: Lifecycle) -> None:
        self._rules, self._agenda = rules, agenda
        self._ledger, self._lifecycle = ledger, lifecycle
        self._least, self.most = rules.size, rules.max_size or rules.size
        # How many slots it needs now, and how many it keeps.
        self._needed = self._kept = rules.size
        # For each number of slots, when the pool last needed so many.
        self._needed_until: dict[int, float] = {}
        # Surplus slots that still have leases.
        self._leaving: dict[Slot, None] = {}
        # A fixed pool that has its size need not be looked at.
        self.is_active = rules.max_size is not None

    def resize(self, size: int) -> None:
        """Sets a fixed pool's size, or the least of one that sizes itself."""
        self._least, self.is_active = size, True
        if self._rules.max_size is None:
            self.most = size
        self._needed = self._kept = self._count_needed()
        # Calls pass their leases on to each other, so none might ever come back unasked.
        self._ledger.service_changed = True

    def shrink(self) -> None:
        """To be called before leases are granted, or a busy pool would have no slot to give up."""
        if self._lifecycle.size > self._kept:
            self._retire(self._lifecycle.size - self._kept)
        if self._leaving:
            for slot in [slot for slot in self._leaving if not slot.leases]:
                del self._leaving[slot]
                self._lifecycle.vacate(slot)

    def grow(self) -> bool:
        """To be called once leases have been granted. Returns whether it has added slots."""
        if self._rules.max_size is not None:
            self._follow_demand()
        else:
            self.is_active = bool(self._leaving) or self._lifecycle.size != self._kept
        if self._lifecycle.size >= self._kept:
            return False
        slots = self._lifecycle.slots
        # Low numbers first, since a slot's number decides its ports and its GPU.
        free = [slot.index for slot in slots if slot.is_surplus and slot not in self._leaving]
        for index in [*(s.index for s in self._leaving), *free, *range(len(slots), self._kept)]:
            if self._lifecycle.size < self._kept:
                self._lifecycle.join(index)
                self._leaving.pop(slots[index], None)
        self._announce("grows")
        return True

    def _count_needed(self) -> int:
        ledger, rules = self._ledger, self._rules
        demand = len(ledger.leases) + len(ledger.waiters)
        needed = -(-demand // rules.capacity) + rules.spares
        if ledger.waiters and needed < self.most:
            needed = max(needed, ledger.most_avoided() + 1)
            # Envs that share an instance which is to be restarted all need another.
            needed += sum(bool(s.draining and s.leases) for s in self._lifecycle.slots)
        if demand:  # a slot may have a bad GPU or a port that is taken, where another would work
            needed += len(self._lifecycle.failing)
        needed = max(needed, self._least, rules.min_ready) + len(self._lifecycle.drained)
        return min(needed, self.most)

    def _follow_demand(self) -> None:
        before, self._needed = self._needed, self._count_needed()
        for number in range(self._needed + 1, before + 1):
            self._needed_until[number] = self._agenda.now
        if self._needed >= self._kept:
            self._kept = self._needed
        elif not self._agenda.is_set("idle"):
            self._agenda.after("idle", self._seconds_to_keep(), self._drop_idle)

    def _seconds_to_keep(self) -> float:
        return self._needed_until[self._kept] + self._rules.idle_seconds - self._agenda.now

    def _drop_idle(self) -> None:
        while self._kept > self._needed and self._seconds_to_keep() <= 0.001:
            self._kept -= 1

    def _retire(self, excess: int) -> None:
        """An instance with several seats may never be idle, so it gets no more leases instead."""
        lifecycle, is_shared = self._lifecycle, self._rules.capacity > 1
        keeps_drained = lifecycle.size <= self.most
        candidates = [
            slot
            for slot in lifecycle.slots
            if (is_shared or not slot.leases)
            and not (slot.is_surplus or (slot.drained and keeps_drained))
        ]
        for slot in sorted(candidates, key=_worth)[:excess]:
            lifecycle.retire(slot)
            self._leaving[slot] = None
        if candidates:
            self._announce("shrinks")

    def _announce(self, verb: str) -> None:
        message = f"Pool {self._rules.name!r} {verb} to size {self._lifecycle.size}."
        self._agenda.emit(Announce("info", message))


def _worth(slot: Slot) -> tuple[int, bool, bool, int]:
    return len(slot.leases), not slot.drained, slot.is_up and not slot.on_trial, -slot.index
