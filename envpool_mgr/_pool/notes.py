"""What a pool remembers for its holders, such as the spaces of an env."""

from __future__ import annotations

from collections import OrderedDict

_MAX_NOTES = 64


class Notes:
    """A note goes with the last process that has written or read it.

    A served pool outlives many runs, and what one run has found out need not hold for the next.
    """

    def __init__(self) -> None:
        self._notes: OrderedDict[str, tuple[bytes, set[int]]] = OrderedDict()

    def write(self, key: str, value: bytes, holder: int) -> None:
        _, holders = self._notes.pop(key, (value, set()))
        self._notes[key] = value, holders | {holder}
        if len(self._notes) > _MAX_NOTES:
            self._notes.popitem(last=False)

    def read(self, key: str, holder: int | None = None) -> bytes | None:
        value, holders = self._notes.get(key, (None, set()))
        if holder is not None:
            holders.add(holder)
        return value

    def holder_left(self, holder: int) -> None:
        for key, (_, holders) in list(self._notes.items()):
            holders.discard(holder)
            if not holders:
                del self._notes[key]
