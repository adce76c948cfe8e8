"""A process's one connection to a pool, which all its handles and threads share."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import select
import socket
import threading
import time
import weakref
from collections import deque

from envpool_mgr._core.events import InstanceId
from envpool_mgr._errors import PoolUnavailable, describe_error
from envpool_mgr._forks import after_fork, private, private_pair
from envpool_mgr._observe.counts import Counts, Tally
from envpool_mgr._observe.stalls import StallReport
from envpool_mgr._pool import messages, registry
from envpool_mgr._pool.holds import Holds
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._waiting import Signal

# How long the owner may take over an answer that needs no waiting. Its GIL may be taken.
ANSWER_SECONDS = 60.0
_COUNT_SECONDS = 0.25
_epochs = itertools.count(0, 2**32)


class Unreachable(PoolUnavailable):
    """There is no link to the pool. If the pool `may_come_back`, there soon may be again."""


class LeaseNews:
    """What the pool has said about one lease. `Claim` describes it."""

    def __init__(self) -> None:
        self.revoked, self.reclaimed = Signal[str](), Signal[None]()
        self.exit_code: int | None = None
        self.is_overdue = False


class Link:
    """One thread does all reading and writing, so a caller that is interrupted tears nothing."""

    def __init__(self, info: PoolInfo) -> None:
        self.info = info
        # Why the pool can no longer be reached.
        self.lost: str | None = None
        self._numbers = itertools.count(1)
        # It is added to each generation, so no instance is taken for one of an earlier pool.
        self.epoch = next(_epochs)
        self.deal = 0
        self.holds = Holds()
        self._in_flight, self._stalls = 0, StallReport()
        self._asked: dict[int, Signal[messages.Reply]] = {}
        self._watched: dict[int, LeaseNews] = {}
        self._tallies: dict[weakref.ref[Tally], None] = {}
        self._counting = threading.RLock()
        self._outgoing: deque[bytes] = deque()
        self._socket = private(socket.socket(socket.AF_UNIX))
        try:
            self._socket.settimeout(ANSWER_SECONDS)
            self._socket.connect(info.address)
        except OSError as error:
            self._socket.close()
            raise Unreachable(info.explain_unreachable(error)) from None
        self._wake, self._waker = private_pair()
        for sock in (self._socket, self._wake, self._waker):
            sock.setblocking(False)
        after_fork(self, Link._disown)
        self.tell(messages.Hello(0, os.getpid(), info.node))
        threading.Thread(target=self._run, name="envpool-link", daemon=True).start()

    def next_number(self) -> int:
        return next(self._numbers)

    def to_pool(self, instance: InstanceId) -> InstanceId:
        """The pool's name for a `Claim.instance`. An earlier pool's has a negative generation."""
        return instance[0], instance[1] - self.epoch

    def tell(self, message: messages.Request) -> None:
        """Sends without blocking. If the pool is gone, nothing happens."""
        if self.lost is None:
            self._outgoing.append(messages.pack(message))
            with contextlib.suppress(OSError):
                self._waker.send(b"\0", socket.MSG_NOSIGNAL)

    def submit(self, message: messages.Request) -> Signal[messages.Reply]:
        """Sends. The link's thread sets the signal to the reply. Always `withdraw` afterwards."""
        answered = self._asked[message.number] = Signal()
        if self.lost is not None:
            raise Unreachable(self.lost)
        self.tell(message)
        return answered

    def withdraw(self, message: messages.Request) -> None:
        self._asked.pop(message.number, None)

    def watch(self, lease: int) -> LeaseNews:
        news = self._watched[lease] = LeaseNews()
        return news

    def unwatch(self, lease: int) -> None:
        self._watched.pop(lease, None)

    def track(self, tally: Tally) -> None:
        """Sends the tally's news every so often, for as long as it lives."""
        self._tallies[weakref.ref(tally)] = None

    def send_counts(self) -> None:
        if self.lost is not None:
            return
        with self._counting:
            total, news, in_flight, stalls = Counts(), False, 0, StallReport()
            for reference in list(self._tallies):
                if (tally := reference()) is None:
                    self._tallies.pop(reference, None)
                else:
                    news |= tally.collect_into(total)
                    in_flight += tally.in_flight()
                    tally.report_into(stalls)
            if news or (in_flight, stalls) != (self._in_flight, self._stalls):
                self._in_flight, self._stalls = in_flight, stalls
                self.tell(messages.Count(0, total, in_flight, stalls))

    def _run(self) -> None:
        lost = f"Pool {self.info.name!r} is gone: it was closed, or its owner has died."
        try:
            self._pump()
        except OSError:
            pass
        except Exception as error:
            lost = f"The link to pool {self.info.name!r} failed: {describe_error(error)}"
        self.lost = lost
        for sock in (self._socket, self._wake, self._waker):
            sock.close()
        for number in list(self._watched):
            self._deliver(messages.Revoked(number, "the pool was closed, or its owner has died"))
        for number in list(self._asked):
            self._deliver(messages.Refused(number, lost, unreachable=True))

    def _pump(self) -> None:
        unpacker: messages.Unpacker[messages.Reply] = messages.Unpacker(messages.Reply)
        outbox = bytearray()
        poller = select.poll()
        poller.register(self._wake, select.POLLIN)
        count_at = 0.0
        while True:
            if not outbox and time.monotonic() >= count_at:
                self.send_counts()
                count_at = time.monotonic() + _COUNT_SECONDS
            while self._outgoing:
                outbox += self._outgoing.popleft()
            if len(outbox) > messages.MAX_BACKLOG_BYTES:
                raise BufferError("the pool has stopped reading")
            if outbox:
                # If the pool has gone, its last words are still there to read.
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    del outbox[: self._socket.send(outbox, socket.MSG_NOSIGNAL)]
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if outbox else 0))
            for fd, happened in poller.poll(_COUNT_SECONDS * 1000):
                if fd == self._wake.fileno():
                    self._wake.recv(4096)
                elif happened != select.POLLOUT:
                    data = self._socket.recv(65536)
                    if not data:
                        return
                    for reply in unpacker.feed(data):
                        self._deliver(reply)

    def _deliver(self, reply: messages.Reply) -> None:
        if isinstance(reply, messages.Revoked):
            if (news := self._watched.pop(reply.number, None)) is not None:
                news.exit_code = reply.exit_code
                news.revoked.set(reply.detail)
        elif isinstance(reply, messages.Reclaimed):
            if (news := self._watched.get(reply.number)) is not None:
                news.reclaimed.set()
        elif isinstance(reply, messages.Overdue):
            if (news := self._watched.get(reply.number)) is not None:
                news.is_overdue = True
        elif isinstance(reply, messages.Held):
            self.holds.note(is_held=reply.is_held, aborts=reply.aborts)
            self.holds.is_asleep = reply.is_asleep
        elif isinstance(reply, messages.Reshuffled):
            self.deal = reply.number
        elif (answered := self._asked.pop(reply.number, None)) is not None:
            answered.set(reply)

    def _disown(self) -> None:
        self.lost = "This lease belongs to the process that this one was forked from."


def _bars_successor(link: Link) -> bool:
    return link.info.follows_name and link.holds.has_heard_any


def _current(info: PoolInfo) -> PoolInfo:
    if not info.follows_name or info.hostname != socket.gethostname():
        return info
    with registry.turn():
        return dataclasses.replace(registry.look_up(info.name) or info, follows_name=True)


class _Links:
    _links: dict[tuple[str, bool], Link]

    def __init__(self) -> None:
        self._forget()
        after_fork(self, _Links._forget)

    def to(self, info: PoolInfo) -> Link:
        with self._lock:
            link = self._links.get(key := (info.address, info.follows_name))
            if link is not None and link.lost is None:
                return link
            if link is not None and _bars_successor(link):
                raise PoolUnavailable(
                    f"{link.lost} Its replicas had been updated, which a new pool of that name "
                    "may know nothing of. Connect again, and send the update anew."
                )
            self._links = {
                other: kept
                for other, kept in self._links.items()
                if kept.lost is None or _bars_successor(kept)
            }
            link = self._links[key] = Link(_current(info))
            return link

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._links = {}


# This process's link to a pool. Raises `PoolUnavailable` if the pool cannot be reached.
link_to = _Links().to
