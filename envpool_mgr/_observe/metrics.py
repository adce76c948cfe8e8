"""Renders a pool's status as a Prometheus page."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from envpool_mgr._core.slot import STATES
from envpool_mgr._observe.counts import BUCKETS, Histogram
from envpool_mgr._observe.lost_time import LOST_KINDS, LostKind
from envpool_mgr._observe.status import PoolStatus

PREFIX = "envpool_mgr_"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Page:
    """One server's page, on which no counter ever falls.

    A status takes back the time of a call that seemed to hang and has answered after all. To
    Prometheus that would be a restart, so here the time is set against what is lost later.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started_at, self._lost = 0.0, dict.fromkeys(LOST_KINDS, 0.0)

    def render(self, status: PoolStatus) -> bytes:
        with self._lock:
            if status.started_at != self._started_at:  # another pool has taken the name
                self._started_at, self._lost = status.started_at, dict.fromkeys(LOST_KINDS, 0.0)
            for kind, seconds in status.loss.by_kind.items():
                missing = status.seconds_lost - sum(self._lost.values())
                self._lost[kind] += max(0.0, min(seconds - self._lost[kind], missing))
            lost = dict(self._lost)
        registry = CollectorRegistry()
        registry.register(_Snapshot(status, lost))
        return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, status: PoolStatus, lost: Mapping[LostKind, float]) -> None:
        self._status, self._lost = status, lost

    def collect(self) -> Iterator[Metric]:
        status, series = self._status, self._series
        slots, counts = status.slots, status.counts
        yield series(
            Counter,
            "seconds_lost",
            "Seconds for which a caller has stood still, a stall that goes on included.",
            ["kind"],
            self._lost.items(),
        )
        yield series(
            Gauge,
            "lease_idle_seconds",
            "How long an env that holds the slot has made no step or reset, or 0.",
            ["slot"],
            [(s.slot, s.idle_seconds) for s in slots],
        )
        yield series(
            Gauge,
            "simulator_up",
            "1 if the slot's instance is ready, leased or not.",
            ["slot"],
            [(s.slot, s.state == "ready") for s in slots],
        )
        yield series(
            Gauge,
            "simulator_start_time_seconds",
            "Unix time at which the slot's instance was launched, or 0.",
            ["slot"],
            [(s.slot, s.started_at or 0) for s in slots],
        )
        yield series(
            Counter,
            "simulator_state_seconds",
            "Seconds that the slot has spent in each state.",
            ["slot", "state"],
            [(s.slot, *spent) for s in slots for spent in s.state_seconds.items()],
        )
        yield series(
            Counter,
            "restarts",
            "Instances replaced.",
            ["slot", "reason"],
            [(s.slot, *restarts) for s in slots for restarts in s.restarts.items()],
        )
        yield series(
            Gauge,
            "simulator_update",
            "The number of the last update that the slot's instance has.",
            ["slot"],
            [(s.slot, s.update) for s in slots],
        )
        yield series(Counter, "updates", "Updates sent to every instance.", [], [(status.update,)])
        by_state = [(state, sum(s.state == state for s in slots)) for state in STATES]
        yield series(Gauge, "instances", "Slots in each state.", ["state"], by_state)
        yield series(
            Gauge, "instances_desired", "Slots that are not drained.", [], [(status.desired,)]
        )
        yield series(Gauge, "calls_in_flight", "Calls under way.", [], [(status.calls_in_flight,)])
        yield series(Gauge, "leases", "Leases held.", [], [(status.leases,)])
        yield series(Gauge, "waiters", "Requests waiting for a lease.", [], [(status.waiters,)])
        yield series(Counter, "faults", "Faults that holders met.", ["kind"], counts.faults.items())
        yield series(
            Counter,
            "resumes",
            "Attempts to resume an episode.",
            ["outcome"],
            counts.resumes.items(),
        )
        yield series(Counter, "steps", "Steps that succeeded.", [], [(counts.steps,)])
        yield series(Counter, "episodes", "Episodes ended.", ["outcome"], counts.episodes.items())
        yield self._histogram(
            "call_duration_seconds",
            "Time that a call took, faulted calls included.",
            ["operation"],
            {(operation,): histogram for operation, histogram in counts.calls.items()},
        )
        yield self._histogram(
            "acquire_duration_seconds",
            "Time from asking for a lease to getting it.",
            [],
            {(): status.acquire_durations},
        )
        yield self._histogram(
            "recovery_duration_seconds",
            "Time from a slot's failure until it was ready again.",
            [],
            {(): status.recovery_durations},
        )

    def _series(
        self,
        kind: type[Gauge | Counter],
        name: str,
        text: str,
        labels: list[str],
        rows: Iterable[tuple[str | float, ...]],
    ) -> Metric:
        family = kind(PREFIX + name, text, labels=["pool", *labels])
        for *values, number in rows:
            family.add_metric([self._status.name, *map(str, values)], float(number))
        return family

    def _histogram(
        self, name: str, text: str, labels: list[str], rows: Mapping[tuple[str, ...], Histogram]
    ) -> Metric:
        family = HistogramMetricFamily(PREFIX + name, text, labels=["pool", *labels])
        bounds = [floatToGoString(bound) for bound in (*BUCKETS, float("inf"))]
        for values, histogram in rows.items():
            buckets = list(zip(bounds, itertools.accumulate(histogram.buckets), strict=True))
            family.add_metric([self._status.name, *values], buckets, histogram.seconds)
        return family
