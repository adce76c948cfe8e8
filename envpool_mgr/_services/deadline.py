"""The time-out of one attempt."""

from __future__ import annotations

import asyncio
import sys
from types import TracebackType
from typing import Literal

import aiohttp

from envpool_mgr._backends.fault_rules import is_starved
from envpool_mgr._clock import now
from envpool_mgr._errors import describe_error
from envpool_mgr._services.alarms import Alarms
from envpool_mgr._services.calls import Missed
from envpool_mgr._services.connections import ConnectionWatch
from envpool_mgr._services.lease_cache import CachedLease
from envpool_mgr._services.room import Share

_SERVER_ERRORS = (
    aiohttp.ClientConnectionError,
    aiohttp.ClientPayloadError,
    aiohttp.ClientResponseError,
)


class Deadline:
    """Ends the code inside it when time is up or the lease is lost, and translates its errors."""

    is_overtaken = False

    def __init__(
        self,
        lease: CachedLease,
        timeout: float,
        watch: ConnectionWatch,
        alarms: Alarms,
        share: Share | None,
    ) -> None:
        self._lease, self.timeout, self._watch, self._alarms = lease, timeout, watch, alarms
        self._share, self.began = share, now()

    @property
    def elapsed(self) -> float:
        """Without the time in which the trainer held the instance, or we had no room."""
        excused = self._lease.claim.holds.seconds_since(self.began)
        return now() - self.began - excused - (self._share.waited if self._share else 0.0)

    def overtake(self) -> None:
        """Ends it now, since another instance has answered."""
        if self._fire in self._lease.listeners:
            self.is_overtaken = True
            self._fire()

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._fired, self._armed_for = task, False, self.timeout
        if sys.version_info >= (3, 11):
            self._cancels = task.cancelling()
        self._alarms.set(self.timeout, self._ring)
        self._lease.listeners.add(self._fire)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._alarms.cancel(self._armed_for, self._ring)
        self._lease.listeners.discard(self._fire)
        if self._fired and sys.version_info >= (3, 11) and self._task.uncancel() > self._cancels:
            return  # the caller has cancelled too
        if self._fired and isinstance(error, asyncio.CancelledError):
            # If it was still connecting, as to a machine that has gone, nothing has been sent.
            how: Literal["lost", "refused"] = "lost" if self._watch.connected else "refused"
            if (lost := self._lease.claim.lost) is not None:
                raise Missed(how, lost, "crash") from None
            waited = round(self.elapsed) if self.is_overtaken else self.timeout
            raise Missed(how, f"no answer within {waited:g} s", "timeout") from None
        if isinstance(error, _SERVER_ERRORS):
            if not self._watch.connected:
                why = describe_error(error)
                raise Missed("starved" if is_starved(error) else "refused", why) from None
            # The text of an error about a reply names the URL, whose query can hold a key.
            garbled = isinstance(error, aiohttp.ClientResponseError)
            detail = "the reply is not HTTP" if garbled else describe_error(error)
            raise Missed("stale" if self._watch.was_stale(error) else "lost", detail) from None

    def _ring(self) -> None:
        if (left := self.timeout - self.elapsed) > 0:
            self._armed_for = max(left, self.timeout / 100)
            self._alarms.set(self._armed_for, self._ring)
        else:
            self._fire()

    def _fire(self) -> None:
        if not self._fired:
            self._fired = True
            self._task.cancel()
