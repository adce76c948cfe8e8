"""All that is needed to run the present episode again."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from envpool_mgr._env.digests import Digest

if TYPE_CHECKING:
    from envpool_mgr._env.child.carried import Saved

MOST_STEPS, MOST_BYTES = 100_000, 32 * 2**20
# Its size is estimated from one entry in so many, or more often if they are large.
_LOOK_ENTRIES, _LOOK_BYTES = 256, 2**20


class Call(NamedTuple):
    """An operation on the env other than a step."""

    operation: str
    args: tuple[Any, ...]


class Start(NamedTuple):
    """What a new env needs to be as this one was just before its reset."""

    attributes: dict[str, Any]
    calls: list[Call]
    carried: Saved | None


class Snapshot(NamedTuple):
    # How many steps came before it.
    steps: int
    state: bytes


class Recording:
    """The healthy step appends to the lists itself, and calls `look` when `look_at` is reached.

    Attributes:
        entries: The actions that have worked, and the `Call`s between them.
        digests: With `resume`, one for each of those actions.
        first: The digest of the reset.
        dropped: How many steps from the start are gone, since a snapshot has made up for them.
        gap: Why it is of no use, if it is not.
    """

    first: Digest

    def __init__(self, seed: int | None, options: Any, start: Start) -> None:
        self.seed, self.options, self.start = seed, options, start
        self.entries: list[Any] = []
        self.digests: list[Digest] = []
        self.snapshot: Snapshot | None = None
        self.gap: str | None = None
        self.look_at = 1
        self.dropped = self._measured = self._bytes = 0

    def add_call(self, call: Call, news: Mapping[str, Any]) -> None:
        self.look(news)
        self.entries.append(call)
        self.look(news)

    def take_snapshot_from(self, news: Mapping[str, Any]) -> None:
        self.snapshot = news.get("snapshot") or self.snapshot

    def look(self, news: Mapping[str, Any]) -> None:
        """Keeps it within its limits."""
        size = 1 + sum(map(_size, self.entries[-1:] + self.digests[-1:]))
        self._bytes += size * (len(self.entries) - self._measured)
        if self.gap is None and self._is_too_large():
            self.take_snapshot_from(news)
            before, self.entries, self.digests = len(self.entries), *self.to_replay()
            self.dropped = self.snapshot.steps if self.snapshot else 0
            self._bytes = self._bytes * len(self.entries) // before
            if self._is_too_large():
                self.gap = f"it is longer than {MOST_STEPS} steps or {MOST_BYTES // 2**20} MiB"
        if self.gap is not None:
            self.entries, self.digests, self._bytes = [], [], 0
        self._measured = len(self.entries)
        self.look_at = self._measured + max(1, min(_LOOK_BYTES // size, _LOOK_ENTRIES))

    def to_replay(self) -> tuple[list[Any], list[Digest]]:
        """What follows the snapshot, after the attributes that were set before it."""
        if self.snapshot is None:
            return self.entries, self.digests
        skipped = self.snapshot.steps - self.dropped
        steps = [at for at, entry in enumerate(self.entries) if type(entry) is not Call]
        first = steps[skipped]  # it was taken as that step began
        calls = (entry for entry in self.entries[:first] if type(entry) is Call)
        attributes = {call.args[0]: call for call in calls if call.operation == "set_attr"}
        return [*attributes.values(), *self.entries[first:]], self.digests[skipped:]

    def calls_up_to(self, operation: str, actions: Sequence[Any]) -> list[Call] | None:
        """All from the env's start to the step or reset that has failed, if that is known."""
        if self.gap or self.dropped or operation not in ("step", "reset"):
            return None
        entries = [*self.entries, actions[-1]] if operation == "step" else []
        return [
            *(Call("set_attr", (*pair, True)) for pair in self.start.attributes.items()),
            *self.start.calls,
            Call("reset", (self.seed, self.options)),
            *(entry if type(entry) is Call else Call("step", (entry,)) for entry in entries),
        ]

    def _is_too_large(self) -> bool:
        return len(self.entries) > MOST_STEPS or self._bytes > MOST_BYTES


def _size(value: Any, depth: int = 8) -> int:
    if isinstance(value, Mapping | tuple | list) and depth:
        items = value.values() if isinstance(value, Mapping) else value
        return sys.getsizeof(value) + sum(_size(item, depth - 1) for item in items)
    return sys.getsizeof(value) + (0 if type(value) is np.ndarray else getattr(value, "nbytes", 0))
