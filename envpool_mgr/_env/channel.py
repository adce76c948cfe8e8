"""The pipes between a wrapper and its env's process. They wake faster than a socket does."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from io import FileIO
from time import monotonic

from envpool_mgr._forks import after_fork, no_forks

# A step that is wholly in shared memory is one of these bytes. Anything else has a length and a
# body, which is never as short.
STEP, STEP_WITH_INFO = b"s", b"i"
SIGNALS = (STEP, STEP_WITH_INFO)
_BODY = b"b"
_HEADER = 9
# Few enough bytes for Python's small-object allocator.
_FIRST_READ = 448
_GRACE_SECONDS = 0.5
_SLICE_SECONDS = 0.5
# To sleep and be woken costs more than a quick env's step. So a wrapper whose last wait was this
# short stays awake for as long. A slow env costs it no processor time.
_SPIN_SECONDS = 150e-6


def framed(body: bytes) -> bytes:
    return _BODY + len(body).to_bytes(_HEADER - 1, "little") + body


def _private(fd: int, mode: str) -> FileIO:
    return after_fork(FileIO(fd, mode), FileIO.close)


def _is_whole(message: bytearray) -> bool:
    return len(message) >= _HEADER + int.from_bytes(message[1:_HEADER], "little")


class WrapperEnd:
    """Each side sends only in its turn, so there is never more than one message on the way.

    `TimeoutError` means that the deadline has passed, and `ConnectionError` that the other side has
    gone, or that `interrupt` was called.
    """

    def __init__(self) -> None:
        with no_forks:
            requests, replies = os.pipe(), os.pipe()
            # We keep their reading end open too, so that a write never raises SIGPIPE.
            self.their_in, self._out = _private(requests[0], "r"), _private(requests[1], "w")
            self._in, self.their_out = _private(replies[0], "r"), _private(replies[1], "w")
        self._alarm = _private(os.eventfd(0), "w")
        self._lock = threading.RLock()
        self._is_quick = False
        for ours in (requests[1], replies[0]):
            os.set_blocking(ours, False)
        self._readable, self._writable = select.poll(), select.poll()
        self._writable.register(self._out, select.POLLOUT)
        for poller in (self._readable, self._writable):
            poller.register(self._in, select.POLLIN)
            poller.register(self._alarm, select.POLLIN)
        # For a message of one byte, which always fits.
        self.signal = self._out.write

    def send(self, message: bytes, deadline: float) -> None:
        rest = memoryview(message)
        while rest := rest[self._out.write(rest) or 0 :]:
            ready = self._writable.poll(max(0.0, deadline - monotonic()) * 1000)
            if not ready:
                raise TimeoutError
            if ready != [(self._out.fileno(), select.POLLOUT)]:
                raise ConnectionError("the other side has closed")

    def receive(self, deadline: float) -> bytes | bytearray:
        """A signal, or a body."""
        data = self._in.read(_FIRST_READ) or self._await(deadline)
        if data in SIGNALS:
            return data
        message = bytearray(data)
        while not _is_whole(message):
            # We may have been busy with another env, and this one cannot send more than we read.
            message += self._read(max(deadline, monotonic() + _GRACE_SECONDS), 2**16)
        del message[:_HEADER]
        return message

    def interrupt(self) -> None:
        """From any thread: ends every wait, from now on."""
        with self._lock, contextlib.suppress(ValueError):  # it is closed
            os.eventfd_write(self._alarm.fileno(), 1)

    def close(self) -> None:
        with self._lock:
            for file in (self.their_in, self._out, self._in, self.their_out, self._alarm):
                file.close()

    def _await(self, deadline: float) -> bytes:
        awake_until = monotonic() + _SPIN_SECONDS
        while self._is_quick and monotonic() < awake_until:
            os.sched_yield()
            if data := self._in.read(_FIRST_READ):
                return data
        data = self._read(deadline, _FIRST_READ)
        self._is_quick = monotonic() < awake_until
        return data

    def _read(self, deadline: float, most: int) -> bytes:
        # In slices: a Ctrl-C that comes just before the call, or to another thread, misses it.
        while not self._readable.poll(min(max(deadline - monotonic(), 0), _SLICE_SECONDS) * 1000):
            if monotonic() >= deadline:
                raise TimeoutError
        if not (data := self._in.read(most)):
            raise ConnectionError("the other side has closed")
        return data


class ChildEnd:
    """It blocks. `ConnectionError` means that the wrapper has gone."""

    def __init__(self, requests: int, replies: int) -> None:
        self._in, self._out = _private(requests, "r"), _private(replies, "w")
        self.signal = self._out.write

    def send(self, message: bytes) -> None:
        rest = memoryview(message)
        while rest:
            rest = rest[self._out.write(rest) :]

    def receive(self) -> bytes | bytearray:
        data = self._in.read(_FIRST_READ)
        if data == STEP:
            return data
        message = bytearray(data)
        while data and not _is_whole(message):
            message += (data := self._in.read(2**16))
        if not data:
            raise ConnectionError("the other side has closed")
        del message[:_HEADER]
        return message
