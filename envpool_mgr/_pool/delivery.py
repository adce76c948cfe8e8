"""Takes one update to one instance, and notes what its server has been sent."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from envpool_mgr._backends.exchange import Exchange, Response
from envpool_mgr._backends.keys import Headers
from envpool_mgr._core.events import InstanceId
from envpool_mgr._core.machine import Machine
from envpool_mgr._errors import describe_error
from envpool_mgr._loop_thread import call_from_thread
from envpool_mgr._options import MAX_SLOTS
from envpool_mgr._pool.instances import Instances, in_thread
from envpool_mgr._pool.update_file import UpdateFile
from envpool_mgr._pool.updates import Record, Replica, Update, target_at

T = TypeVar("T")

LOOK_SECONDS = 0.05
# An instance that takes twice as long as its peers, and at least this long, must pass probes.
_LEAST_PATIENCE = 30.0
# One that takes ten times as long, and at least this long, is stuck. It may have had to finish
# its generations first.
_LEAST_STUCK = 600.0


class Result(NamedTuple):
    """`failure` is None if it has worked. If it `is_lost`, to ask it again is of no use."""

    failure: str | None
    response: Response | None = None
    is_lost: bool = False

    @property
    def status(self) -> int:
        return self.response.status if self.response else 0

    @property
    def is_answer(self) -> bool:
        """A proxy or an overloaded server says nothing about the request."""
        return self.status not in (0, 429, 502, 503, 504)

    @property
    def is_refusal(self) -> bool:
        """Whether the server has turned the request down, and not merely failed at it."""
        return self.failure is not None and self.is_answer and self.status < 500


class Delivery:
    """All of it but `is_spared` runs on the runtime's loop.

    Args:
        probe: Has a slot probed, and reports whether it has passed.

    Attributes:
        usual_seconds: By topic, how long the latest update that worked has taken.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        machine: Machine,
        instances: Instances,
        probe: Callable[[int, Callable[[bool], None]], None],
        file: UpdateFile | None,
    ) -> None:
        self._loop, self._machine, self._instances = loop, machine, instances
        self._probe, self._file = probe, file
        self.record = file.record if file else Record()
        self._replicas = file.replicas if file else {}
        self.usual_seconds: dict[str, float] = {}
        self._sending = defaultdict[int, asyncio.Lock](asyncio.Lock)
        self._saving = asyncio.Lock()

    def replica(self, slot: int) -> Replica:
        if (name := self._name(slot)) not in self._replicas:
            if len(self._replicas) >= MAX_SLOTS or not self._machine.rules.attached:
                running = {self._name(index) for index in self._instances.lives}
                self._replicas = {n: r for n, r in self._replicas.items() if n in running}
            self._replicas[name] = Replica()
        return self._replicas[name]

    def forget(self, slot: int) -> None:
        """Its port was closed, so whatever answers there next is a new process."""
        if self._machine.rules.attached and slot in self._instances.lives:
            self._replicas.pop(self._name(slot), None)

    def is_spared(self, slot: int) -> bool:
        """A probe may generate. That ends a server with no memory, and a paused one would never
        be let in to be resumed.
        """
        replica = self._replicas.get(self._name(slot)) or Replica()
        is_out = self._machine.slots[slot].state == "starting"
        return replica.is_asleep or (is_out and bool(replica.parts_of("pause")))

    def is_sending(self, slot: int) -> bool:
        return self._sending[slot].locked()

    async def save(self) -> None:
        if (file := self._file) is not None:
            async with self._saving:
                replicas = self._replicas if self._machine.rules.attached else {}
                content = file.encode(self.record, replicas)
                await self._in_thread(lambda: file.write(content), lambda _: None)

    async def deliver(self, instance: InstanceId, update: Update) -> Result:
        if update.effect == "abort":
            return await self._send(instance, update)
        async with self._sending[instance[0]]:
            if not self._machine.slots[instance[0]].runs(instance):
                return Result("it has gone")
            replica = self.replica(instance[0])
            # Noted first, since it may take effect although we never hear of that.
            new = [p for p in update.named_parts if update.undone_by and p not in replica.has]
            replica.has.update(dict.fromkeys(new, update))
            if new and update.effect == "hold":
                await self.save()
            if new and update.topic == "sleep":
                await self._outwait_probes(instance[0])
            result = await self._send_until_taken(instance, update)
            # An undo that is turned down has found nothing to undo.
            is_moot = update.effect == "undo" and result.status in (400, 404)
            for part in new if result.is_refusal else ():
                replica.has.pop(part, None)
            if result.failure is None or is_moot:
                for part in update.named_parts if update.effect == "undo" else ():
                    replica.has.pop(part, None)
                replica.applied = {u.key: u for u in self.record if replica.applied.get(u.key) is u}
                replica.applied[update.key] = update
                if (update.topic, update.effect) == ("sleep", "undo"):
                    await self.save()
            return result

    async def _outwait_probes(self, slot: int) -> None:
        life, limit = self._instances.lives[slot], self._machine.rules.probe_timeout
        await until(lambda: not life.probing, limit)

    async def _send_until_taken(self, instance: InstanceId, update: Update) -> Result:
        # A folder is soon seen over NFS. A cache is busy for as long as a generation runs.
        limit, delay = self._loop.time() + (1.0 if update.effect == "set" else 10.0), LOOK_SECONDS
        while True:
            result = await self._send(instance, update)
            may_pass = result.is_refusal and result.status in update.not_yet
            if not may_pass or self._loop.time() + delay > limit:
                return result
            await asyncio.sleep(delay)
            delay = min(2 * delay, 1.0)

    async def _send(self, instance: InstanceId, update: Update) -> Result:
        slot, rules = self._machine.slots[instance[0]], self._machine.rules
        began, misses = self._loop.time(), 0
        if not slot.runs(instance):
            return Result("it has gone")
        exchange, done = self._exchange(slot.index, update)
        try:
            while not (await asyncio.wait([done], timeout=LOOK_SECONDS))[0]:
                waited = self._loop.time() - began
                usual = self.usual_seconds.get(update.topic, update.timeout)
                if not slot.runs(instance):
                    return Result("it has gone")
                is_stuck = waited > min(update.timeout, max(10 * usual, _LEAST_STUCK))
                if is_stuck or misses >= rules.probe_misses:
                    return Result(f"no answer within {waited:.0f} s", is_lost=True)
                if waited > max(2 * usual, _LEAST_PATIENCE) or self._instances.is_frozen(
                    slot.index
                ):
                    misses = 0 if await self._passes_probe(slot.index) else misses + 1
                    await asyncio.wait([done], timeout=rules.probe_interval)
        finally:
            exchange.abort()
        if (result := done.result()).is_lost:
            self.forget(slot.index)
        elif result.failure is None and update.effect != "undo":
            self.usual_seconds[update.topic] = self._loop.time() - began
        return result

    async def _passes_probe(self, slot: int) -> bool:
        verdicts = asyncio.Queue[bool]()
        self._probe(slot, verdicts.put_nowait)
        return await verdicts.get()

    def _exchange(self, slot: int, update: Update) -> tuple[Exchange, asyncio.Future[Result]]:
        instance = self._instances.lives[slot].instance
        assert instance is not None
        endpoint, target = instance.endpoint, update.target
        exchange, keys = Exchange(endpoint, None), self._instances.keys
        target = target if update.is_verbatim else target_at(endpoint, target)
        kind = [("Content-Type", update.content_type)] if update.content_type else []

        def request(headers: Headers) -> Response:
            return exchange.run(update.method, target, [*headers, *kind], update.body)

        def run() -> Result:
            # A caller's own request never borrows a key from another caller.
            response = keys.send(request, []) if update.headers is None else request(update.headers)
            return Result(_failure_in(response), response)

        def failed(error: BaseException) -> Result:
            return Result(describe_error(error), is_lost=isinstance(error, ConnectionRefusedError))

        return exchange, self._in_thread(run, failed)

    def _in_thread(
        self, call: Callable[[], T], failed: Callable[[BaseException], T]
    ) -> asyncio.Future[T]:
        done = self._loop.create_future()

        def settle(result: T) -> None:
            call_from_thread(self._loop, lambda: None if done.done() else done.set_result(result))

        in_thread(lambda: settle(call()), lambda error: settle(failed(error)) if error else None)
        return done

    def _name(self, slot: int) -> str:
        """An attached server outlives its slot's generations."""
        life = self._instances.lives[slot]
        if self._machine.rules.attached and life.instance is not None:
            return life.instance.endpoint.address
        return f"slot {slot}, generation {life.generation}"


async def until(condition: Callable[[], object], seconds: float) -> bool:
    """Waits for a true result of `condition`, and says whether one has come in time."""
    deadline = (clock := asyncio.get_running_loop().time)() + seconds
    while not (result := condition()) and clock() < deadline:
        await asyncio.sleep(LOOK_SECONDS)
    return bool(result)


def _failure_in(response: Response) -> str | None:
    if not 200 <= response.status < 300:
        return f"status {response.status}"
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        if json.loads(response.body).get("success") is False:
            return "it says that it has not succeeded"
    return None
