"""A gRPC stream on which each exchange has a deadline."""

from __future__ import annotations

import queue
import threading
from typing import Any

import grpc

from envpool_mgr import _clock
from envpool_mgr._rpc import schema


class Stream:
    """gRPC has deadlines only for a whole stream, so a thread cancels this one when it is late."""

    def __init__(self, channel: grpc.Channel, metadata: Any, shortest_timeout: float) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        run: Any = channel.stream_stream(f"/{schema.SERVICE}/Run")
        self._call = run(iter(self._requests.get, None), metadata=metadata)
        self._deadline: float | None = None
        self._late = False
        self._closed = threading.Event()
        watch = threading.Thread(
            target=self._watch, args=(shortest_timeout,), name="envpool-deadline", daemon=True
        )
        watch.start()

    def exchange(self, request: bytes, timeout: float) -> bytes:
        """Raises `TimeoutError`, `ConnectionError` or `grpc.RpcError`, and is then closed."""
        self._deadline = _clock.now() + timeout
        self._requests.put(request)
        try:
            reply: bytes = next(self._call)
        except BaseException as error:
            self.close()
            if self._late:
                raise TimeoutError(f"no answer within {timeout:g} s") from None
            if isinstance(error, StopIteration):
                raise ConnectionError("the server ended the stream") from None
            raise
        finally:
            self._deadline = None
        return reply

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        self._closed.set()
        self._requests.put(None)
        self._call.cancel()

    def _watch(self, shortest_timeout: float) -> None:
        # No exchange that begins during a nap can be due before its end, so none has to wake us.
        nap = shortest_timeout
        while not self._closed.wait(nap):
            deadline = self._deadline
            nap = shortest_timeout
            if deadline is not None:
                nap = min(nap, deadline - _clock.now())
            if nap <= 0:
                self._late = True
                self._call.cancel()
                return
