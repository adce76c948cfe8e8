"""The right to use one instance."""

from __future__ import annotations

import logging
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._errors import describe_error
from envpool_mgr._options import optional, seconds
from envpool_mgr._pool.client import Claim
from envpool_mgr._waiting import block

logger = logging.getLogger("envpool_mgr.pool")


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

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self.endpoint, self.slot, self.generation = claim.endpoint, claim.slot, claim.generation
        self.holder = claim.holder
        self._callbacks: list[Callable[[], None]] = []

    @property
    def lost(self) -> str | None:
        """Why the instance is no longer ours, or None. Once it is set, stop using the endpoint."""
        return self._claim.lost

    def wait_lost(self, timeout: float) -> bool:
        """Blocks until the lease is lost, or for `timeout` seconds. Returns whether it is."""
        return self.lost is not None or block(self._claim.revoked.within(timeout))

    def on_lost(self, callback: Callable[[], None]) -> None:
        """Calls `callback` once the lease is lost, from any thread. It must not block."""
        self._callbacks.append(callback)
        self._claim.revoked.listeners.add(self._run_callbacks)
        if self._claim.revoked.is_set:
            self._run_callbacks()

    def check(self, timeout: float | None = None) -> bool:
        """Has the pool probe the instance now, and blocks for the result."""
        return block(self._claim.passes_probe(timeout))

    def renew(self, *, worked: bool = True, step_seconds: float | None = None) -> bool:
        """Call this between episodes. False means: release this lease, and take another.

        It lets the pool count episodes, and recycle or drain the instance. It blocks briefly, and
        only if the pool has a recycling limit. `recycle_slowdown` needs the episode's mean
        `step_seconds`.
        """
        return block(
            self._claim.renew(worked, optional(seconds, "step_seconds", step_seconds, zero=True))
        )

    def is_fault(self, error: BaseException) -> bool:
        """Whether `error` is a connection error, or one of the backend's faults."""
        return self._claim.is_fault(error)

    def release(self) -> None:
        """Hands the instance back as healthy. Does not block; a second call does nothing."""
        self._claim.hand_back("worked")

    def fail(self, detail: str, *, restart: bool = False) -> None:
        """Hands the instance back as suspect, to be probed; or, with `restart`, as broken."""
        self._claim.hand_back("broken" if restart else "suspect", detail)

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
        return f"<Lease of slot {self.slot} of {self._claim.info.name!r}, {self.endpoint.address}>"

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
