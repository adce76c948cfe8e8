"""The right to use one instance."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.fault_rules import is_connection_error, load_rule
from envpool_mgr._core.events import Outcome, Wish
from envpool_mgr._errors import PoolUnavailable, describe_error, printable
from envpool_mgr._pool import messages
from envpool_mgr._pool.link import Link

logger = logging.getLogger("envpool_mgr.pool")

# The pool times a request out itself, and explains why. This is for a pool that says nothing.
SLACK_SECONDS = 10.0
_RENEW_SECONDS = 2.0


class Lease:
    """One instance, held until `release`, `fail` or the end of a `with` block.

    Get one from `Pool.lease`. It belongs to the process that took it, and comes back by itself if
    that process dies. A `with` block that ends in a connection error, or in one of the backend's
    faults, hands the instance back as suspect.

    Attributes:
        endpoint: Where the instance listens.
        slot: Its place in the pool.
        generation: How many instances that slot has had.
    """

    endpoint: Endpoint
    slot: int
    generation: int

    def __init__(self, link: Link, holder: str | None) -> None:
        self._link = link
        self._number = link.next_number()
        self._lost: str | None = None
        self._lost_event = threading.Event()
        self._callbacks: list[Callable[[], None]] = []
        self._released = False
        self._vouched = False
        label = f"{holder or threading.current_thread().name} in process {os.getpid()}"
        self.holder = printable(label)
        self._deal = -1

    @property
    def lost(self) -> str | None:
        """Why the instance is no longer ours, or None. Once it is set, stop using the endpoint."""
        return self._lost or self._link.lost

    def wait_lost(self, timeout: float) -> bool:
        """Blocks until the lease is lost, or for `timeout` seconds. Returns whether it is."""
        return self.lost is not None or self._lost_event.wait(timeout)

    def on_lost(self, callback: Callable[[], None]) -> None:
        """Calls `callback` once the lease is lost, from any thread. It must not block."""
        self._callbacks.append(callback)
        if self._lost is not None:
            self._run_callbacks()

    def check(self, timeout: float | None = None) -> bool:
        """Has the pool probe the instance now, and blocks for the result."""
        if timeout is None:
            timeout = 2 * self._link.info.timeouts["probe_timeout"] + SLACK_SECONDS
        try:
            return bool(self._link.ask(check_request(self), timeout).value)
        except PoolUnavailable:
            return False

    def renew(self, *, worked: bool = True) -> bool:
        """Call this between episodes. False means: release this lease, and take another.

        It lets the pool count episodes, and recycle or drain the instance. It blocks briefly, and
        only if the pool has a recycling limit.
        """
        if self._link.info.recycles:
            request = messages.EndEpisode(self._link.next_number(), self._number, worked)
            with contextlib.suppress(PoolUnavailable):
                return bool(self._link.ask(request, _RENEW_SECONDS).value)
        elif worked and not self._vouched:
            # Once is enough, unless another holder can cast doubt on the instance meanwhile.
            self._vouched = self._link.info.capacity == 1
            self._link.tell(messages.EndEpisode(0, self._number, worked))
        return self.lost is None and self._number not in self._link.reclaimed

    def is_fault(self, error: BaseException) -> bool:
        """Whether `error` is a connection error, or one of the backend's faults."""
        return is_connection_error(error) or load_rule(self._link.info.fault_on)(error)

    def release(self) -> None:
        """Hands the instance back as healthy. Does not block; a second call does nothing."""
        self._hand_back("worked")

    def fail(self, detail: str, *, restart: bool = False) -> None:
        """Hands the instance back as suspect, to be probed; or, with `restart`, as broken."""
        self._hand_back("broken" if restart else "suspect", detail)

    def _hand_back(self, outcome: Outcome, detail: str = "", rest: float | None = None) -> None:
        if not self._released:
            self._released = True
            self._link.unwatch(self._number)
            detail = printable(detail[:1000])
            self._link.tell(messages.Release(0, self._number, outcome, detail, rest))

    def __enter__(self) -> Lease:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is not None and self.is_fault(error):
                self.fail(describe_error(error))
        finally:
            self.release()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Lease stays in its process. Pass on the Pool, or lease.endpoint.")

    def __repr__(self) -> str:
        return f"<Lease of slot {self.slot} of {self._link.info.name!r}, {self.endpoint.address}>"

    def _lose(self, detail: str) -> None:
        self._lost = detail
        self._lost_event.set()
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback()
            except Exception:
                logger.exception("An on_lost callback has failed.")


# The rest is for the library's own holders, and no part of a lease's public face.


def begin_request(
    lease: Lease, timeout: float, wish: Wish | None = None, *, reuses: bool = False
) -> messages.Acquire:
    """Unless its answer goes to `grant`, the lease must be handed back: one may be on its way."""
    lease._link.watch(lease._number, lease._lose)
    return messages.Acquire(lease._number, timeout, lease.holder, wish, reuses)


def grant(lease: Lease, granted: messages.Granted) -> Lease:
    lease.endpoint, lease.slot = granted.endpoint, granted.slot
    lease.generation, lease._deal = granted.generation, granted.deal
    return lease


def check_request(lease: Lease) -> messages.Check:
    return messages.Check(lease._link.next_number(), lease._number)


def vouch(lease: Lease) -> None:
    lease._link.tell(messages.Vouch(0, lease._number))


def is_reusable(lease: Lease) -> bool:
    """Whether a new request would get as good a lease, at nobody's cost."""
    return lease._deal >= lease._link.deal and lease.lost is None


hand_back = Lease._hand_back
