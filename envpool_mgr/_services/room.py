"""A limit on the bytes that the gateway holds for its clients."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from envpool_mgr._clock import now
from envpool_mgr._errors import PoolUnavailable

# So much of each body is not counted, so small requests never wait for large ones.
FREE_BYTES = 64 * 1024
# While others wait for room, a client that has not moved a byte for so long is dropped.
_STALL_SECONDS = 5.0
_LOOK_SECONDS = 0.05


class Room:
    """One body at a time may pass the limit. Otherwise those that are half read would jam."""

    def __init__(self, limit: int, patience: float) -> None:
        self.limit, self.patience, self.held = limit, patience, 0
        self.overflowing: Share | None = None
        self.queue = asyncio.Lock()
        # The shares that wait for their client: since when, and how to drop it.
        self.stalls: dict[Share, tuple[float, Callable[[], None]]] = {}

    def drop_stalled(self) -> None:
        for share, (since, drop) in list(self.stalls.items()):
            if now() - since > _STALL_SECONDS and share.size > FREE_BYTES:
                del self.stalls[share]
                drop()


class Share:
    """What one request holds of a room, until the end of its `with` block."""

    def __init__(self, room: Room) -> None:
        self._room: Room | None = room
        self.size = self._counted = 0
        self._waited = 0.0
        self._waiting_since: float | None = None

    def __enter__(self) -> Share:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if (room := self._room) is not None:
            room.held -= self._counted
            room.overflowing = None if room.overflowing is self else room.overflowing
        self._room = None

    @property
    def waited(self) -> float:
        return self._waited + (0.0 if self._waiting_since is None else now() - self._waiting_since)

    async def grow_to(self, size: int) -> None:
        """Waits for room. Raises `PoolUnavailable` if there is none in time."""
        self.size, room = max(self.size, size), self._room
        if room is None or size <= max(FREE_BYTES, self._counted):
            return
        if room.overflowing is not self:
            self._waiting_since = now()
            try:
                async with room.queue:
                    await self._await_room(room, size)
            finally:
                self._waited, self._waiting_since = self.waited, None
        if self._room is room and size > self._counted:
            room.held, self._counted = room.held + size - self._counted, size

    @contextlib.contextmanager
    def awaiting_client(self, drop: Callable[[], None]) -> Iterator[None]:
        stalls = {} if self._room is None else self._room.stalls
        stalls[self] = now(), drop
        try:
            yield
        finally:
            stalls.pop(self, None)

    async def _await_room(self, room: Room, size: int) -> None:
        while self._room is room and room.held + size - self._counted > room.limit:
            if room.overflowing is None:
                room.overflowing = self
                return
            if self.waited > room.patience:
                raise PoolUnavailable("The gateway holds as much as max_held_bytes allows.")
            room.drop_stalled()
            await asyncio.sleep(_LOOK_SECONDS)
