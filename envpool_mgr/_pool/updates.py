"""The requests that change a replica, and the record that brings any replica up to date."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlencode

import msgspec

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._pool.senders import Sender

# The longest that an update may take, and that a pause excuses silence.
UPDATE_SECONDS = 3600.0
MOST_UPDATE_BYTES = 16 * 2**20
MODEL_TOPICS = ("weights", "adapter")
_MOST_UPDATES, _MOST_RECORD_BYTES = 1000, 64 * 2**20
# SGLang releases this with the rest, and trainers that do not use it never ask for it back.
_NEEDLESS_MEMORY = ("sleep", "cuda_graph")

# set    stays in force until the next one of its topic and parts
# hold   stops generation until an undo
# undo   ends a hold, or unloads an adapter
# flush  empties a cache
# abort  ends generations, and so cannot wait behind other updates
# once   is for the replicas that are up, and is not kept
Effect = Literal["set", "hold", "undo", "flush", "abort", "once"]
Part = tuple[str, str]
Key = tuple[str, tuple[str, ...], bool]


def target_at(endpoint: Endpoint, target: str) -> str:
    """`target` under the endpoint's own path, which clients that were given a base URL repeat."""
    return target if f"{target}/".startswith(f"{endpoint.path}/") else endpoint.path + target


class Update(msgspec.Struct, frozen=True, omit_defaults=True):
    """A request for every instance. The file of updates stores these fields.

    The sender works out what it means, so that the pool's own thread never parses what a client
    has written.

    Attributes:
        headers: None if it comes from the file, which keeps no header since one may hold a key.
        is_verbatim: An endpoint's path is not put before `target`.
        parts: Which adapter or which memory it is about. With none, it replaces its whole topic.
        undone_by: The path that unloads it, or ends its hold.
        aborts: It may end the generations that are under way.
        answer_within: If no instance has answered by then, or none is up, the pool answers.
        not_yet: The statuses of a refusal that will pass.
        sender: Known only for weights and adapters that came to a gateway from its own machine.
    """

    method: str
    target: str
    topic: str
    effect: Effect
    parts: tuple[str, ...] = ()
    body: bytes | None = None
    content_type: str | None = None
    headers: list[tuple[str, str]] | None = None
    is_verbatim: bool = False
    timeout: float = UPDATE_SECONDS
    undone_by: str | None = None
    aborts: bool = False
    answer_within: float | None = None
    not_yet: tuple[int, ...] = ()
    sender: Sender | None = None

    @property
    def key(self) -> Key:
        return self.topic, self.parts, self.effect == "undo"

    @property
    def named_parts(self) -> list[Part]:
        return [(self.topic, part) for part in self.parts]

    def undoing(self, parts: Collection[str]) -> Update:
        """The request that ends these parts of it."""
        assert self.undone_by is not None
        target, body = self.undone_by, dict[str, object]()
        if self.topic == "adapter":
            body = {"lora_name": self.parts[0]}
        elif self.topic == "sleep":  # vLLM reads the query, and SGLang the body
            body = {"tags": list(parts)}
            target += f"?{urlencode(body, doseq=True)}"
        return Update(
            *("POST", target, self.topic, "undo", tuple(parts), json.dumps(body).encode()),
            content_type="application/json",
            headers=self.headers and [h for h in self.headers if h[0].lower() != "content-type"],
            is_verbatim=self.is_verbatim,
        )

    def __str__(self) -> str:
        return f"{self.method} {self.target.partition('?')[0][:200]}"


@dataclass
class Replica:
    """What one server process has been sent.

    Attributes:
        has: Each adapter, pause and released memory that it may have, with the update that did so.
            Only these are ever undone: to resume memory that was never released ends SGLang 0.5.
        applied: The updates that it is known to have carried out.
    """

    has: dict[Part, Update] = field(default_factory=dict)
    applied: dict[Key, Update] = field(default_factory=dict)

    def parts_of(self, topic: str) -> list[str]:
        return [part for its_topic, part in list(self.has) if its_topic == topic]

    @property
    def is_asleep(self) -> bool:
        return _is_asleep(list(self.has))


class Record:
    """The updates that still matter, in their order.

    A sleep stays, with the undos that have ended parts of it, until all of it has ended.

    Attributes:
        trainer: The sender of the last weights or adapter, once it has replaced some of its own.
            A process that sends each only once, such as `curl`, says nothing about the run's life.
    """

    def __init__(self, latest: int = 0, updates: Collection[Update] = ()) -> None:
        self.latest, self._updates = latest, list(updates)
        self.trainer: Sender | None = None

    def __iter__(self) -> Iterator[Update]:
        return iter(self._updates)

    @property
    def is_asleep(self) -> bool:
        return _is_asleep(self._in_force())

    @property
    def holds(self) -> list[Update]:
        """What keeps the replicas from generating."""
        is_asleep = self.is_asleep
        return [u for u in self if u.effect == "hold" and (u.topic != "sleep" or is_asleep)]

    def has_room_for(self, update: Update) -> bool:
        others = [other for other in self if other.key != update.key]
        size = sum(len(each.body or b"") for each in (*others, update))
        is_small = len(others) < _MOST_UPDATES and size <= _MOST_RECORD_BYTES
        return is_small or update.topic in ("pause", "sleep") or self._undoes_any(update)

    def add(self, update: Update) -> None:
        self.latest += 1
        if update.topic in ("pause", "sleep"):
            rest = {part for topic, part in self._in_force() if topic == update.topic}
            rest -= set(update.parts)
            outdated = [u for u in self if u.topic == update.topic and not rest]
            is_kept = update.effect == "hold" or (bool(rest) and self._undoes_any(update))
        else:
            same = (u for u in self if u.topic == update.topic)
            outdated = [u for u in same if update.parts in ((), u.parts)]
            # An adapter that we never loaded has come with the server's own command line.
            is_kept = not self._undoes_any(update)
            if update.topic in MODEL_TOPICS:
                earlier = [self.trainer, *(u.sender for u in outdated)]
                self.trainer = update.sender if update.sender in earlier else None
        self._updates = [u for u in self if u not in outdated and u.key != update.key]
        self._updates += [update] * is_kept

    def lacking(self, replica: Replica) -> list[Update] | None:
        """What to send it, in order. None if that must wait for the end of a sleep."""
        missed = [u for u in self if replica.applied.get(u.key) is not u]
        in_force, wake = self._in_force(), []
        its_sleep = next((u for u in self if u.topic == "sleep"), None)
        if (released := replica.parts_of("sleep")) and (its_sleep is None or its_sleep in missed):
            if self.is_asleep:  # the trainer has its memory
                return None
            wake = [replica.has["sleep", released[0]].undoing(released)]
        undo = {
            topic: [
                replica.has[topic, part].undoing([part])
                for part in replica.parts_of(topic)
                if (topic, part) not in in_force
            ]
            for topic in ("adapter", "pause")
        }
        # Paused generations go on with the new weights, and a cache is busy until they have ended.
        states = [u for u in missed if u.effect != "flush"]
        flushes = [u for u in missed if u.effect == "flush"]
        return [*wake, *undo["adapter"], *states, *undo["pause"], *flushes]

    def _in_force(self) -> set[Part]:
        parts = set[Part]()
        for update in self:
            if update.effect == "undo":
                parts.difference_update(update.named_parts)
            elif update.undone_by:
                parts.update(update.named_parts)
        return parts

    def _undoes_any(self, update: Update) -> bool:
        return update.effect == "undo" and not self._in_force().isdisjoint(update.named_parts)


def _is_asleep(parts: Collection[Part]) -> bool:
    return any(part[0] == "sleep" and part != _NEEDLESS_MEMORY for part in parts)
