"""What the state machine asks its runtime to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from envpool_mgr._core.events import Ticket

Reason = Literal[
    "exited",
    "unresponsive",
    "faulted",
    "start_failed",
    "holder_silent",
    "recycled",
    "used",
    "requested",
]
PLANNED: tuple[Reason, ...] = ("recycled", "used", "requested")


@dataclass(slots=True)
class Work:
    """Work on an instance, to be answered by `Succeeded` or `Failed` with the same number."""

    slot: int
    generation: int
    number: int


class Start(Work):
    pass


class Probe(Work):
    pass


class Knock(Probe):
    """A probe of an instance that has yet to be prepared or caught up."""


class Prepare(Work):
    pass


class CatchUp(Work):
    """Bring an instance to the latest update. It has a time limit of its own."""


class Stop(Work):
    """End an instance that is healthy, and may have time to clean up."""


class Kill(Work):
    """End an instance at once."""


@dataclass(slots=True)
class Grant:
    ticket: Ticket
    slot: int
    generation: int
    waited: float
    # The instance has to prove itself, and gets no other call meanwhile.
    is_trial: bool = False


@dataclass(slots=True)
class Refuse:
    ticket: Ticket
    message: str
    # The pool is well, but the request avoids every instance of it.
    exhausted: bool = False


@dataclass(slots=True)
class Revoke:
    ticket: Ticket
    detail: str


@dataclass(slots=True)
class Reclaim:
    """Asks for a lease back: at the end of its episode, or at once if it is on offer."""

    ticket: Ticket


@dataclass(slots=True)
class Overdue:
    """The instance is late over a probe, while a call waits on this lease."""

    ticket: Ticket


@dataclass(slots=True)
class Reshuffle:
    """Others now wait, or the instances on offer have changed: no lease should be used again."""


@dataclass(slots=True)
class NoteRestart:
    slot: int
    generation: int
    reason: Reason
    detail: str
    # A holder met this failure itself, and reports it as a fault.
    witnessed: bool


@dataclass(slots=True)
class NoteRecovery:
    seconds: float


@dataclass(slots=True)
class Announce:
    level: Literal["info", "warning", "error"]
    message: str


Command = (
    Work
    | Grant
    | Refuse
    | Revoke
    | Reclaim
    | Overdue
    | Reshuffle
    | NoteRestart
    | NoteRecovery
    | Announce
)
