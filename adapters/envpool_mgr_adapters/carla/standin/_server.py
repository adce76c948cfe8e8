"""The stand-in's two ports, and its faults."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgpack

from envpool_mgr_adapters.carla.standin._simulator import ASYNCHRONOUS_DELTA, Simulator

HOST = "127.0.0.1"
_MAX_MESSAGE_BYTES = 16 * 2**20
# A subscriber that is this far behind loses frames, as with CARLA.
_MAX_BACKLOG_BYTES = 64 * 2**20
# The real server answers these off the game thread.
_OFF_THREAD = ("version", "get_available_maps")
_SIGNALS = {"crash": signal.SIGKILL, "freeze": signal.SIGSTOP}


class _Server:
    def __init__(self, stream_port: int, release: str) -> None:
        self._simulator = Simulator(release, stream_port, self._publish)
        self._subscribers: defaultdict[int, set[asyncio.StreamWriter]] = defaultdict(set)
        self._fault = "none"

    def set_fault(self, fault: str) -> None:
        if fault in _SIGNALS:
            os.kill(os.getpid(), _SIGNALS[fault])
        else:
            self._fault = fault
            self._simulator.wrong_layout = fault == "other_release"

    async def run_clock(self) -> None:
        while True:
            await asyncio.sleep(ASYNCHRONOUS_DELTA)
            if not self._simulator.is_synchronous and self._fault != "stuck_game_thread":
                self._simulator.advance()

    async def on_caller(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        unpacker = msgpack.Unpacker(max_buffer_size=_MAX_MESSAGE_BYTES)
        # What is not CARLA's protocol ends that connection, and nothing else.
        broken = (OSError, TypeError, ValueError, msgpack.UnpackException)
        with contextlib.closing(writer), contextlib.suppress(*broken):
            while data := await reader.read(65536):
                unpacker.feed(data)
                for _, number, method, (_, *args) in unpacker:
                    self._call(writer, number, method, args)
                await writer.drain()

    async def on_subscriber(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            stream = int.from_bytes(await reader.readexactly(4), "little")
            self._subscribers[stream].add(writer)
            try:
                await reader.read(1)  # to unsubscribe, it closes
            finally:
                self._subscribers[stream].discard(writer)
                if not self._subscribers[stream]:
                    del self._subscribers[stream]

    def _call(
        self, writer: asyncio.StreamWriter, number: int, method: str, args: list[Any]
    ) -> None:
        simulator = self._simulator
        if method == "standin_fault":
            writer.write(msgpack.packb([1, number, None, [[1, True]]]))
            self.set_fault(*args)
            return
        if self._fault == "stuck_game_thread" and method not in _OFF_THREAD:
            return
        if self._fault == "crash_in_traffic_step" and method == "apply_batch":
            self.set_fault("crash")
        try:
            reply = [1, number, None, simulator.answer(method, args)]
        except (NotImplementedError, LookupError, TypeError, ValueError) as error:
            print(f"{method} failed: {error!r}", flush=True)
            reply = [1, number, str(error), None]
        writer.write(msgpack.packb(reply))
        ticks = method == "tick_cue" or (method == "apply_batch" and args[1])
        if ticks and simulator.is_synchronous:
            simulator.advance()

    def _publish(self, stream: int, make: Callable[[], bytes]) -> None:
        if stream in self._subscribers and self._fault != "silent_stream":
            data = make()
            for writer in self._subscribers[stream]:
                behind = writer.transport.get_write_buffer_size() > _MAX_BACKLOG_BYTES
                if not (behind or writer.is_closing()):
                    writer.write(data)


async def serve(port: int, release: str, fault: str) -> None:
    server = _Server(port + 1, release)
    async with (
        await asyncio.start_server(server.on_subscriber, HOST, port + 1),
        await asyncio.start_server(server.on_caller, HOST, port),
    ):
        print(f"A stand-in for CARLA {release} listens on {HOST}:{port}", flush=True)
        server.set_fault(fault)
        await server.run_clock()
