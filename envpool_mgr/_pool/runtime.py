"""Feeds the core with events and carries out its commands, on one event loop."""

from __future__ import annotations

import asyncio
import functools
import itertools
import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from envpool_mgr._backends.base import Backend
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.process import is_frozen
from envpool_mgr._core import commands, events
from envpool_mgr._core.events import Ticket
from envpool_mgr._core.machine import Machine
from envpool_mgr._core.rules import Rules
from envpool_mgr._loop_thread import call_from_thread
from envpool_mgr._observe.counts import Counts, Histogram
from envpool_mgr._observe.log_dir import LogDir
from envpool_mgr._observe.status import PoolStatus, SlotStatus, slot_status
from envpool_mgr._options import MAX_SLOTS
from envpool_mgr._pool import messages
from envpool_mgr._pool.instances import Instances
from envpool_mgr._pool.losses import Losses
from envpool_mgr._pool.notes import Notes
from envpool_mgr._pool.recorder import Recorder
from envpool_mgr._pool.roster import Roster
from envpool_mgr._pool.updater import Updater

logger = logging.getLogger("envpool_mgr.pool")

# How long a dying single-use server gets to be seen dead. A probe could not tell: it has no room
# for a second client.
_EXIT_NOTICE_SECONDS = 0.2


@dataclass
class _Holder:
    send: Callable[[messages.Reply], None]
    pid: int | None = None
    node: str | None = None
    in_flight: int = 0


class Runtime:
    """Every method but `post` runs on `loop`. It knows nothing of how holders are connected."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        backend: Backend,
        rules: Rules,
        log_dir: LogDir,
        *,
        prepare: Callable[[Endpoint], object] | None,
        stop_timeout: float,
        folder: str,
        roster: Roster | None,
    ) -> None:
        self._roster = roster
        self._has_fixed_servers = backend.attached or backend.size is not None
        self._loop = loop
        self._rules = rules
        self._started_at = time.time()
        self._log_dir = log_dir
        self._machine = Machine(rules, loop.time(), random.Random())
        self.instances = Instances(
            backend,
            rules,
            log_dir,
            self.post,
            prepare=prepare,
            stop_timeout=stop_timeout,
            folder=folder,
            endpoints=roster.endpoints if roster else {},
        )
        self._updater = Updater(
            loop, self._machine, self.instances, self._dispatch, self._probe, backend._update_file
        )
        self.instances.is_spared = self._updater.delivery.is_spared
        self._held = messages.Held(0, is_held=False, aborts=False)
        self._holders: dict[int, _Holder] = {}
        self._holder_ids = itertools.count(1)
        self._reusers: set[int] = set()
        self._deal = 0
        # For each slot that is being checked, the callers that came too late for that probe.
        self._checks: dict[int, list[Callable[[bool], None]]] = {}
        self._tick: asyncio.TimerHandle | None = None
        self._counts = Counts()
        self._losses = Losses(loop, self._machine)
        self._acquire_durations = Histogram()
        self._recovery_durations = Histogram()
        self._notes = Notes()
        self.recorder = Recorder(loop, rules, log_dir, self.instances.lives)
        self._on_stopped: Callable[[], None] | None = None
        self.finished = threading.Event()

    def start(self) -> None:
        self._updater.start()
        if self._roster is not None:
            for vacant in self._roster.vacant:
                self._dispatch(events.Ordered(vacant, drained=True, force=False))
            follow = functools.partial(self._follow, self._roster)
            threading.Thread(target=follow, name="envpool-roster", daemon=True).start()
        self._dispatch(events.Ticked())
        self._watch()
        if self._rules.recycle.memory:
            threading.Thread(target=self._measure, name="envpool-memory", daemon=True).start()

    def close(self, on_stopped: Callable[[], None]) -> None:
        """Stops every instance, and then calls `on_stopped`."""
        self._on_stopped = on_stopped
        self._dispatch(events.Closed())

    def post(self, event: events.Event) -> None:
        call_from_thread(self._loop, lambda: self._dispatch(event))

    def connect(self, send: Callable[[messages.Reply], None]) -> int:
        holder = next(self._holder_ids)
        self._holders[holder] = _Holder(send)
        return holder

    def disconnect(self, holder: int, *, is_unsure: bool = False) -> None:
        del self._holders[holder]
        self._reusers.discard(holder)
        self._notes.holder_left(holder)
        self._losses.holder_left(holder)
        self._dispatch(events.HolderDied(holder, is_unsure))

    def receive(self, holder: int, message: messages.Request) -> None:
        asker = Ticket(holder, message.number)
        value: bool | bytes | None = None
        match message:
            case messages.Acquire(_, timeout, label, preference, reuses, waiting):
                if reuses:
                    self._reusers.add(holder)
                node = self._holders[holder].node
                self._dispatch(events.Requested(asker, label, timeout, preference, node))
                return self._losses.asked(asker, waiting)
            case messages.Check(_, lease):
                return self._check(asker, Ticket(holder, lease))
            case messages.IsStopped(_, lease):
                slot = self._machine.ledger.leases.get(Ticket(holder, lease))
                value = slot is not None and self.instances.is_frozen(slot.index)
            case messages.Linger(_, index, generation, seconds):
                self.instances.linger(index, generation, seconds)
            case messages.GetStatus(number, history):
                return self._send(holder, messages.Status(number, self.status(history)))
            case messages.Order():
                return self._order(holder, message)
            case messages.Resize(number, size):
                if (refusal := self._obstacle_to_size(size)) is not None:
                    return self._send(holder, messages.Refused(number, refusal, is_invalid=True))
                self._dispatch(events.Resized(size))
            case messages.Release(_, lease, outcome, detail):
                self._dispatch(events.Released(Ticket(holder, lease), outcome, detail))
            case messages.Accuse(_, accusation):
                if 0 <= accusation.instance[0] < len(self._machine.slots):
                    self._dispatch(accusation)
            case messages.Await(_, lease, is_awaited):
                self._dispatch(events.Awaited(Ticket(holder, lease), is_awaited))
            case messages.Broadcast():
                return self._updater.broadcast(message, lambda reply: self._send(holder, reply))
            case messages.OfferKey(_, authorization):
                self.instances.keys.offer(authorization)
            case messages.EndEpisode(_, lease, worked, step_seconds):
                self._dispatch(events.EpisodeEnded(Ticket(holder, lease), worked, step_seconds))
                value = self._machine.may_keep(Ticket(holder, lease))
            case messages.Vouch(_, lease):
                self._dispatch(events.Vouched(Ticket(holder, lease)))
            case messages.Offer(_, lease, is_offered):
                self._dispatch(events.Offered(Ticket(holder, lease), is_offered))
            case messages.Count(_, counts, in_flight, stalls):
                self._holders[holder].in_flight = in_flight
                self._counts.add(counts)
                self._losses.heard(holder, stalls)
            case messages.Record(_, incident, episode):
                self.recorder.record(incident, episode)
            case messages.Hello(_, pid, node):
                self._holders[holder].pid, self._holders[holder].node = pid, node
                if self._held.is_held or self._updater.record.latest:
                    self._send(holder, self._held)
            case messages.Recall(_, key):
                value = self._notes.read(key, holder)
            case messages.Remember(_, key, note):
                self._notes.write(key, note, holder)
        return self._answer(asker, value)

    def status(self, history: bool = False) -> PoolStatus:
        return PoolStatus(
            name=self._rules.name,
            started_at=self._started_at,
            slots=tuple(
                self._slot_status(index, history) for index in range(len(self._machine.slots))
            ),
            max_size=self._machine.max_size,
            page=(self._notes.read(messages.PAGE_NOTE) or b"").decode() or None,
            calls_in_flight=sum(holder.in_flight for holder in self._holders.values()),
            incidents=tuple(self.recorder.recent) if history else (),
            update=self._updater.record.latest,
            waiters=len(self._machine.ledger.waiters),
            counts=self._counts,
            loss=self._losses.loss(),
            acquire_durations=self._acquire_durations,
            recovery_durations=self._recovery_durations,
            last_failure=self._machine.last_failure,
            summary=self._machine.summary() + self._pointer(),
            ended=self._machine.ended and self._machine.ended + self._pointer(),
        )

    def _order(self, holder: int, order: messages.Order) -> None:
        slots = self._machine.slots
        refusal: str | None = f"Pool {self._rules.name!r} has no slot {order.slot} in use."
        if self._roster is not None and order.slot in self._roster.vacant:
            refusal = f"Slot {order.slot} has no server: its address is no longer listed."
        elif 0 <= order.slot < len(slots) and not slots[order.slot].is_surplus:
            obstacle = self._machine.obstacle_to_draining(order.slot, self._reusers)
            refusal = None if order.force else obstacle
        if refusal is not None:
            self._send(holder, messages.Refused(order.number, refusal))
            return
        self._send(holder, messages.Status(order.number, self.status()))
        self._dispatch(events.Ordered(order.slot, order.drained, order.force))

    def _obstacle_to_size(self, size: int) -> str | None:
        rules = self._rules
        if self._has_fixed_servers:
            why = "it has one slot for each of its backend's servers. Change the list of those"
        elif size < max(rules.min_ready, 1):
            why = f"it has min_ready={rules.min_ready}"
        elif size > (rules.max_size or MAX_SLOTS):
            why = f"it has max_size={rules.max_size or MAX_SLOTS}"
        else:
            return None
        return f"Pool {rules.name!r} cannot be resized to {size}: {why}."

    def _slot_status(self, index: int, history: bool) -> SlotStatus:
        life = self.instances.lives.get(index)
        instance = life.instance if life else None
        running = instance if life and not life.stopped else None
        return slot_status(
            self._machine.slots[index],
            self._loop.time(),
            pid=running.pid if running else None,
            started_at=life.started_at if life and running else None,
            endpoint=running.endpoint if running and running.endpoint.port else None,
            node=running.node if running else None,
            machine=running.machine if running else None,
            log_path=str(instance.log_path) if instance and instance.log_path else None,
            last_incident=self.recorder.latest.get(index),
            idle_seconds=self._losses.idle_seconds(self._machine.slots[index]),
            is_vacant=self._roster is not None and index in self._roster.vacant,
            history=history,
        )

    def _dispatch(self, event: events.Event) -> None:
        if isinstance(event, events.Failed) and event.refused:
            self._updater.delivery.forget(event.slot)
        work = self._machine.handle(event, self._loop.time())
        if isinstance(event, events.Updating):
            is_held = event.is_running or event.is_paused
            self._held = messages.Held(0, is_held, event.aborts, event.is_asleep)
            for holder in self._holders:
                self._send(holder, self._held)
        if isinstance(event, events.Succeeded):
            self.recorder.record_if_stopped(event.slot)  # before a new start replaces its life
        for command in work:
            self._run(command, event)
        due = self._machine.next_due()
        if due is not None and (self._tick is None or due < self._tick.when()):
            if self._tick is not None:
                self._tick.cancel()
            self._tick = self._loop.call_at(due, self._ticked)
        if self._on_stopped and all(slot.state == "stopped" for slot in self._machine.slots):
            self._on_stopped()

    def _ticked(self) -> None:
        self._tick = None
        self._dispatch(events.Ticked())

    def _run(self, command: commands.Command, cause: events.Event) -> None:
        match command:
            case commands.Grant(ticket, slot, generation, waited, is_trial):
                instance = self.instances.lives[slot].instance
                assert instance is not None
                self._acquire_durations.observe(waited)
                deal = -1 if self._machine.ledger.waiters else self._deal
                granted = messages.Granted(
                    ticket.number, slot, generation, instance.endpoint, deal, is_trial
                )
                self._send(ticket.holder, granted)
            case commands.CatchUp():
                self._updater.catch_up(command)
            case commands.Work():
                self.instances.run(command)
            case commands.Refuse(ticket, text, exhausted):
                refused = messages.Refused(
                    ticket.number,
                    text + self._pointer(),
                    exhausted,
                    unreachable=self._on_stopped is not None,
                )
                self._send(ticket.holder, refused)
            case commands.Reshuffle():
                self._deal += 1
                for holder in self._reusers:
                    self._send(holder, messages.Reshuffled(self._deal))
            case commands.Revoke(ticket, detail):
                code = cause.code if isinstance(cause, events.Exited) else None
                self._send(ticket.holder, messages.Revoked(ticket.number, detail, code))
            case commands.Reclaim(ticket):
                self._send(ticket.holder, messages.Reclaimed(ticket.number))
            case commands.Overdue(ticket):
                self._send(ticket.holder, messages.Overdue(ticket.number))
            case commands.NoteRestart():
                self.recorder.restarting(command)
            case commands.NoteRecovery(seconds):
                self._recovery_durations.observe(seconds)
            case commands.Announce(level, text):
                getattr(logger, level)("%s", text)

    def _pointer(self) -> str:
        has_logs = self._machine.last_failure is not None and not self._rules.attached
        return f"\nThe logs are in {self._log_dir.path}." if has_logs else ""

    def _check(self, asker: Ticket, lease: Ticket) -> None:
        def answer(passed: bool) -> None:
            self._answer(asker, passed and lease in self._machine.ledger.leases)

        slot = self._machine.ledger.leases.get(lease)
        if slot is None:
            self._answer(asker, False)
        elif self._rules.single_use:
            self._loop.call_later(_EXIT_NOTICE_SECONDS, answer, True)
        else:
            self._probe(slot.index, answer)

    def _probe(self, slot: int, answer: Callable[[bool], None]) -> None:
        if slot in self._checks:
            self._checks[slot].append(answer)
        else:
            self._probe_for(slot, [answer])

    def _probe_for(self, slot: int, answers: list[Callable[[bool], None]]) -> None:
        """One probe at a time serves all who asked before it began."""

        def done(passed: bool) -> None:
            if deadline.cancelled():
                return
            deadline.cancel()
            for answer in answers:
                answer(passed)
            if later := self._checks.pop(slot):
                self._probe_for(slot, later)

        self._checks[slot] = []
        deadline = self._loop.call_later(self._rules.probe_timeout, done, False)
        self.instances.probe(
            slot, lambda passed: call_from_thread(self._loop, lambda: done(passed))
        )

    def _watch(self) -> None:
        # We look at the process and ask for no heartbeat, which a holder could not send while one
        # long call keeps its GIL.
        for holder, known in list(self._holders.items()):
            if known.pid is not None and known.node is None:  # a relay watches its own
                self._dispatch(events.HolderSeen(holder, silent=is_frozen(known.pid)))
        for slot in self._machine.slots:
            if slot.awaited and slot.state == "suspect" and self.instances.is_frozen(slot.index):
                for ticket in list(slot.awaited):  # it is not busy with these
                    self._dispatch(events.Awaited(ticket, is_awaited=False))
        self._loop.call_later(min(1.0, self._rules.lease_timeout / 4), self._watch)

    def _follow(self, roster: Roster) -> None:
        def apply(listed: list[Endpoint]) -> None:
            for event in roster.changes(listed, self._machine.slots):
                self._dispatch(event)

        while not self.finished.wait(self._rules.probe_interval):
            if (listed := roster.ask()) is not None:
                call_from_thread(self._loop, functools.partial(apply, listed))

    def _measure(self) -> None:
        while not self.finished.wait(self._rules.probe_interval):
            self.instances.measure()

    def _answer(self, asker: Ticket, value: bool | bytes | None) -> None:
        if asker.number:
            self._send(asker.holder, messages.Answer(asker.number, value))

    def _send(self, holder: int, reply: messages.Reply) -> None:
        if holder in self._holders:
            self._holders[holder].send(reply)
