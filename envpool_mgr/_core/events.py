"""What the state machine is told."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

# How a lease ended: never used, used with success, in doubt, or known to be bad.
Outcome = Literal["unused", "worked", "suspect", "broken"]


class Ticket(NamedTuple):
    """Names a request for a lease, and then the lease itself."""

    holder: int
    number: int


@dataclass(slots=True)
class Requested:
    ticket: Ticket
    label: str
    timeout: float


@dataclass(slots=True)
class Released:
    """A lease was handed back, or its request withdrawn: the holder cannot know which."""

    ticket: Ticket
    outcome: Outcome
    detail: str = ""


@dataclass(slots=True)
class EpisodeEnded:
    ticket: Ticket
    worked: bool


@dataclass(slots=True)
class HolderDied:
    holder: int


@dataclass(slots=True)
class HolderSeen:
    holder: int
    silent: bool


@dataclass(slots=True)
class Succeeded:
    """The slot's command with this number did what it should."""

    slot: int
    number: int


@dataclass(slots=True)
class Failed:
    slot: int
    number: int
    detail: str
    # The instance can never pass, so there is no point in probing it again.
    final: bool = False
    # Nor can any other instance in this slot, until somebody mends the set-up.
    misconfigured: bool = False


@dataclass(slots=True)
class Exited:
    slot: int
    generation: int
    detail: str
    clean: bool = False
    log_tail: str = ""


@dataclass(slots=True)
class Measured:
    slot: int
    generation: int
    memory: int


@dataclass(slots=True)
class Ticked:
    pass


@dataclass(slots=True)
class Closed:
    pass


Event = (
    Requested
    | Released
    | EpisodeEnded
    | HolderDied
    | HolderSeen
    | Succeeded
    | Failed
    | Exited
    | Measured
    | Ticked
    | Closed
)
