"""What the state machine is told."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

# How a lease ended: with nothing learned, with success, in doubt, in doubt because a call had no
# answer in time, surely bad, or with success on an instance that would not survive its next use.
Outcome = Literal["unused", "worked", "suspect", "unanswered", "broken", "worn"]
# What an instance did with a request that its peers answered: it said "not now"; it failed it; it
# has failed many; or it failed an update, and so must not serve.
# Or, in its favour: it is "slow" over its probes, but answers.
Charge = Literal["slow", "busy", "wrong", "outlier", "stale"]
# A slot and its generation.
InstanceId = tuple[int, int]


class Ticket(NamedTuple):
    """Names a request for a lease, and then the lease itself."""

    holder: int
    number: int


@dataclass(frozen=True, slots=True)
class Preference:
    """What sets a request apart. While it cannot be met, those behind it go first."""

    # The instances that this call has failed on. Any makes it a retry.
    avoid: tuple[InstanceId, ...] = ()
    # The instance to wait for, as long as it lives.
    prefer: InstanceId | None = None
    # The instances that have told it "not now". It gets one only if no other is in service.
    skip: tuple[InstanceId, ...] = ()
    # The call has a reply already, so it does not wait long for an instance that is down.
    is_second_opinion: bool = False


@dataclass(slots=True)
class Requested:
    ticket: Ticket
    label: str
    timeout: float
    preference: Preference | None = None
    # In a cluster: where the holder is. It would rather have an instance there.
    node: str | None = None


@dataclass(slots=True)
class Released:
    """A lease was handed back, or its request withdrawn: the holder cannot know which."""

    ticket: Ticket
    outcome: Outcome
    detail: str = ""


@dataclass(slots=True)
class Accused:
    instance: InstanceId
    charge: Charge
    detail: str = ""
    # For "busy": how long the instance asked to be left alone, if it did.
    rest: float | None = None


@dataclass(slots=True)
class Awaited:
    """A call on this lease waits for an answer, under a time-out of its own; or no longer does."""

    ticket: Ticket
    is_awaited: bool


@dataclass(slots=True)
class Updating:
    """How the updates stand that go to every instance."""

    # The number of the last one that has succeeded.
    latest: int
    is_running: bool
    is_paused: bool
    # For the holders: the pause is one that ends generations.
    aborts: bool = False
    # For the holders: the instances have released their memory.
    is_asleep: bool = False


@dataclass(slots=True)
class Updated:
    instance: InstanceId
    # None if it is no longer known which update it has.
    number: int | None


@dataclass(slots=True)
class EpisodeEnded:
    ticket: Ticket
    worked: bool
    # The mean of the episode, if the holder has measured it.
    step_seconds: float | None = None


@dataclass(slots=True)
class Vouched:
    """The instance has answered a holder that keeps its lease."""

    ticket: Ticket


@dataclass(slots=True)
class Offered:
    """The holder would give its lease up for anybody who has to wait, or no longer would."""

    ticket: Ticket
    is_offered: bool


@dataclass(slots=True)
class HolderDied:
    holder: int
    # It is out of reach, and may still be running.
    is_unsure: bool = False


@dataclass(slots=True)
class HolderSeen:
    holder: int
    silent: bool


@dataclass(slots=True)
class Succeeded:
    """The slot's command with this number did what it should."""

    slot: int
    number: int
    # In a cluster: where its instance is.
    node: str | None = None


@dataclass(slots=True)
class Failed:
    slot: int
    number: int
    detail: str
    # The instance can never pass, so there is no point in probing it again.
    final: bool = False
    # Nor can any other instance in this slot, until somebody mends the set-up.
    misconfigured: bool = False
    # Nothing listens on its port.
    refused: bool = False
    # It gave no answer in time, and may only be busy.
    late: bool = False


@dataclass(slots=True)
class Exited:
    slot: int
    generation: int
    detail: str
    clean: bool = False
    log_tail: str = ""
    # For the holders. The core asks only whether it was clean.
    code: int | None = None


@dataclass(slots=True)
class Measured:
    slot: int
    generation: int
    memory: int


@dataclass(slots=True)
class Ordered:
    """Somebody wants the slot's instance stopped, and a new one unless it is to stay `drained`."""

    slot: int
    drained: bool
    force: bool


@dataclass(slots=True)
class Joined:
    """An attached server has come, for a drained slot or the one after the last."""

    slot: int


@dataclass(slots=True)
class Resized:
    size: int


@dataclass(slots=True)
class Ticked:
    pass


@dataclass(slots=True)
class Closed:
    pass


Event = (
    Requested
    | Released
    | Accused
    | Awaited
    | Updating
    | Updated
    | EpisodeEnded
    | Vouched
    | Offered
    | HolderDied
    | HolderSeen
    | Succeeded
    | Failed
    | Exited
    | Measured
    | Ordered
    | Joined
    | Resized
    | Ticked
    | Closed
)
