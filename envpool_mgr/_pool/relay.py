"""Carries holders' connections from other machines, over any transport that keeps order.

A holder talks to its node's `Relay` as it would to a pool, so it needs no cluster library, may be
forked, and is known to be dead when its socket closes. The `Switchboard` is the pool's end.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from envpool_mgr import _clock
from envpool_mgr._backends.process import is_frozen
from envpool_mgr._loop_thread import call_from_thread
from envpool_mgr._pool import messages
from envpool_mgr._pool.pool import Pool, owner_of
from envpool_mgr._pool.registry import own_folder

# A connection's number, and its next bytes or how it has ended.
Packet = tuple[int, bytes | Literal["closed", "silent"]]

_MAX_PACKETS = 4096


class Relay:
    """Listens at `address`, in a private folder. All of it runs on one event loop."""

    def __init__(self, address: str, lease_timeout: float) -> None:
        self._path, self._lease_timeout = Path(address), lease_timeout
        self._packets = asyncio.Queue[Packet](_MAX_PACKETS)
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._numbers = itertools.count()

    async def start(self) -> None:
        own_folder(self._path.parent, "Remove it.")
        self._server = await asyncio.start_unix_server(self._serve, self._path, backlog=1024)
        self._path.chmod(0o600)
        Path(f"{self._path}.closed").unlink(missing_ok=True)

    async def pull(self, timeout: float) -> list[Packet]:
        """What holders have said, waiting up to `timeout` for the first word."""
        if self._server.is_serving() and not self._path.exists():  # as after a cleaner of /tmp
            self._server.close()
            await self.start()
        first = asyncio.ensure_future(self._packets.get())
        await asyncio.wait([first], timeout=timeout)
        if first.cancel():
            return []
        return [first.result(), *(self._packets.get_nowait() for _ in range(self._packets.qsize()))]

    def push(self, packets: list[Packet]) -> None:
        """Passes on what the pool has said."""
        for number, data in packets:
            if (writer := self._writers.get(number)) is None:
                continue
            is_deaf = writer.transport.get_write_buffer_size() > messages.MAX_BACKLOG_BYTES
            if isinstance(data, bytes) and not is_deaf:
                writer.write(data)
            else:
                writer.transport.abort()

    def close(self) -> None:
        """Tells this node's holders, also later ones, that the pool will not come back."""
        Path(f"{self._path}.closed").touch()
        self._server.close()
        self._path.unlink(missing_ok=True)
        for writer in self._writers.values():
            writer.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        number = next(self._numbers)
        self._writers[number] = writer
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        copying = asyncio.ensure_future(self._copy(number, reader))
        awake_at = _clock.now()
        while not copying.done() and _clock.now() - awake_at < self._lease_timeout:
            await asyncio.wait([copying], timeout=min(1.0, self._lease_timeout / 4))
            if not is_frozen(struct.unpack("3i", peer)[0]):
                awake_at = _clock.now()
        is_silent = copying.cancel()
        self._writers.pop(number).transport.abort()
        await self._packets.put((number, "silent" if is_silent else "closed"))

    async def _copy(self, number: int, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                await self._packets.put((number, data))


class Switchboard:
    """Connects one relay's holders to a pool of this process. Any thread may call it.

    `send` gets what the pool says, on the pool's thread, and must not block.
    """

    def __init__(self, pool: Pool, send: Callable[[Packet], None]) -> None:
        self._owner, self._send = owner_of(pool), send
        self._holders: dict[int, tuple[int, messages.Unpacker[messages.Request]]] = {}

    def feed(self, packets: list[Packet]) -> None:
        call_from_thread(self._owner.loop, lambda: self._take(packets))

    def close(self) -> None:
        """The relay is out of reach, and its holders may still be running."""
        call_from_thread(
            self._owner.loop, lambda: self._take([(number, "silent") for number in self._holders])
        )

    def _take(self, packets: list[Packet]) -> None:
        runtime = self._owner.runtime
        for number, data in packets:
            if number not in self._holders:
                self._holders[number] = self._connect(number), messages.Unpacker(messages.Request)
            holder, unpacker = self._holders[number]
            if not isinstance(data, bytes):
                del self._holders[number]
                runtime.disconnect(holder, is_unsure=data == "silent")
                continue
            try:
                requests = list(unpacker.feed(data))
            except msgspec.DecodeError:
                requests = []
                self._send((number, "closed"))
            for request in requests:
                runtime.receive(holder, request)

    def _connect(self, number: int) -> int:
        return self._owner.runtime.connect(
            lambda reply: self._send((number, messages.pack_reply(reply)))
        )
