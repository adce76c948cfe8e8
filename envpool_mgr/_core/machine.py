"""The state machine's face: an event and the time go in, commands come out."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Collection

from envpool_mgr._core import events
from envpool_mgr._core.agenda import Agenda
from envpool_mgr._core.blame import Blame
from envpool_mgr._core.commands import Announce, Command, Refuse, Reshuffle
from envpool_mgr._core.events import Event, InstanceId, Ticket
from envpool_mgr._core.ledger import Ledger
from envpool_mgr._core.lifecycle import Lifecycle
from envpool_mgr._core.rules import LONG_WAIT_SECONDS, OPINION_SECONDS, WARN_EVERY_SECONDS, Rules
from envpool_mgr._core.sizing import Sizing
from envpool_mgr._core.slot import Slot

_HOLDERS_NAMED = 8


class Machine:
    """Events may come late, twice or out of order. Send `Ticked` first, and at `next_due()`."""

    def __init__(self, rules: Rules, now: float, rng: random.Random) -> None:
        self.rules = rules
        self._agenda = Agenda(now)
        self.slots = [Slot(index, now) for index in range(rules.size)]
        self.ledger = Ledger(rules, self.slots, self._agenda)
        self._lifecycle = Lifecycle(
            rules, self._agenda, self.slots, self.ledger, rng, self._give_up
        )
        self._blame = Blame(rules, self._agenda, self.ledger, self._lifecycle)
        self._sizing = Sizing(rules, self._agenda, self.ledger, self._lifecycle)
        # Why no more leases are given, once the pool is closed or has given up.
        self.ended: str | None = None

    @property
    def last_failure(self) -> str | None:
        return self._lifecycle.last_failure

    @property
    def max_size(self) -> int:
        return len(self.slots) if self.rules.attached else self._sizing.most

    def next_due(self) -> float | None:
        return self._agenda.next_due()

    def handle(self, event: Event, now: float) -> list[Command]:
        self._agenda.now = now
        was_crowded = bool(self.ledger.waiters)
        self._apply(event)
        is_sizing = self._sizing.is_active and self.ended is None
        if is_sizing:
            self._sizing.shrink()
        self._start_and_grant()
        if is_sizing and self._sizing.grow():
            self._start_and_grant()
        for ticket in self.ledger.exhausted():
            self._refuse_as_exhausted(ticket)
        self.ledger.reclaim_for_waiters()
        if self.ledger.service_changed or (self.ledger.waiters and not was_crowded):
            self.ledger.service_changed = False
            self._agenda.commands.insert(0, Reshuffle())  # this event's grants are up to date
        if self.ledger.waiters and not self._agenda.is_set("long wait"):
            self._agenda.after("long wait", LONG_WAIT_SECONDS, self._warn_of_wait)
        commands, self._agenda.commands = self._agenda.commands, []
        return commands

    def may_keep(self, ticket: Ticket) -> bool:
        """Whether the holder should run another episode on this lease."""
        slot = self.ledger.leases.get(ticket)
        return slot is not None and not slot.draining

    def obstacle_to_draining(self, index: int, callers: Collection[int]) -> str | None:
        """Why its leases might never all come back. `callers` are holders of brief ones.

        Envs that share an instance often step together. If the first to leave had to wait for a
        seat, the others would never come to the end of their episodes.
        """
        slot = self.slots[index]
        envs = sum(ticket.holder not in callers for ticket in slot.leases)
        can_grow = self._lifecycle.size < self.max_size
        if envs <= 1 or can_grow or self.ledger.free_seats(without=slot) >= envs - 1:
            return None
        return (
            f"The {envs} holders of slot {index} of {self.rules.name!r} have nowhere to go. Force "
            "it, which cuts their episodes, or give the pool a spare."
        )

    def summary(self) -> str:
        """The states of the slots, who holds what, and the last failure."""
        used = [slot for slot in self.slots if slot.leases or not slot.is_surplus]
        states = Counter("leased" if slot.leases else slot.state for slot in used)
        parts = [f"{n} {'in backoff' if s == 'backoff' else s}" for s, n in states.items()]
        lines = [f"({', '.join(parts)}, {len(self.ledger.waiters)} waiting)."]
        for ticket, slot in itertools.islice(self.ledger.leases.items(), _HOLDERS_NAMED):
            lines.append(f"Slot {slot.index} is held by {slot.leases[ticket]}.")
        if len(self.ledger.leases) > _HOLDERS_NAMED:
            lines.append(f"There are {len(self.ledger.leases) - _HOLDERS_NAMED} more leases.")
        if self.rules.max_size == len(used) == states["leased"]:
            lines.append(f"The pool has reached max_size={self.rules.max_size}.")
        booting = next((s for s in self.slots if s.state == "starting" and s.last_miss), None)
        if booting is not None and not self.rules.attached:
            lines.append(f"Slot {booting.index} is not ready yet: {booting.last_miss}.")
        return "\n".join(lines) + self._failure_report()

    def _start_and_grant(self) -> None:
        self._lifecycle.start_queued()
        while (slot := self.ledger.grant_next()) is not None:
            self._lifecycle.usage_changed(slot)

    def _failure_report(self) -> str:
        if self.last_failure is None:
            return ""
        tail = self._lifecycle.last_log_tail
        return f"\nLast failure: {self.last_failure}." + (tail and f" Its log ends:\n{tail}")

    def _apply(self, event: Event) -> None:
        match event:
            case events.Requested():
                self._requested(event)
            case events.Released():
                self._released(event)
            case events.EpisodeEnded(ticket, worked, step_seconds):
                if (slot := self.ledger.leases.get(ticket)) is not None:
                    slot.has_stayers = True
                    if step_seconds:
                        self._lifecycle.slowdown.observe(slot.index, step_seconds)
                    self._count_episode(slot, worked)
                    self._lifecycle.recycle_if_due(slot)
            case events.Vouched(ticket):
                if (slot := self.ledger.leases.get(ticket)) is not None:
                    self.ledger.settle(ticket)
                    self._blame.worked(slot)
            case events.Accused():
                if (slot := self.slots[event.instance[0]]).runs(event.instance):
                    self._blame.accused(slot, event)
            case events.Awaited(ticket, is_awaited):
                if (slot := self.ledger.leases.get(ticket)) is not None:
                    slot.awaited.pop(ticket, None)
                    slot.awaited.update({ticket: None} if is_awaited else {})
            case events.Updating():
                self._lifecycle.updating(event)
            case events.Updated():
                self._lifecycle.updated(event)
            case events.Offered(ticket, is_offered):
                self.ledger.set_offered(ticket, is_offered)
            case events.Succeeded() | events.Failed():
                self._lifecycle.answered(event)
            case events.Ticked():
                self._agenda.run_due()
            case events.Exited():
                self._lifecycle.exited(event)
            case events.Measured():
                self._lifecycle.measured(event)
            case events.HolderSeen(holder, silent):
                self._holder_seen(holder, silent)
            case events.HolderDied(holder, is_unsure):
                if is_unsure:
                    self._expire(holder, "its holder is frozen, or its node is out of reach")
                self._holder_died(holder)
            case events.Ordered(index, drained, force):
                if self.ended is None and not self.slots[index].is_surplus:
                    self._lifecycle.order(self.slots[index], drained=drained, force=force)
            case events.Joined(index):
                if self.ended is None:
                    self._lifecycle.join(index)
            case events.Resized(size):
                self._sizing.resize(size)
            case events.Closed():  # pragma: no branch  (there is no other event)
                self._end(f"Pool {self.rules.name!r} is closed.", "the pool was closed")

    def _requested(self, event: events.Requested) -> None:
        ticket, name = event.ticket, self.rules.name
        if ticket in self.ledger:
            return
        if self.ended is not None:
            self._refuse(ticket, self.ended)
        elif len(self.ledger.waiters) >= self.rules.max_waiters:
            self._refuse(
                ticket, f"Pool {name!r} already has max_waiters={self.rules.max_waiters} waiting."
            )
        else:

            def expired() -> None:
                self.ledger.remove(ticket)
                waited = f"had no free instance after {event.timeout:.3g} s"
                self._refuse(ticket, f"Pool {name!r} {waited} {self.summary()}")

            self.ledger.enqueue(event)
            self._agenda.after(ticket, event.timeout, expired)
            if event.preference is not None and event.preference.is_second_opinion:
                self._await_peer(ticket, event.preference.avoid)

    def _await_peer(self, ticket: Ticket, avoid: Collection[InstanceId]) -> None:
        """It may wait its turn at an instance that is up, but not for one that stays down."""

        def look() -> None:
            if any(slot.in_service and slot.instance not in avoid for slot in self.slots):
                self._await_peer(ticket, avoid)
            else:
                self._refuse_as_exhausted(ticket)

        self._agenda.after(("opinion", ticket), OPINION_SECONDS, look)

    def _refuse_as_exhausted(self, ticket: Ticket) -> None:
        self.ledger.remove(ticket)
        message = f"Pool {self.rules.name!r} has no other instance."
        self._agenda.emit(Refuse(ticket, message, exhausted=True))

    def _warn_of_wait(self) -> None:
        if not self.ledger.waiters:
            return
        label, since = next(iter(self.ledger.waiters.values()))
        waited = self._agenda.now - since
        delay = LONG_WAIT_SECONDS - waited
        if delay <= 0.001:
            delay = WARN_EVERY_SECONDS
            message = f"Pool {self.rules.name!r} has kept {label} waiting for {waited:.0f} s"
            self._agenda.emit(Announce("warning", f"{message} {self.summary()}"))
        self._agenda.after("long wait", delay, self._warn_of_wait)

    def _refuse(self, ticket: Ticket, message: str) -> None:
        self.ledger.remove(ticket)
        self._agenda.emit(Refuse(ticket, message))

    def _released(self, event: events.Released) -> None:
        slot = self.ledger.remove(event.ticket)
        if slot is None:
            return
        if event.outcome in ("suspect", "unanswered", "broken"):
            self._blame.faulted(slot, event)
            return
        if event.outcome in ("worked", "worn"):
            self._count_episode(slot, worked=True)
            if event.outcome == "worn" and self.rules.capacity == 1:
                self._lifecycle.restart(slot, "recycled", "would not survive another reset")
                return
            if self.rules.single_use:
                self._lifecycle.restart(slot, "used", "served its one client")
                return
        self._lifecycle.usage_changed(slot)
        self._lifecycle.recycle_if_due(slot)

    def _count_episode(self, slot: Slot, worked: bool) -> None:
        slot.episodes += 1
        if worked:
            slot.failures = slot.busy_replies = 0
            self._blame.worked(slot)

    def _holder_died(self, holder: int) -> None:
        self._agenda.cancel(("silent", holder))
        for ticket in self.ledger.tickets_of(holder):
            slot = self.ledger.remove(ticket)
            if slot is None:
                continue
            if self.rules.single_use:
                self._lifecycle.restart(slot, "used", "lost its one client")
            elif self.rules.capacity == 1:
                self._lifecycle.may_have_restarted(slot, is_likely=False)
                self._lifecycle.doubt(slot)
            else:
                self._lifecycle.recycle_if_due(slot)

    def _holder_seen(self, holder: int, silent: bool) -> None:
        key = ("silent", holder)
        if not silent:
            self._agenda.cancel(key)
        elif not self._agenda.is_set(key):
            why = f"its holder was silent for lease_timeout={self.rules.lease_timeout:g} s"
            self._agenda.after(key, self.rules.lease_timeout, lambda: self._expire(holder, why))

    def _expire(self, holder: int, why: str) -> None:
        for ticket in self.ledger.tickets_of(holder):
            slot = self.ledger.leases.get(ticket)
            if slot is None:
                self._refuse(ticket, f"Pool {self.rules.name!r} dropped the request: {why}.")
            elif self.rules.capacity == 1:
                # A silent holder may only be paused, so restart before anyone else gets this.
                self._lifecycle.restart(slot, "holder_silent", f"was taken back: {why}")
            else:
                self.ledger.revoke(ticket, f"the lease expired: {why}")
                self._lifecycle.recycle_if_due(slot)

    def _give_up(self, why: str) -> None:
        message = f"Pool {self.rules.name!r} gave up: {why}.{self._failure_report()}"
        self._agenda.emit(Announce("error", message))
        self._end(message, f"the pool gave up: {why}")

    def _end(self, message: str, detail: str) -> None:
        if self.ended is not None:
            return
        self.ended = message
        for ticket in list(self.ledger.waiters):
            self._refuse(ticket, message)
        self._lifecycle.stop_all(detail)
