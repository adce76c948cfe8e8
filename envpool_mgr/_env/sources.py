"""Where a wrapper gets its leases and sends its reports: a pool, or nowhere but itself."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from typing import Protocol

from envpool_mgr._core.commands import Reason
from envpool_mgr._core.slot import Slot
from envpool_mgr._env.options import EnvPlan
from envpool_mgr._errors import PoolUnavailable
from envpool_mgr._observe.counts import Histogram, Tally
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._observe.log_dir import LogDir
from envpool_mgr._observe.status import RECENT_INCIDENTS, PoolStatus, slot_status
from envpool_mgr._pool import messages
from envpool_mgr._pool.lease import Lease
from envpool_mgr._pool.link import link_to, patiently
from envpool_mgr._pool.pool import Pool, info_of

_env_numbers = itertools.count(1)


class Source(Protocol):
    tally: Tally
    backend_rule: bytes | None

    def lease(self, timeout: float) -> Lease | None: ...

    def recall(self, key: str) -> bytes | None: ...

    def remember(self, key: str, value: bytes) -> None: ...

    def env_built(self, pid: int) -> None: ...

    def env_ended(self, reason: Reason | None) -> None:
        """`reason` is None if no replacement is meant to follow."""

    def send_counts(self) -> None: ...

    def record(self, incident: Incident) -> None: ...

    def status(self, *, history: bool = False) -> PoolStatus: ...

    def close(self) -> None:
        """Waits, briefly, until all reports have arrived. The source may be used again."""


class PoolSource:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._info = info_of(pool)
        self._holder = f"env {next(_env_numbers)}"
        self.tally = Tally()
        self.backend_rule: bytes | None = self._info.fault_on

    def lease(self, timeout: float) -> Lease | None:
        lease = self._pool.lease(timeout=timeout, holder=self._holder)
        self.send_counts()  # from now on, over this lease's link
        return lease

    def recall(self, key: str) -> bytes | None:
        def ask(left: float) -> bytes | None:
            link = link_to(self._info)
            value: bytes | None = link.ask(messages.Recall(link.next_number(), key)).value
            return value

        return patiently(self._info, self._info.timeouts["acquire_timeout"], ask)

    def remember(self, key: str, value: bytes) -> None:
        with contextlib.suppress(PoolUnavailable):
            link_to(self._info).tell(messages.Remember(0, key, value))

    def env_built(self, pid: int) -> None:
        """The pool's slots are its servers, and not the envs that use them."""

    def env_ended(self, reason: Reason | None) -> None:
        pass

    def send_counts(self) -> None:
        with contextlib.suppress(PoolUnavailable):
            link = link_to(self._info)
            link.track(self.tally)
            link.send_counts()

    def record(self, incident: Incident) -> None:
        with contextlib.suppress(PoolUnavailable):
            link_to(self._info).tell(messages.Record(0, incident))

    def status(self, *, history: bool = False) -> PoolStatus:
        return self._pool.status(history=history)

    def close(self) -> None:
        with contextlib.suppress(PoolUnavailable):
            link_to(self._info).flush()


class SoloSource:
    """Shows an env without a pool as a pool of one, whose instance is the env's own process."""

    def __init__(self, plan: EnvPlan) -> None:
        self._name = plan.name
        self._made_at = time.time()
        self._log_dir = LogDir(plan.name, plan.log_dir) if plan.log_dir else None
        self._slot = Slot(0, time.monotonic(), "stopped")
        self._pid: int | None = None
        self._started_at: float | None = None
        self._recoveries = Histogram()
        self._recent: deque[Incident] = deque(maxlen=RECENT_INCIDENTS)
        self.tally = Tally()
        self.backend_rule: bytes | None = None

    def lease(self, timeout: float) -> Lease | None:
        self._slot.enter("starting", time.monotonic())
        return None

    def recall(self, key: str) -> bytes | None:
        return None

    def remember(self, key: str, value: bytes) -> None:
        pass

    def env_built(self, pid: int) -> None:
        slot, now = self._slot, time.monotonic()
        self._pid, self._started_at = pid, time.time()
        slot.generation += 1
        slot.enter("ready", now)
        if slot.failed_at is not None:
            self._recoveries.observe(now - slot.failed_at)
            slot.failed_at = None

    def env_ended(self, reason: Reason | None) -> None:
        slot, now = self._slot, time.monotonic()
        self._pid = self._started_at = None
        slot.enter("stopped", now)
        if reason is not None:
            slot.restarts[reason] += 1
            if reason != "recycled" and slot.failed_at is None:
                slot.failed_at = now

    def send_counts(self) -> None:
        pass

    def record(self, incident: Incident) -> None:
        self._slot.last_failure = incident.detail
        self._recent.append(incident)
        if self._log_dir is not None:
            self._log_dir.record(incident)

    def status(self, *, history: bool = False) -> PoolStatus:
        recent = tuple(self._recent)
        slot = slot_status(
            self._slot,
            time.monotonic(),
            pid=self._pid,
            started_at=self._started_at,
            last_incident=(recent[-1].time, recent[-1].detail) if recent else None,
            history=history,
        )
        return PoolStatus(
            name=self._name,
            started_at=self._made_at,
            slots=(slot,),
            waiters=0,
            counts=self.tally.counts.copy(),
            acquire_durations=Histogram(),
            recovery_durations=self._recoveries,
            last_failure=slot.last_failure,
            calls_in_flight=self.tally.in_flight(),
            incidents=recent if history else (),
        )

    def close(self) -> None:
        if self._log_dir is not None:
            self._log_dir.close()
