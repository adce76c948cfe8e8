"""Sends each update to every instance, and catches up those that come later."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from envpool_mgr._backends.exchange import Exchange, Response
from envpool_mgr._core import commands, events
from envpool_mgr._core.events import InstanceId
from envpool_mgr._core.machine import Machine
from envpool_mgr._core.slot import Slot
from envpool_mgr._errors import describe_error
from envpool_mgr._loop_thread import call_from_thread
from envpool_mgr._pool import messages
from envpool_mgr._pool.instances import Instances, in_thread
from envpool_mgr._pool.updates import UPDATE_SECONDS, Record, Update, target_at

_MOST_WAITING = 64
_LOOK_SECONDS = 0.1
# An instance that takes twice as long as a peer did, and at least this long, must pass probes.
_LEAST_PATIENCE = 30.0
# A newcomer that has chased new updates so often has them wait for it.
_CHASES = 3


class _Result(NamedTuple):
    """`failure` is None if it has worked."""

    failure: str | None
    response: Response | None = None


class Updater:
    """All of it runs on the runtime's loop.

    Args:
        probe: Has a slot probed, and reports whether it has passed.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        machine: Machine,
        instances: Instances,
        dispatch: Callable[[events.Event], None],
        probe: Callable[[int, Callable[[bool], None]], None],
    ) -> None:
        self._loop, self._machine, self._instances = loop, machine, instances
        self._dispatch, self._probe = dispatch, probe
        self.record = Record()
        # Updates wait for `_order`. Who has `_turn` knows that no other update is running.
        self._order, self._turn = asyncio.Lock(), asyncio.Lock()
        self._waiting = 0
        self._targets: list[InstanceId] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lapse: asyncio.TimerHandle | None = None

    def broadcast(
        self, message: messages.Broadcast, answer: Callable[[messages.Reply], None]
    ) -> None:
        async def in_order() -> None:
            async with self._order:
                reply = await self._broadcast(message, deadline)
            self._waiting -= 1
            answer(reply)

        deadline = self._loop.time() + message.patience
        if self._waiting >= _MOST_WAITING:
            answer(messages.Refused(message.number, f"{_MOST_WAITING} updates are waiting."))
        else:
            self._waiting += 1
            self._start(in_order())

    def catch_up(self, work: commands.CatchUp) -> None:
        self._start(self._catch_up(work))

    async def _broadcast(self, message: messages.Broadcast, deadline: float) -> messages.Reply:
        update, number, name = message.update, message.number, self._machine.rules.name
        if not self.record.has_room_for(update):
            why = "its record of updates is full. Unload the adapters that are no longer used"
            return messages.Refused(number, f"Pool {name!r} refuses {update}: {why}.")
        while self._machine.ended is None:
            async with self._turn:
                if targets := [s.instance for s in self._machine.slots if self._is_current(s)]:
                    return await self._send_to_all(targets, update, number)
            if self._loop.time() >= deadline:
                why = f"had no instance for {update} {self._machine.summary()}"
                return messages.Refused(number, f"Pool {name!r} {why}")
            await asyncio.sleep(_LOOK_SECONDS)
        return messages.Refused(number, self._machine.ended)

    async def _send_to_all(
        self, targets: list[InstanceId], update: Update, number: int
    ) -> messages.Reply:
        began, before, took = self._loop.time(), self.record.latest, list[float]()

        async def send(instance: InstanceId) -> _Result:
            result = await self._send(instance, update, took)
            if result.failure is None:
                took.append(self._loop.time() - began)
            return result

        self._targets = targets
        self._announce(update)
        if update.releases:
            self._release_withdrawn(update)
        results = dict(zip(targets, await asyncio.gather(*map(send, targets)), strict=True))
        if took:
            self.record.add(update, max(took))
        for instance, (failure, response) in results.items():
            if failure is None:
                if self._machine.slots[instance[0]].update == before:  # or it may have restarted
                    self._dispatch(events.Updated(instance, self.record.latest))
            elif took or response is None:  # if all refuse it, the request is at fault
                self._dispatch(events.Accused(instance, "stale", f"failed {update}: {failure}"))
        self._targets = []
        self._announce(None)
        replies = [
            (r.failure is not None, at, r.response) for at, r in results.items() if r.response
        ]
        if not replies:
            why = f"{update} failed on every instance: {results[targets[0]].failure}."
            return messages.Refused(number, why, exhausted=True)
        _, (slot, _), response = min(replies)
        return messages.Replied(number, slot, *response)

    async def _catch_up(self, work: commands.CatchUp) -> None:
        instance, slot, reached = (work.slot, work.generation), self._machine.slots[work.slot], 0

        async def chase() -> bool:
            nonlocal reached
            for entry in self.record:
                if entry.number > reached and slot.pending is work:
                    if failure := await self._replay(instance, entry.update, entry.seconds):
                        detail = f"{entry.update}: {failure}"
                        self._dispatch(events.Failed(work.slot, work.number, detail))
                    reached = entry.number
            return slot.pending is work

        if instance in self._targets:
            async with self._turn:
                pass
        for chases in range(1, _CHASES + 1):
            if not await chase():
                return
            async with self._turn:
                if (reached == self.record.latest or chases == _CHASES) and await chase():
                    self._dispatch(events.Updated(instance, self.record.latest))
                    self._dispatch(events.Succeeded(work.slot, work.number, slot.node))

    async def _replay(self, instance: InstanceId, update: Update, took: float) -> str | None:
        """The instance may have had this update already, or may have nothing to undo."""
        failure, response = await self._send(instance, update, [took])
        if failure is None or response is None or response.status >= 500:
            return failure
        if update.route.undo:
            return None
        if update.route.topic == "adapter":
            await self._send(instance, update.unloading(), [took])
            return (await self._send(instance, update, [took])).failure
        return failure

    def _release_withdrawn(self, update: Update) -> None:
        """An attached server that stayed paused might never pass a probe again."""
        for slot in self._machine.slots if self._machine.rules.attached else ():
            life = self._instances.lives.get(slot.index)
            if life and life.instance and slot.instance not in self._targets and not slot.drained:
                self._exchange(slot.index, update, _LEAST_PATIENCE)

    async def _send(self, instance: InstanceId, update: Update, peers_took: list[float]) -> _Result:
        slot, rules = self._machine.slots[instance[0]], self._machine.rules
        began, misses = self._loop.time(), 0
        if not slot.runs(instance):
            return _Result("it has gone")
        exchange, done = self._exchange(slot.index, update, None)
        try:
            while not (await asyncio.wait([done], timeout=_LOOK_SECONDS))[0]:
                waited = self._loop.time() - began
                if not slot.runs(instance):
                    return _Result("it has gone")
                if waited > update.timeout or misses >= rules.probe_misses:
                    return _Result(f"no answer within {waited:.0f} s")
                is_late = peers_took and waited > max(2 * min(peers_took), _LEAST_PATIENCE)
                if is_late or self._instances.is_frozen(slot.index):
                    misses = 0 if await self._passes_probe(slot.index) else misses + 1
                    await asyncio.wait([done], timeout=rules.probe_interval)
            return done.result()
        finally:
            exchange.abort()

    async def _passes_probe(self, slot: int) -> bool:
        verdicts = asyncio.Queue[bool]()
        self._probe(slot, verdicts.put_nowait)
        return await verdicts.get()

    def _exchange(
        self, slot: int, update: Update, timeout: float | None
    ) -> tuple[Exchange, asyncio.Future[_Result]]:
        instance = self._instances.lives[slot].instance
        assert instance is not None
        target = (
            update.target if update.is_verbatim else target_at(instance.endpoint, update.target)
        )
        exchange, done = Exchange(instance.endpoint, timeout), self._loop.create_future()

        def settle(result: _Result) -> None:
            call_from_thread(self._loop, lambda: done.set_result(result))

        def run() -> None:
            response = exchange.run(update.method, target, update.headers, update.body)
            settle(_Result(_failure_in(response), response))

        in_thread(run, lambda error: settle(_Result(describe_error(error))) if error else None)
        return exchange, done

    def _announce(self, running: Update | None) -> None:
        in_force = [entry.update for entry in self.record] + ([running] if running else [])
        is_paused, aborts = any(u.holds for u in in_force), any(u.aborts for u in in_force)
        self._dispatch(events.Updating(self.record.latest, bool(running), is_paused, aborts))
        if self._lapse is not None:
            self._lapse.cancel()
        if is_paused and running is None:  # the trainer may have died, or resumed them itself
            lapsed = events.Updating(self.record.latest, is_running=False, is_paused=False)
            self._lapse = self._loop.call_later(UPDATE_SECONDS, self._dispatch, lapsed)

    def _is_current(self, slot: Slot) -> bool:
        return slot.runs(slot.instance) and slot.update == self.record.latest

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _failure_in(response: Response) -> str | None:
    if not 200 <= response.status < 300:
        return f"status {response.status}"
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        if json.loads(response.body).get("success") is False:
            return "it says that it has not succeeded"
    return None
