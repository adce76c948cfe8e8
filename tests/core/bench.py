"""A state machine on a fake clock, whose commands are answered at once."""

import itertools
import random

from envpool_mgr._core import commands, events
from envpool_mgr._core.events import Ticket
from envpool_mgr._core.machine import Machine
from tests.core.world import rules


class Bench:
    """Answers every command at once. `fails(command)` gives True to fail it, None to hang it."""

    def __init__(self, fails=lambda command: False, **changes):
        self.now, self.log, self.fails = 0.0, [], fails
        self.machine = Machine(rules(**changes), self.now, random.Random(0))
        self.slots = self.machine.slots
        self._numbers = itertools.count()
        self.send(events.Ticked())

    def send(self, event):
        work = self.machine.handle(event, self.now)
        self.log += [(self.now, command) for command in work]
        for command in work:
            if isinstance(command, commands.Work) and (fails := self.fails(command)) is not None:
                at = (command.slot, command.number)
                self.send(events.Failed(*at, "broken") if fails else events.Succeeded(*at))

    def wait(self, seconds):
        end = self.now + seconds
        while (due := self.machine.next_due()) is not None and due <= end:
            self.now = due
            self.send(events.Ticked())
        self.now = end

    def lease(self, holder=1, timeout=5, preference=None):
        ticket = Ticket(holder, next(self._numbers))
        self.send(events.Requested(ticket, f"holder {holder}", timeout, preference))
        return ticket

    def kill(self, slot):
        self.send(events.Exited(slot, self.slots[slot].generation, "was killed by SIGKILL"))

    def all(self, kind):
        return [command for _, command in self.log if isinstance(command, kind)]

    def times(self, kind):
        return [at for at, command in self.log if isinstance(command, kind)]


def failing(kind, slots=range(100), result=True):
    return lambda command: result if isinstance(command, kind) and command.slot in slots else False
