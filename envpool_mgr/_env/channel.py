"""The socket between a wrapper and its env's process."""

from __future__ import annotations

import select
import socket
from time import monotonic

# A step that is wholly in shared memory is this one byte. Anything else has a length and a body.
_SIGNAL = b"s"
_BODY = b"b"
_HEADER = 9
_GRACE_SECONDS = 0.5


class Channel:
    """Each side sends only in its turn, so there is never more than one message on the way.

    With a `deadline` the socket must be non-blocking, and `TimeoutError` is raised when it has
    passed. Without one it must be blocking. `ConnectionError` means that the other side has gone.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(sock, select.POLLIN)
        self._writable.register(sock, select.POLLOUT)

    def send(self, body: bytes | None, deadline: float | None = None) -> None:
        if body is None:
            self.socket.send(_SIGNAL, socket.MSG_NOSIGNAL)
            return
        rest = memoryview(_BODY + len(body).to_bytes(_HEADER - 1, "little") + body)
        while rest := rest[self.socket.send(rest, socket.MSG_NOSIGNAL) :]:
            _wait(self._writable, deadline)

    def receive(self, deadline: float | None = None) -> bytes | bytearray | None:
        data = self._read(deadline)
        if data == _SIGNAL:
            return None
        buffer = bytearray(data)
        while len(buffer) < _HEADER + int.from_bytes(buffer[1:_HEADER], "little"):
            # We may have been busy with another env, and this one cannot send more than we read.
            buffer += self._read(deadline and max(deadline, monotonic() + _GRACE_SECONDS), 2**18)
        del buffer[:_HEADER]
        return buffer

    def _read(self, deadline: float | None, most: int = 480) -> bytes:
        # By default few enough bytes for Python's small-object allocator.
        _wait(self._readable, deadline)
        data = self.socket.recv(most)
        if not data:
            raise ConnectionError("the other side has closed")
        return data


def _wait(poller: select.poll, deadline: float | None) -> None:
    if deadline is not None and not poller.poll(max(0.0, deadline - monotonic()) * 1000):
        raise TimeoutError
