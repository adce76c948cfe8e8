"""What holders and the runtime say to each other: MessagePack, each after its length.

This is not gRPC, because that is unsafe after a fork. A lease is named by its holder's connection
and a number. Each pool has a socket of its own, so a lease means nothing to any other pool.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Generic, Literal, TypeVar

import msgspec

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._core.events import Accused, Outcome, Preference
from envpool_mgr._errors import describe_error
from envpool_mgr._observe.counts import Counts
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._observe.stalls import StallReport
from envpool_mgr._observe.status import PoolStatus
from envpool_mgr._pool.updates import Update

# The most that one side may have waiting for the other, and so the largest message too.
MAX_BACKLOG_BYTES = 256 * 2**20

# The key under which a pool remembers the address of its status page.
PAGE_NOTE = "status page"

T = TypeVar("T")
# If a request has to wait: its caller stands still; it is one of a service's calls; or its holder
# reports the time itself.
Waiting = Literal["blocked", "queued", "reported"]


class Message(msgspec.Struct, tag=True, array_like=True):
    """`number` is chosen by the holder, and its answer repeats it. 0 wants no answer."""

    number: int


class Hello(Message):
    pid: int
    node: str | None


class Acquire(Message):
    timeout: float
    label: str
    preference: Preference | None
    # The holder may use the lease for one call after another, until it is told `Reshuffled`.
    reuses: bool
    waiting: Waiting = "blocked"


class Release(Message):
    lease: int
    outcome: Outcome
    detail: str


class Accuse(Message):
    accusation: Accused


class Await(Message):
    lease: int
    is_awaited: bool


class Broadcast(Message):
    update: Update
    # How long it may wait for any instance to be up.
    patience: float


class OfferKey(Message):
    """An `Authorization` that the pool's servers may want from its probes."""

    authorization: str


class EndEpisode(Message):
    lease: int
    worked: bool
    step_seconds: float | None = None


class Vouch(Message):
    lease: int


class Offer(Message):
    lease: int
    is_offered: bool


class Check(Message):
    lease: int


class IsStopped(Message):
    """Whether a signal has stopped a process of the lease's server."""

    lease: int


class Linger(Message):
    """Once it is given up, that instance runs on for so long, beside its slot's next. 0 ends it."""

    slot: int
    generation: int
    seconds: float


class GetStatus(Message):
    history: bool = False


class Order(Message):
    """Its answer is the `Status` from just before."""

    slot: int
    drained: bool
    force: bool


class Resize(Message):
    size: int


class Remember(Message):
    key: str
    value: bytes


class Recall(Message):
    key: str


class Count(Message):
    counts: Counts
    # How many of the holder's calls are under way now.
    in_flight: int
    stalls: StallReport = msgspec.field(default_factory=StallReport)


class Record(Message):
    incident: Incident
    episode: bytes | None = None


Request = (
    Hello
    | Acquire
    | Release
    | Accuse
    | Await
    | Broadcast
    | OfferKey
    | EndEpisode
    | Vouch
    | Offer
    | Check
    | IsStopped
    | Linger
    | GetStatus
    | Order
    | Resize
    | Remember
    | Recall
    | Count
    | Record
)


class Granted(Message):
    slot: int
    generation: int
    endpoint: Endpoint
    # The latest `Reshuffled`, or -1 if others are waiting.
    deal: int
    is_trial: bool


class Refused(Message):
    message: str
    exhausted: bool = False
    # The pool is going or has gone, and another may take its place.
    unreachable: bool = False
    # It could never be done, so the caller is wrong.
    is_invalid: bool = False


class Reshuffled(Message):
    """`number` counts these."""


class Revoked(Message):
    detail: str
    # If the reason is that the server has ended.
    exit_code: int | None = None


class Reclaimed(Message):
    pass


class Overdue(Message):
    pass


class Held(Message):
    """The trainer has paused the instances or is updating them; or no longer."""

    is_held: bool
    aborts: bool
    is_asleep: bool = False


class Replied(Message):
    """What one instance has said to a `Broadcast`."""

    slot: int
    status: int
    headers: list[tuple[str, str]]
    body: bytes


class Answer(Message):
    value: bool | bytes | None


class Status(Message):
    value: PoolStatus


Reply = (
    Granted
    | Refused
    | Reshuffled
    | Revoked
    | Reclaimed
    | Overdue
    | Held
    | Replied
    | Answer
    | Status
)

_encode = msgspec.msgpack.Encoder().encode


def pack(message: Message) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(4, "little") + body


def pack_reply(reply: Reply) -> bytes:
    """A reply that cannot be encoded costs its holder that answer, and does not end the pool."""
    try:
        return pack(reply)
    except (RecursionError, UnicodeError) as error:
        return pack(
            Refused(reply.number, f"The pool cannot send its answer: {describe_error(error)}")
        )


class Unpacker(Generic[T]):
    """Turns a stream of bytes back into messages of one union type."""

    def __init__(self, union: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(union).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[T]:
        """Raises `msgspec.DecodeError` for anything that is not such a message."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 4:
            end = 4 + int.from_bytes(buffer[:4], "little")
            if end > MAX_BACKLOG_BYTES:
                raise msgspec.DecodeError(f"a message of {end} bytes is too large")
            if len(buffer) < end:
                return
            body = buffer[4:end]
            del buffer[:end]
            try:
                yield self._decode(body)
            except (RecursionError, UnicodeError) as error:
                raise msgspec.DecodeError(str(error)) from None
