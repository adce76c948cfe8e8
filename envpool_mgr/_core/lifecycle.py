"""Takes each slot from start to ready, and through failures back to ready.

Each command has a number, and only the answer to a slot's latest command counts. Otherwise a late
answer could start a server twice. For the same reason, a slot starts again only after its stop has
succeeded.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import deque
from collections.abc import Callable

from envpool_mgr._core import commands
from envpool_mgr._core.agenda import Agenda
from envpool_mgr._core.commands import (
    PLANNED,
    CatchUp,
    Kill,
    Knock,
    Prepare,
    Probe,
    Reason,
    Start,
    Stop,
    Work,
)
from envpool_mgr._core.events import Exited, Failed, Measured, Succeeded, Updated, Updating
from envpool_mgr._core.ledger import Ledger
from envpool_mgr._core.rules import (
    FIRST_REST,
    HOPELESS_STARTS,
    LONGEST_OWN_REST,
    LONGEST_REST,
    STABLE_SECONDS,
    TRIAL_BACKOFFS,
    Rules,
)
from envpool_mgr._core.shortage import Shortage
from envpool_mgr._core.slot import TRANSITIONS, Slot, State
from envpool_mgr._core.slowdown import Slowdown

_EMPTY: tuple[State, ...] = ("queued", "backoff", "stopped")


class Lifecycle:
    """Each slot has one timer for its next move, and one for the deadline of its start."""

    def __init__(
        self,
        rules: Rules,
        agenda: Agenda,
        slots: list[Slot],
        ledger: Ledger,
        rng: random.Random,
        give_up: Callable[[str], None],
    ) -> None:
        self._rules = rules
        self._agenda = agenda
        self._ledger = ledger
        self._rng = rng
        self._give_up = give_up
        self._shortage = Shortage(rules, agenda, slots, give_up)
        self.slowdown = Slowdown(rules.recycle.slowdown or math.inf)
        self._numbers = itertools.count(1)
        self.slots = slots
        # How many slots are not surplus, and which of them are drained, or fail again and again.
        self.size = len(slots)
        self.drained: set[Slot] = set()
        self.failing: set[Slot] = set()
        self.last_failure: str | None = None
        self.last_log_tail = ""
        self.updates = Updating(0, is_running=False, is_paused=False)
        self._queued = deque(self.slots)
        self._starting: set[Slot] = set()
        self._recycling: set[Slot] = set()
        self._has_worked = False
        self._told_of_crowding = False
        self._ending = False

    def start_queued(self) -> None:
        # Waiting for somebody else's server costs nothing, and must not hold up the others.
        most = len(self.slots) if self._rules.attached else self._rules.max_starting
        while self._queued and len(self._starting) < most:
            slot = self._queued.popleft()
            slot.generation += 1
            slot.launched_at = self._agenda.now
            slot.last_miss, slot.doubted, slot.episodes, slot.memory = "", False, 0, 0
            slot.has_stayers, slot.resting, slot.busy_replies = False, False, 0
            slot.is_prepared, slot.update = False, None
            self.slowdown.forget(slot.index)
            if self._rules.recycle:  # the same in every run, since a new instance shows in results
                rng = random.Random(f"{slot.index} {slot.generation}")
                slot.limits = self._rules.recycle.staggered(rng)
            self._enter(slot, "starting")
            self._set_start_deadline(slot)
            self._issue(slot, Start)

    def answered(self, event: Succeeded | Failed) -> None:
        slot = self.slots[event.slot]
        work = slot.pending
        if work is None or work.number != event.number:
            return
        self._drop_pending(slot)
        if isinstance(event, Succeeded):
            slot.node = event.node
            self._succeeded(slot, work)
        elif isinstance(work, Stop | Kill):
            # It may still be alive, so the slot stays taken until a kill works.
            self._record_failure(slot, f"could not be stopped: {event.detail}")
            self._later(slot, self._rules.probe_interval, lambda: self._issue(slot, Kill))
        elif isinstance(work, Prepare):
            self.restart(slot, "start_failed", f"failed its prepare hook: {event.detail}")
        elif isinstance(work, CatchUp):
            self.restart(slot, "start_failed", f"could not catch up: {event.detail}")
        elif isinstance(work, Start) or (event.final and slot.state == "starting"):
            slot.misconfigured = event.misconfigured
            self.restart(slot, "start_failed", f"could not start: {event.detail}")
        else:
            self._missed(slot, event)

    def exited(self, event: Exited) -> None:
        slot = self.slots[event.slot]
        if event.generation != slot.generation:
            return
        if slot.state == "starting":
            hint = " (a server must stay in the foreground)" if event.clean else ""
            self.restart(slot, "start_failed", event.detail + hint, event.log_tail)
        elif slot.state in ("ready", "suspect"):
            # A single-use server leaves with its client, often before the lease is back.
            has_served = event.clean and bool(slot.leases)
            used = self._rules.single_use and has_served
            if has_served:  # a server that leaves after each episode is in no crash loop
                slot.failures = 0
            self.restart(slot, "used" if used else "exited", event.detail, event.log_tail)

    def updating(self, event: Updating) -> None:
        """An instance that has missed an update is out until it has caught up, but runs on."""
        self.updates = event
        for slot in self.slots:
            if slot.state == "ready" and self._is_behind(slot):
                self._enter(slot, "suspect")
                self._admit(slot, has_passed=False)

    def updated(self, event: Updated) -> None:
        if (slot := self.slots[event.instance[0]]).runs(event.instance):
            slot.update = event.number

    def measured(self, event: Measured) -> None:
        if (slot := self.slots[event.slot]).generation == event.generation:
            slot.memory = event.memory

    def usage_changed(self, slot: Slot) -> None:
        """Probes a ready instance unless one holder has it alone, whose ticks are the check."""
        if slot.state != "ready":
            return
        if slot.leases and self._rules.capacity == 1:
            self._drop_pending(slot)
        elif not self._agenda.is_set(("move", slot.index)):
            self._probe_in(slot, self._rules.probe_interval)

    def doubt(self, slot: Slot) -> None:
        """Withdraws an instance until it passes a probe. One miss condemns it."""
        slot.misses_left = 1
        if slot.failed_at is None:
            slot.failed_at = self._agenda.now
        self._enter(slot, "suspect")
        self._probe(slot)

    def excuse_late_probes(self, slot: Slot) -> None:
        """A busy server may put its probe behind its work. That must not hold up further calls."""
        rules = self._rules
        slot.excused_until = self._agenda.now + 2 * (rules.probe_interval + rules.probe_timeout)
        if slot.state == "suspect" and not (
            slot.doubted or isinstance(slot.pending, Prepare | CatchUp)
        ):
            self._admit(slot, has_passed=True)

    def may_have_restarted(self, slot: Slot, *, is_likely: bool) -> None:
        """An attached server in doubt may have been restarted without our seeing it.

        To catch up can take minutes, so a server that has merely been slow is spared that.
        """
        if self._rules.attached:
            slot.is_prepared = False
            slot.update = None if is_likely else slot.update

    def has_peers(self, slot: Slot) -> bool:
        return any(other.is_up and not other.on_trial for other in self.slots if other is not slot)

    def drain(self, slot: Slot, reason: Reason, detail: str) -> None:
        """Restarts an instance once its leases are back."""
        slot.draining, slot.drain_reason = detail, reason
        for ticket in slot.leases:
            self._agenda.emit(commands.Reclaim(ticket))
        self._drain_on(slot)

    def rest(self, slot: Slot, asked: float | None) -> None:
        """Withdraws a busy instance for a while."""
        if asked is None:
            if slot.resting:
                return
            doubled = min(FIRST_REST * 2 ** min(slot.busy_replies, 30), LONGEST_OWN_REST)
            asked = doubled * self._rng.uniform(0.5, 1.0)
        slot.busy_replies += 1
        until = self._agenda.now + min(asked, LONGEST_REST)
        slot.rests_until = max(until, slot.rests_until) if slot.resting else until

        def wake() -> None:
            slot.resting = False
            self._ledger.review(slot)

        slot.resting = True
        self._ledger.review(slot)
        self._agenda.after(("rest", slot.index), slot.rests_until - self._agenda.now, wake)

    def recycle_if_due(self, slot: Slot) -> None:
        """To be called between episodes. At most a quarter of the pool is away for this."""
        if not slot.draining and len(self._recycling) < max(1, self.size // 4):
            age = self._agenda.now - slot.launched_at
            due = slot.limits.reached(slot.episodes, age, slot.memory)
            due = due or self.slowdown.due(slot.index)
            slot.draining = due if due and self._can_drain(slot) else None
        if slot.draining:
            self._recycling.add(slot)
            self._drain_on(slot)

    def join(self, index: int) -> None:
        if index == len(self.slots):
            self.slots.append(Slot(index, self._agenda.now, "stopped", is_surplus=True))
        slot = self.slots[index]
        if slot.is_surplus:
            self.size += 1
            slot.is_surplus = False
            if slot.leases:  # it has not stopped yet, and need not
                self._ledger.review(slot)
                return
        slot.on_trial = slot.is_outlier = slot.misconfigured = False
        slot.last_reason = slot.failed_at = None
        self.order(slot, drained=False, force=False)

    def retire(self, slot: Slot) -> None:
        """Takes a slot out of the pool's size. `vacate` it once its leases are back."""
        self.size -= 1
        slot.is_surplus, slot.drained = True, False
        self.drained.discard(slot)
        self.failing.discard(slot)
        self._ledger.review(slot)

    def vacate(self, slot: Slot) -> None:
        slot.on_trial = slot.is_outlier = False
        if slot.state in _EMPTY:
            self._settle_empty(slot)
        elif slot.state != "stopping":
            self._stop(slot, Stop if slot.state == "ready" else Kill, "the pool has shrunk")

    def order(self, slot: Slot, *, drained: bool, force: bool) -> None:
        slot.drained, slot.failures = drained, 0
        self.drained = self.drained | {slot} if drained else self.drained - {slot}
        detail = f"was {'drained' if drained else 'restarted'} on request"
        if slot.state in _EMPTY:
            self._settle_empty(slot)
        elif slot.leases and not force:
            self.drain(slot, "requested", detail)
        elif slot.state != "stopping":
            self.restart(slot, "requested", detail)

    def restart(self, slot: Slot, reason: Reason, detail: str, log_tail: str = "") -> None:
        witnessed = bool(slot.leases) or (slot.doubted and slot.state == "suspect")
        note = commands.NoteRestart(
            slot.index, slot.generation, reason, detail, witnessed or reason == "faulted"
        )
        self._agenda.emit(note)
        slot.restarts[reason] += 1
        slot.last_reason = reason
        if reason in PLANNED:
            slot.failures = 0
        else:
            lived = self._agenda.now - slot.launched_at
            # One whose work hangs can live long on its time-outs alone.
            stable = reason not in ("start_failed", "faulted") and lived >= STABLE_SECONDS
            slot.failures = 1 if stable else slot.failures + 1
            self._went_down(slot, detail, log_tail)
        self._stop(
            slot,
            Stop if reason in ("recycled", "requested") else Kill,
            f"slot {slot.index} {detail}",
        )
        if self._is_hopeless(slot):
            self._give_up("no instance has ever started")

    def stop_all(self, detail: str) -> None:
        self._ending = True
        self._queued.clear()
        self._shortage.silence()
        for slot in self.slots:
            if slot.state in ("queued", "backoff"):
                self._drop_pending(slot)
                self._enter(slot, "stopped")
            elif slot.state not in ("stopping", "stopped"):
                self._stop(slot, Stop if slot.state == "ready" else Kill, detail)

    def _settle_empty(self, slot: Slot) -> None:
        if slot.state == "queued":
            self._queued.remove(slot)
        self._drop_pending(slot)
        self._stopped(slot)

    def _drain_on(self, slot: Slot) -> None:
        self._ledger.review(slot)
        if slot.draining and not slot.leases:
            self.restart(slot, slot.drain_reason, slot.draining)

    def _can_drain(self, slot: Slot) -> bool:
        # Envs that share an instance often share a thread. If the first to leave had to wait for
        # a seat, the others would never come to their turn.
        movers = len(slot.leases) if slot.has_stayers else 0
        if movers <= 1 or self._ledger.free_seats(without=slot) >= movers:
            return True
        if not self._told_of_crowding:
            self._told_of_crowding = True
            message = (
                f"Pool {self._rules.name!r} cannot recycle slot {slot.index}: its {movers} holders "
                "have nowhere to go. Add a spare instance."
            )
            self._agenda.emit(commands.Announce("warning", message))
        return False

    def _succeeded(self, slot: Slot, work: Work) -> None:
        if isinstance(work, Stop | Kill):
            self._stopped(slot)
        elif isinstance(work, Start):
            if self._rules.attached:  # it may come at any time, so we go on looking
                self._agenda.cancel(("start", slot.index))
            self._probe(slot)
        elif isinstance(work, Prepare):
            slot.is_prepared = True
            self._admit(slot, has_passed=False)
        else:
            self._admit(slot, has_passed=type(work) is Probe)

    def _admit(self, slot: Slot, *, has_passed: bool) -> None:
        """Takes the next step from a server that answers to one that may serve."""
        if self._needs_preparing(slot):
            self._set_start_deadline(slot)
            self._issue(slot, Prepare)
        elif self._is_behind(slot):
            self._agenda.cancel(("start", slot.index))
            self._issue(slot, CatchUp)
        elif has_passed or self._is_held:
            self._healthy(slot)
        else:  # its probe may ask for what it has just been given
            self._set_start_deadline(slot)
            self._probe(slot)

    def _needs_preparing(self, slot: Slot) -> bool:
        return self._rules.prepares and not slot.is_prepared

    def _is_behind(self, slot: Slot) -> bool:
        updates = self.updates
        return bool(updates.latest or updates.is_running) and slot.update != updates.latest

    @property
    def _is_held(self) -> bool:
        """The trainer has paused the instances or is updating them, so they may well be silent."""
        return self.updates.is_running or self.updates.is_paused

    def _healthy(self, slot: Slot) -> None:
        self._has_worked = True
        self.failing.discard(slot)
        self._agenda.cancel(("start", slot.index))
        if slot.state == "starting":
            self._recycling.discard(slot)
        if slot.failed_at is not None:
            self._agenda.emit(commands.NoteRecovery(self._agenda.now - slot.failed_at))
            slot.failed_at = None
        slot.misses_left, slot.update = self._rules.probe_misses, self.updates.latest
        self._shortage.came_up(slot)
        self._enter(slot, "ready")
        self.usage_changed(slot)
        if (
            slot.draining
            or slot.episodes
            or self._agenda.now - slot.since >= self._rules.probe_interval
        ):
            # Never straight after a start: too low a limit would keep it from every holder.
            self.recycle_if_due(slot)

    def _missed(self, slot: Slot, miss: Failed) -> None:
        slot.last_miss = detail = miss.detail
        if slot.state == "starting":
            if self._rules.attached:
                self._went_down(slot, f"does not answer: {detail}")
            waited = self._agenda.now - slot.launched_at
            self._probe_in(slot, min(max(waited / 10, 0.02), self._rules.probe_interval))
            return
        if self._is_held and not miss.refused:
            self._probe_in(slot, self._rules.probe_interval)
            return
        for ticket in slot.awaited if miss.late else ():  # their holders look whether it is busy
            self._agenda.emit(commands.Overdue(ticket))
        if miss.late and self._agenda.now < slot.excused_until:
            self._admit(slot, has_passed=True)
            return
        # A refusal is how the exit of somebody else's server shows.
        slot.misses_left = 0 if miss.refused and self._rules.attached else slot.misses_left - 1
        if slot.misses_left <= 0 and not (miss.late and slot.awaited):  # or their time-outs tell
            self.restart(slot, "unresponsive", f"failed its probe: {detail}")
            return
        if slot.state == "ready" or not miss.late:
            self.may_have_restarted(slot, is_likely=not miss.late)
        self._enter(slot, "suspect")
        self._probe_in(slot, self._rules.probe_interval)

    def _went_down(self, slot: Slot, detail: str, log_tail: str = "") -> None:
        self._record_failure(slot, detail, log_tail)
        if slot.failed_at is None and slot.state != "starting":
            slot.failed_at = self._agenda.now
        self._recycling.discard(slot)
        self._shortage.went_down(slot)

    def _record_failure(self, slot: Slot, detail: str, log_tail: str = "") -> None:
        slot.last_failure = detail
        self.last_failure, self.last_log_tail = f"slot {slot.index} {detail}", log_tail

    def _is_hopeless(self, slot: Slot) -> bool:
        if self._has_worked:
            return False
        if self._rules.attached:
            return all(other.misconfigured for other in self.slots)
        tried_enough = slot.misconfigured or slot.failures >= HOPELESS_STARTS
        return tried_enough and all(other.failures or other.is_surplus for other in self.slots)

    def _stop(self, slot: Slot, how: type[Work], detail: str) -> None:
        self._agenda.cancel(("start", slot.index))
        slot.draining, slot.drain_reason = None, "recycled"
        self._enter(slot, "stopping")
        for ticket in list(slot.leases):
            self._ledger.revoke(ticket, detail)
        self._issue(slot, how)

    def _stopped(self, slot: Slot) -> None:
        failures = max(slot.failures, slot.withdrawals * slot.is_outlier)
        if self._rules.attached and slot.last_reason == "faulted":
            failures += 4  # nothing has been mended, and its probe would let it straight back in
        if self._ending or slot.drained or slot.is_surplus:
            self.failing.discard(slot)
            self._recycling.discard(slot)
            self._shortage.excuse(slot)
            self._enter(slot, "stopped")
        elif failures <= 1:
            self._queue(slot)
        else:
            doubled = self._rules.backoff * 2 ** min(failures - 2, 30)
            backoffs = TRIAL_BACKOFFS if slot.on_trial and self.has_peers(slot) else 1
            delay = min(doubled, backoffs * self._rules.max_backoff) * self._rng.uniform(0.5, 1.0)
            if failures >= HOPELESS_STARTS:
                self.failing.add(slot)
            self._enter(slot, "backoff")
            self._later(slot, delay, lambda: self._queue(slot))

    def _queue(self, slot: Slot) -> None:
        self._enter(slot, "queued")
        self._queued.append(slot)

    def _set_start_deadline(self, slot: Slot) -> None:
        def expired() -> None:
            if isinstance(slot.pending, Prepare):
                why = ": its prepare hook has not returned"
            else:
                why = slot.last_miss and f": {slot.last_miss}"
            limit = f"startup_timeout={self._rules.startup_timeout:g} s"
            self.restart(slot, "start_failed", f"was not ready within {limit}{why}")

        if not self._agenda.is_set(("start", slot.index)):
            self._agenda.after(("start", slot.index), self._rules.startup_timeout, expired)

    def _probe_in(self, slot: Slot, delay: float) -> None:
        self._later(slot, delay, lambda: self._probe(slot))

    def _probe(self, slot: Slot) -> None:
        timeout = self._rules.probe_timeout
        kind = Knock if self._needs_preparing(slot) or self._is_behind(slot) else Probe
        number = self._issue(slot, kind)
        late = Failed(slot.index, number, f"no answer within {timeout:g} s", late=True)
        self._later(slot, timeout, lambda: self.answered(late))

    def _issue(self, slot: Slot, kind: type[Work]) -> int:
        self._drop_pending(slot)
        slot.pending = kind(slot.index, slot.generation, next(self._numbers))
        self._agenda.emit(slot.pending)
        return slot.pending.number

    def _drop_pending(self, slot: Slot) -> None:
        slot.pending = None
        self._agenda.cancel(("move", slot.index))

    def _later(self, slot: Slot, delay: float, move: Callable[[], object]) -> None:
        self._agenda.after(("move", slot.index), delay, move)

    def _enter(self, slot: Slot, state: State) -> None:
        if state != slot.state:
            assert state in TRANSITIONS[slot.state], f"a slot went from {slot.state} to {state}"
            slot.enter(state, self._agenda.now)
        if state == "starting":
            self._starting.add(slot)
        else:
            self._starting.discard(slot)
        self._ledger.review(slot)
