"""Finds the request that ends every instance it is sent to."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from envpool_mgr import _clock
from envpool_mgr._core.events import InstanceId
from envpool_mgr._errors import PoisonInput
from envpool_mgr._pool import client
from envpool_mgr._services.calls import Call
from envpool_mgr._services.lease_cache import LeaseCache

_INSTANCES = 3
_MEMORY_SECONDS = 600.0
_MAX_RECORDS = 10_000
_MAX_SEEN = 64
# For the other calls on a lost instance to fail too, and for the pool to see the loss.
_SETTLE_SECONDS = 0.05


@dataclass
class _Record:
    # Every instance that a copy of the request has failed on, and when the last did.
    seen: deque[InstanceId] = field(default_factory=lambda: deque(maxlen=_MAX_SEEN))
    seen_at: float = 0.0
    # Of those, the ones that followed each other. Copies that fail together met one outage.
    in_turn: list[InstanceId] = field(default_factory=list)
    turn_ended: float = 0.0


class Poison:
    """Remembers which instances each request has failed on, until it succeeds somewhere."""

    def __init__(self, refuse_seconds: float, probe_timeout: float) -> None:
        self._refuse_seconds = refuse_seconds
        self._probe_timeout = probe_timeout
        self._records: OrderedDict[bytes, _Record] = OrderedDict()
        self._refused: dict[bytes, float] = {}

    def refuse_if_known(self, call: Call) -> None:
        if self._refused:
            now = _clock.now()
            self._refused = {key: until for key, until in self._refused.items() if until > now}
            if (until := self._refused.get(call.fingerprint())) is not None:
                raise PoisonInput(
                    f"{self._charge(call)} It is refused for {until - now:.0f} s more."
                )

    def succeeded(self, call: Call) -> None:
        if self._records:
            self._records.pop(call.fingerprint(), None)
            self._forget_old()

    async def failed(
        self, call: Call, instance: InstanceId, began: float, leases: LeaseCache
    ) -> None:
        """Raises `PoisonInput` if this call alone was on each of three instances that were lost."""
        key = call.fingerprint()
        record = self._records[key] = self._records.pop(key, _Record())
        record.seen_at = _clock.now()
        if instance not in record.seen:
            record.seen.append(instance)
        if began > record.turn_ended and instance not in record.in_turn:
            record.in_turn = [*record.in_turn, instance][-_INSTANCES:]
            record.turn_ended = record.seen_at
        self._forget_old()
        instances = record.in_turn
        if len(instances) == _INSTANCES and await self._were_lost(instances, leases):
            common = [k for k, its in self._records.items() if set(instances) <= set(its.seen)]
            if common == [key]:
                del self._records[key]
                self._refused[key] = _clock.now() + self._refuse_seconds
        if key in self._refused:  # perhaps by a copy of this call, a moment ago
            raise PoisonInput(self._charge(call))

    async def _were_lost(self, instances: list[InstanceId], leases: LeaseCache) -> bool:
        deadline = _clock.now() + self._probe_timeout + 1
        while _clock.now() < deadline:
            await asyncio.sleep(_SETTLE_SECONDS)
            slots = await leases.run(client.surviving(leases.info, instances))
            left = {slot.state for slot in slots}
            if "suspect" not in left:
                return "ready" not in left
        return False

    def _forget_old(self) -> None:
        oldest_kept = _clock.now() - _MEMORY_SECONDS
        while self._records and (
            len(self._records) > _MAX_RECORDS
            or next(iter(self._records.values())).seen_at < oldest_kept
        ):
            self._records.popitem(last=False)

    @staticmethod
    def _charge(call: Call) -> str:
        return (
            f"{call} with a body of {len(call.body or b'')} bytes was the only request on each of "
            f"{_INSTANCES} instances that were lost."
        )
