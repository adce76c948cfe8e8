"""Finds the request that ends every instance it is sent to."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict

from envpool_mgr._core.events import InstanceId
from envpool_mgr._errors import PoisonInput
from envpool_mgr._services.calls import Call
from envpool_mgr._services.seats import Seats

_INSTANCES = 3
_MEMORY_SECONDS = 600.0
_MAX_RECORDS = 10_000
# For the other calls on a lost instance to fail too, and for the pool to see the loss.
_SETTLE_SECONDS = 0.05


class Poison:
    """Remembers which instances each request has failed on, until it succeeds somewhere."""

    def __init__(self, refuse_seconds: float, probe_timeout: float) -> None:
        self._refuse_seconds = refuse_seconds
        self._probe_timeout = probe_timeout
        self._records: OrderedDict[bytes, tuple[float, list[InstanceId]]] = OrderedDict()
        self._refused: dict[bytes, float] = {}

    def refuse_if_known(self, call: Call) -> None:
        if self._refused:
            now = time.monotonic()
            self._refused = {key: until for key, until in self._refused.items() if until > now}
            if (until := self._refused.get(call.fingerprint())) is not None:
                raise PoisonInput(
                    f"{self._charge(call)} It is refused for {until - now:.0f} s more."
                )

    def succeeded(self, call: Call) -> None:
        if self._records:
            self._records.pop(call.fingerprint(), None)
            self._forget_old()

    async def failed(self, call: Call, instance: InstanceId, seats: Seats) -> None:
        """Raises `PoisonInput` if this call alone was on each of three instances that were lost."""
        key = call.fingerprint()
        _, before = self._records.pop(key, (0.0, []))
        instances = [*(other for other in before if other != instance), instance][-_INSTANCES:]
        self._records[key] = (time.monotonic(), instances)
        self._forget_old()
        if len(instances) < _INSTANCES or not await self._were_lost(instances, seats):
            return
        common = [k for k, (_, its) in self._records.items() if set(its) == set(instances)]
        if common == [key]:
            del self._records[key]
            self._refused[key] = time.monotonic() + self._refuse_seconds
        if key in self._refused:  # perhaps by a copy of this call, a moment ago
            raise PoisonInput(self._charge(call))

    async def _were_lost(self, instances: list[InstanceId], seats: Seats) -> bool:
        deadline = time.monotonic() + self._probe_timeout + 1
        while time.monotonic() < deadline:
            await asyncio.sleep(_SETTLE_SECONDS)
            slots = (await seats.status()).slots
            left = {
                slots[i].state for i, generation in instances if slots[i].generation == generation
            }
            if "suspect" not in left:
                return "ready" not in left
        return False

    def _forget_old(self) -> None:
        oldest_kept = time.monotonic() - _MEMORY_SECONDS
        while self._records and (
            len(self._records) > _MAX_RECORDS or next(iter(self._records.values()))[0] < oldest_kept
        ):
            self._records.popitem(last=False)

    @staticmethod
    def _charge(call: Call) -> str:
        return (
            f"{call} with a body of {len(call.body or b'')} bytes was the only request on each of "
            f"{_INSTANCES} instances that were lost."
        )
