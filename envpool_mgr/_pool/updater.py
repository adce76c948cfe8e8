"""Sends each update to every instance, and catches up those that have missed it.

An update is answered once it is in the record. No instance serves until it has all of the record,
so the caller never has to wait for one that is slow, stuck or away.
"""

from __future__ import annotations

import asyncio
import json
import logging
import math
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from envpool_mgr._core import commands, events
from envpool_mgr._core.events import InstanceId
from envpool_mgr._core.machine import Machine
from envpool_mgr._core.slot import Slot
from envpool_mgr._pool import messages
from envpool_mgr._pool.delivery import LOOK_SECONDS, Delivery, Result, until
from envpool_mgr._pool.instances import Instances, in_thread
from envpool_mgr._pool.update_file import TOUCH_SECONDS, UpdateFile
from envpool_mgr._pool.updates import UPDATE_SECONDS, Update

T = TypeVar("T")

_MOST_WAITING = 64
# How long a caller waits for the other instances, once one has carried its update out. After a
# sleep it takes their memory, so it waits longer for that.
_GRACE_SECONDS, _SLEEP_GRACE_SECONDS = 5.0, 60.0
# An instance that has been overtaken by so many updates has the next one wait for it.
_CHASES = 3
# An instance is restarted after so many errors in a row over one update, or after refusing it for
# so long. A restart brings no missing folder back, so refusals get far longer.
_ERRORS, _REFUSING_SECONDS = 3, 600.0
_RECORDED = json.dumps(
    {"success": True, "status": "ok", "message": "Recorded. No replica serves until it has this."}
).encode()

logger = logging.getLogger("envpool_mgr.pool")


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
        file: UpdateFile | None,
    ) -> None:
        self._loop, self._machine, self._dispatch, self._file = loop, machine, dispatch, file
        self.delivery = Delivery(loop, machine, instances, probe, file)
        self.record = self.delivery.record
        self._order, self._waiting = asyncio.Lock(), 0
        self._running: Update | None = None
        self._aborting = 0
        # Of the catch-ups under way: those that updates overtake, and what others have failed at.
        self._chasing: set[int] = set()
        self._failing: dict[int, Update] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lapse: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self.record.latest:
            self._announce()
        self._touch()

    def broadcast(
        self, message: messages.Broadcast, answer: Callable[[messages.Reply], None]
    ) -> None:
        async def run() -> None:
            if message.update.effect == "abort":
                reply = await self._abort(message)
            else:
                async with self._order:
                    reply = await self._broadcast(message, arrived)
            self._waiting -= 1
            answer(reply)

        arrived = self._loop.time()
        if self._waiting >= _MOST_WAITING and message.update.effect != "abort":
            answer(messages.Refused(message.number, f"{_MOST_WAITING} updates are waiting."))
        else:
            self._waiting += 1
            self._start(run())

    def catch_up(self, work: commands.CatchUp) -> None:
        def forget(_: object) -> None:
            self._chasing.discard(work.number)
            self._failing.pop(work.number, None)

        self._start(self._catch_up(work)).add_done_callback(forget)

    async def _abort(self, message: messages.Broadcast) -> messages.Reply:
        targets = [s.instance for s in self._machine.slots if s.state in ("ready", "suspect")]
        self._aborting += 1
        self._announce()
        results = await self._send_to_all(targets, message.update, self._loop.time())
        self._aborting -= 1
        self._announce()
        return _reply(message, results)

    async def _broadcast(self, message: messages.Broadcast, arrived: float) -> messages.Reply:
        update, name = message.update, self._machine.rules.name
        if not self.record.has_room_for(update):
            why = "its record of updates is full. Unload the adapters that are no longer used"
            return messages.Refused(message.number, f"Pool {name!r} refuses {update}: {why}.")
        catching_up = 2 * sum(self.delivery.usual_seconds.values()) + 1
        await until(lambda: not self._chasing, min(catching_up, (update.answer_within or 600) / 2))
        self._chasing.clear()
        left = arrived + message.patience - self._loop.time()
        if not await until(lambda: self._need_not_wait(update), left):
            why = f"had no instance for {update} {self._machine.summary()}"
            return messages.Refused(message.number, f"Pool {name!r} {why}")
        if self._machine.ended is not None:
            return messages.Refused(message.number, self._machine.ended)
        self._running, before = update, self.record.latest
        self._announce()
        results = await self._send_to_all(self._current(), update, arrived)
        reply = _reply(message, results)
        has_worked = any(result.failure is None for result in results.values())
        is_refused = not has_worked and (not isinstance(reply, messages.Replied) or reply.slot >= 0)
        if not is_refused and update.effect != "once":
            self.record.add(update)
        for instance, result in results.items():
            self._settle(instance, update, result, before, is_refused)
        self._running = None
        self._announce()  # the core takes out each instance that is behind
        if self.record.latest != before:
            await self.delivery.save()
        return reply

    def _need_not_wait(self, update: Update) -> bool:
        """We answer only for routes that we know, unless no instance can come up without it."""
        frees_one = any(other.key == update.key for other in self._failing.values())
        return bool(update.answer_within or self._current() or frees_one or self._machine.ended)

    async def _send_to_all(
        self, targets: list[InstanceId], update: Update, arrived: float
    ) -> dict[InstanceId, Result]:
        """Those that have not answered in time go on with it."""
        sends = {at: self._start(self._deliver(at, update)) for at in targets}
        began, deadline = self._loop.time(), arrived + (update.answer_within or math.inf)
        grace = _SLEEP_GRACE_SECONDS if update.topic == "sleep" else _GRACE_SECONDS
        pending = set(sends.values())
        while pending and (left := deadline - self._loop.time()) > 0:
            done, pending = await asyncio.wait(
                pending, timeout=min(left, UPDATE_SECONDS), return_when=asyncio.FIRST_COMPLETED
            )
            # What is not kept cannot be caught up with, so its caller waits for every instance.
            if update.effect != "once" and any(send.result().failure is None for send in done):
                now = self._loop.time()
                deadline = min(deadline, now + max(grace, (now - began) / 4))
        late = Result("it has not answered yet")
        return {at: send.result() if send.done() else late for at, send in sends.items()}

    def _settle(
        self, instance: InstanceId, update: Update, result: Result, before: int, is_refused: bool
    ) -> None:
        slot = self._machine.slots[instance[0]]
        if not slot.runs(instance) or slot.update != before:  # it may have restarted meanwhile
            return
        if result.failure is None:
            self._dispatch(events.Updated(instance, self.record.latest))
        elif is_refused and not result.is_answer:  # it may yet do what others refused
            self._dispatch(events.Updated(instance, None))
        elif not is_refused:
            what = "may differ from the others" if update.effect == "once" else "has to catch up"
            logger.warning("%s %s after %s: %s.", self._named(slot), what, update, result.failure)

    async def _deliver(self, instance: InstanceId, update: Update) -> Result:
        if (result := await self.delivery.deliver(instance, update)).is_lost:
            self._restart(instance, f"{update}: {result.failure}")
        return result

    def _restart(self, instance: InstanceId, detail: str) -> None:
        slot = self._machine.slots[instance[0]]
        if slot.runs(instance) and isinstance(slot.pending, commands.CatchUp):
            self._dispatch(events.Failed(slot.index, slot.pending.number, detail))
        else:
            self._dispatch(events.Accused(instance, "stale", f"failed {detail}"))

    async def _catch_up(self, work: commands.CatchUp) -> None:
        """It looks at the record anew for each step, so a newer update replaces one that fails."""
        instance, slot = (work.slot, work.generation), self._machine.slots[work.slot]
        first, errors, failing_since = self.record.latest, 0, 0.0
        if slot.pending is work and slot.update is None:
            self.delivery.replica(work.slot).applied.clear()
        while slot.pending is work:
            steps = self.record.lacking(self.delivery.replica(work.slot))
            if (
                steps is None
                or self.delivery.is_sending(work.slot)
                or (self._running and not steps)
            ):
                await asyncio.sleep(LOOK_SECONDS)
                continue
            if not steps:
                self._dispatch(events.Updated(instance, self.record.latest))
                self._dispatch(events.Succeeded(work.slot, work.number, slot.node))
                return
            result = await self._replay(instance, step := steps[0])
            if (failure := result.failure) is None:
                self._failing.pop(work.number, None)
                if self.record.latest >= first + _CHASES:
                    self._chasing.add(work.number)
                continue
            if self._failing.get(work.number) != step and slot.pending is work:
                self._failing[work.number], errors, failing_since = step, 0, self._loop.time()
                logger.warning("%s stays out: it fails %s: %s.", self._named(slot), step, failure)
            errors, failing_for = (
                errors + (not result.is_refusal),
                self._loop.time() - failing_since,
            )
            # A new process that errs has no more to gain from a restart than one that refuses.
            is_sick = errors >= _ERRORS and (slot.state != "starting" or not result.status)
            if slot.pending is work and (is_sick or failing_for > _REFUSING_SECONDS):
                self._restart(instance, f"{step}: {failure}")
            seen, rest = self.record.latest, min(0.1 + failing_for / 2, 10.0)
            await until(lambda: self.record.latest != seen, rest)  # noqa: B023

    async def _replay(self, instance: InstanceId, update: Update) -> Result:
        """The instance may have had this update already, or may have nothing to undo."""
        result = await self._deliver(instance, update)
        if update.effect == "undo" and result.status in (400, 404):
            return Result(None)
        if update.topic == "adapter" and result.status == 400:
            await self._deliver(instance, update.undoing(update.parts))
            return await self._deliver(instance, update)
        return result

    def _announce(self) -> None:
        running, latest = self._running, self.record.latest
        holds = self.record.holds + ([running] if running and running.effect == "hold" else [])
        aborts = bool(self._aborting) or any(u.aborts for u in filter(None, [*holds, running]))
        is_asleep = any(update.topic == "sleep" for update in holds)
        self._dispatch(events.Updating(latest, bool(running), bool(holds), aborts, is_asleep))
        if self._lapse is not None:
            self._lapse.cancel()
        if holds and running is None:  # the trainer may have died, or resumed them itself
            lapsed = events.Updating(latest, is_running=False, is_paused=False)
            self._lapse = self._loop.call_later(UPDATE_SECONDS, self._dispatch, lapsed)

    def _touch(self) -> None:
        if self._file is not None:
            in_thread(self._file.touch, lambda error: None)
            self._loop.call_later(TOUCH_SECONDS, self._touch)

    def _current(self) -> list[InstanceId]:
        latest = self.record.latest
        return [
            s.instance for s in self._machine.slots if s.runs(s.instance) and s.update == latest
        ]

    def _named(self, slot: Slot) -> str:
        return f"Slot {slot.index} of {self._machine.rules.name!r}"

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _reply(message: messages.Broadcast, results: dict[InstanceId, Result]) -> messages.Reply:
    """What an instance has said, by preference one on which it worked. Or else our own word."""
    update = message.update
    answers = [
        (result.failure is not None, slot, result.response)
        for (slot, _), result in results.items()
        if result.response and (result.is_answer or not update.answer_within)
    ]
    if answers:
        _, slot, response = min(answers)
        return messages.Replied(message.number, slot, *response)
    if update.answer_within or not results:
        return messages.Replied(
            message.number, -1, 200, [("Content-Type", "application/json")], _RECORDED
        )
    why = f"{update} failed on every instance: {next(iter(results.values())).failure}."
    return messages.Refused(message.number, why, exhausted=True)
