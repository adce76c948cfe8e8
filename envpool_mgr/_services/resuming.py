"""Sticky calls that are replayed on another instance when theirs fails."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_intdigest

from envpool_mgr._core.events import Accused, InstanceId, Preference
from envpool_mgr._errors import InstanceLost, PoisonInput, PoolUnavailable
from envpool_mgr._loop_thread import call_from_thread, on_loop
from envpool_mgr._observe.counts import FaultKind, ResumeOutcome
from envpool_mgr._pool import client
from envpool_mgr._services.attempt import Attempt
from envpool_mgr._services.calls import Call, NotSent, Reply, ReplyRule
from envpool_mgr._services.dispatcher import Dispatcher
from envpool_mgr._services.lease_cache import CachedLease
from envpool_mgr._services.request import Request
from envpool_mgr._services.sticky import StickyServer
from envpool_mgr._verbs import CallOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

MOST_CALLS, MOST_BYTES = 10_000, 64 * 2**20
_ATTEMPTS = 3

# What has come of sending a call: a reply, which may be a wrong one, or none.
_Result = Attempt | InstanceLost


class ResumingServer(StickyServer):
    """Calls may overlap. After a fault they are tried again in turn, so that blame is clear."""

    def __init__(
        self, dispatcher: Dispatcher, lease: CachedLease, key: ReplyRule | None, patience: float
    ) -> None:
        self._key, self._patience, self._turn = key, patience, asyncio.Lock()
        self._record: list[tuple[Call, Any]] = []
        self._bytes = 0
        # Why the record is of no use, and why every call fails, once that is so.
        self._gap: str | None = None
        self._end: str | None = None
        # Those that it has left, and that may live on with some of its state.
        self._left: list[InstanceId] = []
        self._is_replaying = False
        self._repair: asyncio.Task[None] | None = None
        super().__init__(dispatcher, lease)

    def fail(self, detail: str, *, kind: FaultKind = "disconnect") -> None:
        self._end = self._end or detail
        super().fail(detail, kind=kind)

    async def request(self, method: str, path: str, **options: Unpack[CallOptions]) -> Reply:
        call = Call(method, path, **options)
        async with self._turn:
            await self._mend()
        with self._unless_interrupted():
            lease, result = self._lease, await self._send(call)
            if lease is self._lease and _has_worked(result):
                return self._keep(call, result)
            async with self._turn:
                return await self._try_again(call, lease, result)

    async def _try_again(self, call: Call, lease: CachedLease, result: _Result) -> Reply:
        judge, experiment = self._dispatcher.judge, Request(call, None, False, None)
        for _ in range(_ATTEMPTS - 1):
            if isinstance(result, Attempt) and result.wrong is not None:
                if lease is self._lease and not await self._move_for_an_opinion():
                    return self._unopposed(call, result)
                experiment.failed(result, result.wrong.detail)
            await self._mend()
            before, lease, result = result, self._lease, await self._send(call)
            if _has_worked(result):
                assert isinstance(result, Attempt)
                judge.answered_at_last(experiment, result)
                return self._keep(call, result)
            if self._is_alike(call, before, result):
                self._count("reproduced")
                if isinstance(result, Attempt):
                    return self._keep(call, result)
                self._repair_soon()
                raise PoisonInput(f"{call} brings down or hangs its server, each time.") from result
        raise self._give_up("failed", f"{call} has failed on {_ATTEMPTS} instances")

    def _is_alike(self, call: Call, first: _Result, second: _Result) -> bool:
        if isinstance(first, Attempt) and isinstance(second, Attempt):
            is_credible = self._dispatcher.judge.evidence.is_credible(call.route, self.slot)
            return first.wrong is not None and is_credible
        return type(first) is type(second) is InstanceLost

    def _unopposed(self, call: Call, attempt: Attempt) -> Reply:
        assert attempt.wrong is not None
        if attempt.wrong.may_be_answer:
            return self._keep(call, attempt)
        self.fail(f"{call}: {attempt.wrong.detail}", kind=attempt.wrong.kind)
        raise InstanceLost(f"{self._end}, and no other instance could be asked.")

    async def _send(self, call: Call) -> _Result:
        if self.lost is not None:
            return NotSent(self.lost)
        try:
            attempt = await self._dispatcher.send(call, sticky=self._lease, judges_itself=True)
        except InstanceLost as error:
            return error
        self._has_answered |= attempt.wrong is None
        return attempt

    def _keep(self, call: Call, attempt: Any) -> Reply:
        reply: Reply = attempt.reply()
        self._bytes += len(call.body or b"")
        if len(self._record) >= MOST_CALLS or self._bytes > MOST_BYTES:
            self._gap = f"it has more than {MOST_CALLS} calls or {MOST_BYTES // 2**20} MiB"
        if self._gap is None:
            self._record.append((call, self._digest(reply)))
        return reply

    def _digest(self, reply: Reply) -> Any:
        if not reply.ok:  # an error's text often names a time or a process
            return reply.status
        return reply.status, self._key(reply) if self._key else xxh3_64_intdigest(reply.body)

    @contextlib.contextmanager
    def _unless_interrupted(self) -> Iterator[None]:
        try:
            yield
        except (InstanceLost, PoisonInput):
            raise
        except BaseException:
            self._gap = "one of its calls was interrupted, and may have run"
            raise

    # Moving

    async def _move_for_an_opinion(self) -> bool:
        """Leaves an instance that is alive, unless there is no other to go to."""
        if self._gap is not None:
            return False
        others = Preference((*self._left, self._lease.claim.instance))
        try:
            lease = await self._dispatcher.leases.take(0.0, others)
        except InstanceLost:
            return False
        except PoolUnavailable:  # to wait with a lease in hand could jam the pool
            lease = None
        self._has_answered = False
        self._leave()
        await self._mend(lease)
        return True

    async def _mend(self, offered: CachedLease | None = None) -> None:
        """Makes sure of an instance that has had every recorded call. Needs the turn."""
        if self._end is not None:
            raise InstanceLost(f"Its instance was lost: {self._end}.")
        if self.lost is None and not self._is_replaying:
            return
        if self._gap is not None:
            raise self._give_up("skipped", f"{self.lost}, and {self._gap}")
        self._is_replaying = True  # it stays so if this is cancelled
        for _ in range(_ATTEMPTS):
            await self._move(offered)
            offered = None
            if await self._replay():
                self._is_replaying = False
                self._count("resumed")
                return
        raise self._give_up("failed", f"{_ATTEMPTS} replays have met faults")

    async def _move(self, offered: CachedLease | None) -> None:
        claim, leases = self._lease.claim, self._dispatcher.leases
        if claim.lost is None:
            self._left.append(claim.instance)
            if claim.info.max_size == claim.info.capacity == 1 and not claim.info.attached:
                why = "has the state of calls that are to be replayed"
                client.accuse(claim.info, Accused(claim.instance, "stale", why))
        self._leave()
        self.moves += 1
        try:
            preference = Preference(tuple(self._left)) if self._left else None
            self._settle_on(offered or await leases.take(self._patience, preference))
        except InstanceLost:
            raise self._give_up("failed", "the pool has no other instance") from None
        except PoolUnavailable:
            self._give_up("timeout", "no other instance could be had")
            raise

    async def _replay(self) -> bool:
        """False after a fault. It probes first, or a second outage would be blamed on a call."""
        if not await on_loop(self._lease.claim.passes_probe()):
            super().fail("it fails its probe")
            return False
        for number, (call, digest) in enumerate(self._record, 1):
            result = await self._send(call)
            if not isinstance(result, Attempt):
                return False
            if self._digest(result.reply()) != digest:
                if result.wrong is None:
                    why = f"in its replay, the reply to call {number}, {call}, differs"
                    raise self._give_up("differed", f"{why}. resume_key can pick what must match")
                super().fail(f"{call}: {result.wrong.detail}", kind=result.wrong.kind)
                return False
        return True

    def _settle_on(self, lease: CachedLease) -> None:
        super()._settle_on(lease)
        loop = self._dispatcher.loop
        lease.claim.revoked.listeners.add(lambda: call_from_thread(loop, self._repair_soon))

    def _repair_soon(self) -> None:
        """So that the replay overlaps with whatever the caller does between its calls."""

        async def repair() -> None:
            async with self._turn:
                with contextlib.suppress(Exception):  # the next call will meet it too
                    await self._mend()

        if self._end is None and (self._repair is None or self._repair.done()):
            self._repair = self._dispatcher.loop.create_task(repair())

    def _give_up(self, outcome: ResumeOutcome, why: str) -> InstanceLost:
        self._end = why
        self._count(outcome)
        self._leave()
        return InstanceLost(f"Its instance was lost, and it could not resume: {why}.")

    def _count(self, outcome: ResumeOutcome) -> None:
        self._dispatcher.leases.tally.counts.resumes[outcome] += 1

    def _close(self) -> None:
        self._end = "its block has ended"
        if self._repair is not None:
            self._repair.cancel()
        self._leave()


def _has_worked(result: _Result) -> bool:
    return isinstance(result, Attempt) and result.wrong is None
