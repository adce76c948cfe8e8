"""One episode, with all that is needed to run it again."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from envpool_mgr._env.digests import Digest, Digester
from envpool_mgr._env.faults import Step
from envpool_mgr._env.setup import Call, Carried, Change, Setup, size_of

MOST_STEPS, MOST_BYTES = 100_000, 32 * 2**20
# Its size is estimated from one entry in so many, or more often if they are large.
_LOOK_ENTRIES, _LOOK_BYTES = 256, 2**20
_FIRST_LOOK, _RECENT_ACTIONS = 16, 10
_UNCHANGING = frozenset([int, float, bool, str, bytes, np.int64, np.int32, np.float32, np.float64])


def copy_of(value: Any) -> Any:
    """`value` as it is now, whatever the caller does to it later."""
    kind = type(value)
    if kind in _UNCHANGING:
        return value
    if kind is np.ndarray:
        return value.copy()
    try:
        if kind is dict:  # deepcopy would take as long as a quick env's whole step
            return {key: copy_of(item) for key, item in value.items()}
        return copy.deepcopy(value)
    except Exception:  # it cannot be copied, which must not cost the step
        return value


class Snapshot(NamedTuple):
    # How many steps came before it.
    steps: int
    state: bytes


class Recording:
    """To save a call, the healthy step appends its action to `entries` itself.

    Attributes:
        entries: The actions that were sent, and the `Change`s between them.
        due_at: Once there are so many entries, a step that has worked is passed to `add_result`.
        first: With `resume`, the digest of the reset.
        gap: Why it cannot be run again, if it cannot.
    """

    first: Digest

    def __init__(self, seed: int | None, options: Any, setup: Setup, digester: Digester | None):
        self.seed, self.options, self.setup, self.digester = seed, copy_of(options), setup, digester
        self.entries: list[Any] = []
        self.snapshot: Snapshot | None = None
        self.gap: str | None = None
        self._digests: list[Digest] = []
        self._look_at, self.due_at = _FIRST_LOOK, 0 if digester else _FIRST_LOOK
        # How many steps from the start are gone, since a snapshot has made up for them.
        self._dropped = self._measured = self._bytes = 0

    def begin(self, reset: Step, carried: Carried | None) -> None:
        """`carried` is as the reset has found it."""
        if self.digester is not None:
            self.setup, self.first = self.setup._replace(carried=carried), self.digester.of(reset)
            self.due_at = 0

    def fill(self, entries: list[Any], digests: list[Digest], snapshot: Snapshot | None) -> None:
        """With what another has given `to_replay`. The first digest is that of the reset."""
        self.entries, self.snapshot, (self.first, *self._digests) = entries, snapshot, digests
        self._dropped = snapshot.steps if snapshot else 0

    @property
    def is_in_step(self) -> bool:
        """With `resume`: whether the last action still lacks its result."""
        return sum(type(entry) is not Change for entry in self.entries) > len(self._digests)

    def add_result(self, step: Step, snapshot: Snapshot | None) -> None:
        if self.digester is not None:
            try:
                self._digests.append(self.digester.of(step))
            except Exception:
                self.gap = "resume_key has raised"
                raise
        self.snapshot = snapshot or self.snapshot
        if len(self.entries) >= self._look_at:
            self._keep_within_limits()

    def add_changes(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self._keep_within_limits()
            self.entries.append(change)
            self._keep_within_limits()

    def spoil(self, why: str) -> None:
        self.gap = why

    def take_last_action(self) -> Any:
        return self.entries.pop()

    def recent_actions(self) -> list[Any]:
        return [entry for entry in self.entries if type(entry) is not Change][-_RECENT_ACTIONS:]

    def to_replay(self) -> tuple[list[Any], list[Digest]]:
        """What follows the snapshot, after the changes that came before it."""
        if self.snapshot is None:
            return self.entries, self._digests
        skipped = self.snapshot.steps - self._dropped
        steps = [at for at, entry in enumerate(self.entries) if type(entry) is not Change]
        first = steps[skipped]  # it was taken as that step began
        before = Setup().then(entry for entry in self.entries[:first] if type(entry) is Change)
        return [*before.changes, *self.entries[first:]], self._digests[skipped:]

    def calls(self) -> list[Call] | None:
        """All that a new env is asked up to the last entry, if that is known."""
        if self.gap or self._dropped:
            return None
        return [
            *(change.call for change in self.setup.changes),
            Call("reset", (self.seed, self.options)),
            *(
                each.call if type(each) is Change else Call("step", (each,))
                for each in self.entries
            ),
        ]

    def _keep_within_limits(self) -> None:
        size = 1 + sum(map(size_of, self.entries[-1:] + self._digests[-1:]))
        self._bytes += size * (len(self.entries) - self._measured)
        if self.gap is None and self._is_too_large():
            before, self.entries, self._digests = len(self.entries), *self.to_replay()
            self._dropped = self.snapshot.steps if self.snapshot else 0
            self._bytes = self._bytes * len(self.entries) // before
            if self._is_too_large():
                self.gap = f"it is longer than {MOST_STEPS} steps or {MOST_BYTES // 2**20} MiB"
        if self.gap is not None:
            self.entries, self._digests, self._bytes = self.recent_actions(), [], 0
        self._measured = len(self.entries)
        self._look_at = self._measured + max(1, min(_LOOK_BYTES // size, _LOOK_ENTRIES))
        self.due_at = self._look_at if self.digester is None else 0

    def _is_too_large(self) -> bool:
        return len(self.entries) > MOST_STEPS or self._bytes > MOST_BYTES
