"""What is known of a factory's hangs. Its wrappers in a process share that, and so do a pool's."""

from __future__ import annotations

import json
import weakref

from envpool_mgr._pool import client
from envpool_mgr._pool.info import PoolInfo

_NOTE = "hangs"


class Hangs:
    """What its envs have shown.

    Attributes:
        are_proved: A call has had all of its time, and has never answered.
        honest_pause: The longest step that was cut, and has then answered after all.
    """

    def __init__(self, pool: PoolInfo | None) -> None:
        self._pool, self.are_proved, self.honest_pause = pool, False, 0.0

    def note(self, *, are_proved: bool = False, honest_pause: float = 0.0) -> None:
        if self._add(are_proved, honest_pause) and self._pool is not None:
            note = json.dumps([self.are_proved, self.honest_pause])
            client.remember(self._pool, _NOTE, note.encode())

    async def catch_up(self) -> None:
        """With what other processes have seen. It waits only briefly for the pool."""
        if self._pool is not None and (note := await client.recall_briefly(self._pool, _NOTE)):
            self._add(*json.loads(note))

    def _add(self, are_proved: bool, honest_pause: float) -> bool:
        before = self.are_proved, self.honest_pause
        self.are_proved, self.honest_pause = (
            max(before[0], are_proved),
            max(before[1], honest_pause),
        )
        return before != (self.are_proved, self.honest_pause)


_shared = weakref.WeakValueDictionary[object, Hangs]()


def hangs_of(factory: object, pool: PoolInfo | None) -> Hangs:
    return _shared.setdefault(pool.address if pool else factory, Hangs(pool))
