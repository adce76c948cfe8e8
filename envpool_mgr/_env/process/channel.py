"""The pipes between a wrapper and its env's process. They wake faster than a socket does.

Each side sends only in its turn, and a message that is too long for one atomic write goes through
a file in memory. So no send ever waits, even for a frozen reader, and no message arrives in part.
"""

from __future__ import annotations

import os
import select
import signal
from io import FileIO
from time import monotonic
from typing import NamedTuple

from envpool_mgr._env.faults import Symptom
from envpool_mgr._env.messages import News, Sources
from envpool_mgr._env.process.portable import Warned
from envpool_mgr._env.process.shared_values import Pickled
from envpool_mgr._env.script_settings import Logged
from envpool_mgr._forks import after_fork, no_forks

# Writes every thread's stack and ends the process, even while native code holds the GIL.
DUMP_SIGNAL = signal.SIGUSR2
# A step that is wholly in shared memory is one of these bytes. Any other message is a pickle: of a
# `Call` one way, and of a `Reply` the other.
STEP, STEP_WITH_INFO = b"s", b"i"
_IN_MAILBOX = b"m"
# Few enough bytes for Python's small-object allocator.
_MOST_IN_PIPE = 448
# To sleep and be woken costs more than a quick env's step. So a wrapper whose last wait was this
# short stays awake for as long. A slow env costs it no processor time.
_SPIN_SECONDS = 150e-6


class Reply(NamedTuple):
    """It has a `step`, or else a pickled `value`, which with a `symptom` is the exception."""

    warnings: list[Warned]
    records: list[Logged]
    news: News
    sources: Sources
    # The folders that the env has added to `sys.path` since the last reply.
    import_path: list[str]
    # What shared memory could not carry of the results; whether there is an info; and of that.
    step: tuple[Pickled | None, bool, Pickled | None] | None = None
    value: bytes = b""
    symptom: Symptom | None = None


def _private(fd: int, mode: str) -> FileIO:
    return after_fork(FileIO(fd, mode), FileIO.close)


class End:
    """The env's end, which blocks to receive."""

    def __init__(self, incoming: int, outgoing: int, mailbox: int) -> None:
        self._in, self._out = _private(incoming, "r"), _private(outgoing, "w")
        self._mailbox = mailbox
        self.signal = self._out.write

    def send(self, message: bytes) -> None:
        if len(message) > _MOST_IN_PIPE:
            with open(self._mailbox, "wb", closefd=False) as mailbox:
                mailbox.seek(0)
                mailbox.write(message)
            message = _IN_MAILBOX
        self._out.write(message)

    def receive(self) -> bytes | None:
        """The next message. It is empty if the other side has gone."""
        message = self._in.read(_MOST_IN_PIPE)
        return self._empty_mailbox() if message == _IN_MAILBOX else message

    def _empty_mailbox(self) -> bytes:
        with FileIO(self._mailbox, "r+", closefd=False) as mailbox:
            mailbox.seek(0)
            message = mailbox.readall()
            mailbox.truncate(0)
        return message


class WrapperEnd(End):
    """The wrapper's end. `receive` gives None if no message has come in `patience` seconds."""

    def __init__(self, mailbox: int) -> None:
        with no_forks:
            theirs, outgoing = os.pipe()
            try:
                incoming, their_out = os.pipe()
            except OSError:
                os.close(theirs)
                os.close(outgoing)
                raise
            super().__init__(incoming, outgoing, mailbox)
            # We keep their reading end open too, so that a write never raises SIGPIPE.
            self.their_in, self.their_out = _private(theirs, "r"), _private(their_out, "w")
        self.file = incoming
        os.set_blocking(incoming, False)
        self._is_quick = False
        self._readable = select.poll()
        self._readable.register(incoming, select.POLLIN)

    def receive(self, patience: float = 0.0) -> bytes | None:
        message: bytes | None = self._in.read(_MOST_IN_PIPE)
        if message is None and patience:
            message = self._await(patience)
        return self._empty_mailbox() if message == _IN_MAILBOX else message

    def close(self) -> None:
        for file in (self.their_in, self._out, self._in, self.their_out):
            file.close()

    def _await(self, patience: float) -> bytes | None:
        awake_until = monotonic() + _SPIN_SECONDS
        while self._is_quick and monotonic() < awake_until:
            os.sched_yield()
            if message := self._in.read(_MOST_IN_PIPE):
                return message
        self._readable.poll(patience * 1000)
        self._is_quick = monotonic() < awake_until
        return self._in.read(_MOST_IN_PIPE)
