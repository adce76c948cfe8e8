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
from envpool_mgr._core.events import Outcome
from envpool_mgr._errors import PoolUnavailable, describe_error, printable
from envpool_mgr._pool import messages
from envpool_mgr._pool.link import Link

logger = logging.getLogger("envpool_mgr.pool")

# The pool times a request out itself, and explains why. This is for a pool that says nothing.
_SLACK_SECONDS = 10.0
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

    def __init__(self, link: Link, timeout: float, holder: str | None) -> None:
        self._link = link
        self._number = link.next_number()
        self._lost: str | None = None
        self._lost_event = threading.Event()
        self._callbacks: list[Callable[[], None]] = []
        self._released = False
        self._vouched = False
        label = f"{holder or threading.current_thread().name} in process {os.getpid()}"
        self.holder = printable(label)
        link.watch(self._number, self._lose)
        try:
            request = messages.Acquire(self._number, timeout, self.holder)
            granted: messages.Granted = link.ask(request, timeout + _SLACK_SECONDS)
        except BaseException:
            # The grant may be on its way.
            self.hand_back("unused")
            raise
        self.endpoint, self.slot, self.generation = (
            granted.endpoint,
            granted.slot,
            granted.generation,
        )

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
            timeout = self._link.info.timeouts["probe_timeout"] + _SLACK_SECONDS
        try:
            request = messages.Check(self._link.next_number(), self._number)
            return bool(self._link.ask(request, timeout).value)
        except PoolUnavailable:
            return False

    def renew(self, *, worked: bool = True) -> bool:
        """Call this between episodes. False means: release this lease, and take another.

        It lets the pool count episodes and recycle the instance. It blocks briefly, and only if
        the pool has a recycling limit.
        """
        if self._link.info.recycles:
            request = messages.EndEpisode(self._link.next_number(), self._number, worked)
            with contextlib.suppress(PoolUnavailable):
                return bool(self._link.ask(request, _RENEW_SECONDS).value)
        elif worked and not self._vouched:
            # Once is enough, unless another holder can cast doubt on the instance meanwhile.
            self._vouched = self._link.info.capacity == 1
            self._link.tell(messages.EndEpisode(0, self._number, worked))
        return self.lost is None

    def release(self) -> None:
        """Hands the instance back as healthy. Does not block; a second call does nothing."""
        self.hand_back("worked")

    def fail(self, detail: str, *, restart: bool = False) -> None:
        """Hands the instance back as suspect, to be probed; or, with `restart`, as broken."""
        self.hand_back("broken" if restart else "suspect", detail)

    def hand_back(self, outcome: Outcome, detail: str = "") -> None:
        """Ends the lease. `"unused"` says that nothing has connected to the instance."""
        if not self._released:
            self._released = True
            self._link.unwatch(self._number)
            self._link.tell(messages.Release(0, self._number, outcome, printable(detail[:1000])))

    def __enter__(self) -> Lease:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is not None and (
                is_connection_error(error) or load_rule(self._link.info.fault_on)(error)
            ):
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
