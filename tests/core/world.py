"""A simulated world for the state machine: a fake clock, fake processes and fake holders."""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass

from envpool_mgr._core import commands, events
from envpool_mgr._core.machine import Machine
from envpool_mgr._core.rules import Rules
from envpool_mgr._options import RecycleLimits

OUTCOMES = ["worked", "worked", "unused", "unanswered", "suspect", "broken", "worn"]


def rules(**changes):
    usual = {
        "name": "sim",
        "size": 2,
        "capacity": 1,
        "attached": False,
        "single_use": False,
        "prepares": False,
        "startup_timeout": 30,
        "probe_interval": 2,
        "probe_timeout": 2,
        "probe_misses": 3,
        "max_starting": 8,
        "backoff": 0.5,
        "max_backoff": 8,
        "lease_timeout": 10,
        "max_waiters": 100,
        "min_ready": 0,
        "min_ready_grace": 60,
        "recycle": RecycleLimits(),
    }
    return Rules(**{**usual, **changes})


@dataclass
class FakeProcess:
    generation: int
    state: str = "running"  # or "frozen", or "dead"
    prepared: bool = False
    has_served: bool = False
    update: int = 0
    # A holder whose lease expired may wake up and use it.
    tainted: bool = False


class World:
    """It keeps its own books, from the machine's commands alone, and checks them at each event."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        capacity, attached = rng.choice([1, 1, 3]), rng.random() < 0.15
        size, grows = rng.randint(1, 4), not attached and rng.random() < 0.25
        self.is_resized = not attached and rng.random() < 0.3
        self.rules = rules(
            size=size,
            max_size=size + rng.randint(0, 3) if grows else None,
            spares=rng.randint(0, 2) * grows,
            idle_seconds=5,
            capacity=capacity,
            attached=attached,
            single_use=capacity == 1 and not attached and rng.random() < 0.2,
            prepares=rng.random() < 0.3,
            max_starting=rng.randint(1, 3),
            recycle=RecycleLimits(episodes=None if attached else rng.choice([None, 3])),
        )
        self.now = 0.0
        self.machine = Machine(self.rules, self.now, random.Random(seed))
        self.stormy = False
        self.seen = Counter()
        self._later, self._numbers = [], itertools.count()
        self.processes = {}
        self.waiting, self.held, self.silent = [], {}, set()
        self.preferences = {}
        self.holders = [0, 1, 2]
        self.update = 0
        self.least, self.most = size, self.rules.max_size or size
        # When the demand last called for each number of instances, since the last resize.
        self.called_for = {}

    def run(self):
        self.send(events.Ticked())
        self.run_until(lambda: any(s.state == "ready" for s in self.machine.slots))
        self.stormy = True
        for _ in range(50):
            self.at(self.rng.uniform(0, 40), self.disturb)
        end = self.now + 40
        self.run_until(lambda: self.now > end)

        self.stormy = False
        for holder in sorted(self.silent):
            self.send(events.HolderSeen(holder, silent=False))
        for ticket in [*self.waiting, *self.held]:
            self.release(ticket, "suspect")
        for slot in self.machine.slots:
            if slot.drained:
                self.send(events.Ordered(slot.index, drained=False, force=False))
        self.run_until(lambda: self.now > end + 35 and self.is_whole())  # all news has come
        self.run_until(lambda: len(self.running()) == self.due() and self.is_whole())
        for _ in range(2 * self.due() + 2 * bool(self.rules.max_size)):
            self.request(timeout=1000)
            self.run_until(lambda: self.held)
            self.release(*self.held, "worked")
            self.run_until(self.is_whole)
        assert not any(slot.on_trial for slot in self.machine.slots), "a trial never ends"
        for _ in range(self.most * self.rules.capacity):
            self.request(timeout=1000)
        if self.rules.max_size:
            self.run_until(self.is_whole)
        assert not self.waiting, "a recovered pool serves its whole capacity at once"

        self.send(events.Closed())
        self.run_until(lambda: all(slot.state == "stopped" for slot in self.machine.slots))
        assert not self.held
        assert all(process.state == "dead" for process in self.processes.values())

    def is_whole(self):
        return all(
            slot.in_service and self.processes[slot.index].state == "running"
            for slot in self.machine.slots
            if not (slot.is_surplus and slot.state == "stopped")
        )

    def running(self):
        return [slot for slot, process in self.processes.items() if process.state != "dead"]

    def due(self):
        """The size that the leases and requests of this moment call for."""
        instances = -(-(len(self.held) + len(self.waiting)) // self.rules.capacity)
        return min(max(instances + self.rules.spares, self.least), self.most)

    def resize(self):
        self.least = self.rng.randint(1, self.rules.max_size or 5)
        self.most, self.called_for = self.rules.max_size or self.least, {}
        self.send(events.Resized(self.least))

    def run_until(self, condition):
        limit = self.now + 300
        while not condition():
            due = self.machine.next_due()
            if self._later and (due is None or self._later[0][0] <= due):
                self.now, _, action = heapq.heappop(self._later)
                action()
            elif due is not None:
                self.now = due
                self.send(events.Ticked())
            else:
                self.now += 10
            assert self.now < limit, f"no recovery {self.machine.summary()}"

    def at(self, delay, action):
        heapq.heappush(self._later, (self.now + delay, next(self._numbers), action))

    def delay(self):
        return self.rng.choice([0.01, 0.01, 0.1, 1, 5, 35]) if self.stormy else 0.01

    def post(self, event):
        """Delivers an event some time later, and in a storm perhaps twice."""
        for _ in range(1 + (self.stormy and self.rng.random() < 0.3)):
            self.at(self.delay(), lambda: self.send(event))

    def disturb(self):
        rng = self.rng
        move = rng.choice(
            ["ask"] * 5
            + ["release"] * 3
            + ["episode", "harm", "harm", "holder", "order", "offer", "accuse", "await", "update"]
            + ["resize"] * self.is_resized
        )
        tickets = [t for t in (*self.waiting, *self.held) if t.holder not in self.silent]
        if move == "ask":
            self.request(
                rng.choice([0, 1, 10, 100]), self.preference() if rng.random() < 0.3 else None
            )
        elif move == "release" and tickets:
            self.release(rng.choice(tickets), rng.choice(OUTCOMES))
        elif move == "episode" and tickets:
            self.send(events.EpisodeEnded(rng.choice(tickets), worked=True))
        elif move == "offer" and tickets:
            self.send(events.Offered(rng.choice(tickets), is_offered=rng.random() < 0.8))
        elif move == "await" and tickets:
            self.send(events.Awaited(rng.choice(tickets), is_awaited=rng.random() < 0.8))
        elif move == "accuse":
            slot = rng.choice(list(self.processes))
            charge = rng.choice(["busy", "wrong", "outlier", "outlier", "stale"])
            self.post(events.Accused((slot, self.processes[slot].generation), charge))
        elif move == "update":
            self.broadcast()
        elif move == "resize":
            self.resize()
        elif move == "harm":
            slot = rng.choice(list(self.processes))
            process = self.processes[slot]
            if process.state == "running":
                process.state = rng.choice(["frozen", "dead"])
                if process.state == "dead" and not self.rules.attached:
                    self.post(events.Exited(slot, process.generation, "was killed"))
        elif move == "order":
            slot = rng.randrange(len(self.machine.slots))
            self.send(events.Ordered(slot, drained=rng.random() < 0.5, force=rng.random() < 0.5))
        elif move == "holder":
            self.harm_holder(rng.choice(self.holders))

    def broadcast(self):
        """Updates the instances that are current, as the pool's updater does."""
        slots = self.machine.slots
        targets = [s for s in slots if s.runs(s.instance) and s.update == self.update]
        if not targets or any(isinstance(slot.pending, commands.CatchUp) for slot in slots):
            return
        self.update += 1
        for slot in targets:
            self.processes[slot.index].update = self.update
            self.send(events.Updated(slot.instance, self.update))
        self.send(events.Updating(self.update, is_running=False, is_paused=False))

    def harm_holder(self, holder):
        if self.rng.random() < 0.5:
            self.silent.add(holder)
            self.send(events.HolderSeen(holder, silent=True))
            return
        self.holders[self.holders.index(holder)] = max(self.holders) + 1
        self.silent.discard(holder)
        self.waiting = [ticket for ticket in self.waiting if ticket.holder != holder]
        self.held = {ticket: at for ticket, at in self.held.items() if ticket.holder != holder}
        self.send(events.HolderDied(holder))

    def preference(self):
        instances = [(slot, process.generation) for slot, process in self.processes.items()]
        avoid = self.rng.sample(instances, self.rng.randint(0, min(2, len(instances))))
        prefer, skip = self.rng.choice([None, *instances]), self.rng.sample(instances, 1)
        return events.Preference(tuple(avoid), prefer, tuple(skip), self.rng.random() < 0.3)

    def request(self, timeout, preference=None):
        ticket = events.Ticket(self.rng.choice(self.holders), next(self._numbers))
        self.waiting.append(ticket)
        if preference is not None:
            self.preferences[ticket] = preference
        self.send(events.Requested(ticket, "someone", timeout, preference))

    def release(self, ticket, outcome):
        if ticket in self.waiting:
            self.waiting.remove(ticket)
        slot = self.held.pop(ticket, None)
        if slot is not None and outcome == "unused":
            self.processes[slot].has_served = False
        self.send(events.Released(ticket, outcome))
        if self.stormy:
            self.post(events.Released(ticket, outcome))

    def send(self, event):
        for command in self.machine.handle(event, self.now):
            self.seen[getattr(command, "reason", type(command).__name__)] += 1
            self.obey(command)
        self.check()

    def obey(self, command):
        match command:
            case commands.Start(slot, generation, _):
                before = self.processes.get(slot)
                assert before is None or before.state == "dead", "two live processes in a slot"
                process = self.processes[slot] = FakeProcess(generation)
                if not self.answer(command, True):
                    process.state = "dead"
            case commands.Probe(slot) | commands.Prepare(slot):
                process = self.processes[slot]
                if self.rules.attached and not self.stormy:
                    process.state = "running"  # whoever runs it has mended it
                if process.state != "frozen":
                    worked = self.answer(command, process.state == "running")
                    process.prepared |= worked and isinstance(command, commands.Prepare)
            case commands.CatchUp(slot, generation, number):
                if self.processes[slot].state == "running":
                    self.processes[slot].update = self.update
                    self.at(0, lambda: self.send(events.Updated((slot, generation), self.update)))
                    self.answer(command, True)
                else:
                    self.post(events.Failed(slot, number, "no"))
            case commands.Stop(slot) | commands.Kill(slot):
                assert slot not in self.held.values(), "stopped under a holder that was not told"
                self.at(self.delay(), lambda p=self.processes[slot]: self.stop(command, p))
            case commands.Grant(ticket, slot, generation, _):
                process = self.processes[slot]
                passed = self.waiting[: self.waiting.index(ticket)]
                # A retry may have nowhere else to go than to an instance that is on trial.
                if not (ticket in self.preferences and self.machine.slots[slot].on_trial):
                    assert all(other in self.preferences for other in passed), "served out of order"
                assert (slot, generation) not in self.preferences.get(
                    ticket, events.Preference()
                ).avoid
                self.waiting.remove(ticket)
                assert generation == process.generation
                assert process.prepared or not self.rules.prepares, "offered unprepared"
                assert process.update == self.update, "offered with old weights"
                assert not process.tainted, "shared with a silent holder"
                assert not (process.has_served and self.rules.single_use), "used twice"
                process.has_served, self.held[ticket] = True, slot
            case commands.Refuse(ticket, _):
                self.waiting.remove(ticket)
            case commands.Revoke(ticket, detail):
                assert "shrunk" not in detail, "a leased instance was stopped to shrink the pool"
                process = self.processes[self.held.pop(ticket)]
                process.tainted |= self.rules.capacity == 1

    def answer(self, command, possible):
        worked = possible and not (self.stormy and self.rng.random() < 0.15)
        numbered = (command.slot, command.number)
        self.post(events.Succeeded(*numbered) if worked else events.Failed(*numbered, "no"))
        return worked

    def stop(self, command, process):
        if self.answer(command, True):
            process.state = "dead"
            self.post(events.Exited(command.slot, command.generation, "was stopped"))

    def check(self):
        ledger, slots, rules = self.machine.ledger, self.machine.slots, self.rules
        assert list(ledger.waiters) == self.waiting, "a request was lost"
        assert {t: s.index for t, s in ledger.leases.items()} == self.held, "a lease was lost"
        loads = list(self.held.values())
        for slot in slots:
            load = loads.count(slot.index)
            assert load <= rules.capacity, "over capacity"
            if slot.in_service and load < (1 if slot.on_trial else rules.capacity):
                assert set(self.waiting) <= set(self.preferences), (
                    "somebody waits beside a free seat"
                )
        assert sum(slot.is_outlier for slot in slots) <= len(slots) / 2, "too many are withdrawn"
        if (self.is_resized or rules.max_size) and not self.machine.ended:
            self.check_size()
        starting = sum(slot.state == "starting" for slot in slots)
        assert rules.attached or starting <= rules.max_starting, "too many starts at once"

    def check_size(self):
        slots, due = self.machine.slots, self.due()
        used = [slot for slot in slots if not slot.is_surplus]
        self.called_for[due] = self.now
        recent = [n for n, at in self.called_for.items() if at > self.now - 4.99]
        assert len(used) >= due, "too few instances for the demand"
        assert len(used) >= max(recent), "an instance was stopped that was needed a moment ago"
        assert len(used) <= self.most or all(slot.leases for slot in used), "too many instances"
        assert len(slots) <= (self.rules.max_size or 5), "a slot beyond max_size"
        for slot in (slot for slot in slots if slot.is_surplus):
            assert slot.leases or slot.state in ("stopping", "stopped"), "a surplus instance runs"
