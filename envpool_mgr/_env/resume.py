"""Replays an episode that a fault has cut on a fresh env, and takes it on from there."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from envpool_mgr._env.episode import snapshot
from envpool_mgr._env.faults import Faulted, OutOfTime, Raised
from envpool_mgr._env.recording import Call
from envpool_mgr._errors import PoolUnavailable, describe_error

if TYPE_CHECKING:
    from envpool_mgr._env.digests import Digest
    from envpool_mgr._env.guard import Guard
    from envpool_mgr._env.host import Host
    from envpool_mgr._env.spec.plan import EnvPlan
    from envpool_mgr._observe.counts import ResumeOutcome

_MOST_REPLAYS = 3
# After so many replays in a row have differed, the env is taken to be one that does not replay.
_MOST_DIFFERENCES = 3


@dataclasses.dataclass(eq=False)
class _Abandoned(Exception):
    outcome: ResumeOutcome
    why: str


class Resumer:
    """Like the guard, it does no I/O."""

    def __init__(self, plan: EnvPlan, host: Host, guard: Guard) -> None:
        self._plan, self._host, self._guard = plan, host, guard
        self._differences = 0

    async def resume(
        self, faulted: Faulted, failed: Call, space: Any, borrow: bool = False
    ) -> tuple[Any, ...] | None:
        """The answer to the call that has failed, or None if its episode stays cut."""
        guard, fault, news = self._guard, self._guard.last_fault, self._guard.news
        assert fault is not None
        outcome: ResumeOutcome = "failed"
        why, guard.give_up_at = "it was interrupted", self._host.now() + self._plan.resume_timeout
        try:
            answer = await self._replay_and_redo(faulted, failed, space, borrow)
            outcome = "resumed"
        except Raised:  # that is what the call really does
            outcome, why = "resumed" if guard.state == "ready" else "failed", "the env has raised"
            raise
        except _Abandoned as abandoned:
            answer, outcome, why = None, abandoned.outcome, abandoned.why
        except (OutOfTime, PoolUnavailable):
            answer, outcome = None, "timeout"
            why = f"it took longer than resume_timeout={self._plan.resume_timeout:g} s"
        finally:
            was_tried = outcome in ("resumed", "reproduced") and failed.operation == "step"
            fault = dataclasses.replace(
                fault,
                resumed=outcome == "resumed",
                reproduced=outcome == "reproduced" if was_tried else None,
            )
            guard.end_replay(fault, None if outcome == "skipped" else news)
            self._host.reporter.resume_ended(fault, outcome, why)
        return answer

    async def _replay_and_redo(
        self, faulted: Faulted, failed: Call, space: Any, borrow: bool
    ) -> tuple[Any, ...]:
        guard, first = self._guard, self._guard.last_fault
        assert first is not None
        if why := self._obstacle():
            raise _Abandoned("skipped", why)
        first_is_elsewhere = faulted.symptom.is_elsewhere
        for _ in range(_MOST_REPLAYS):
            guard.dismiss("worked" if faulted.symptom.is_elsewhere else "suspect")
            is_redo = False
            try:
                if await self._open(space):
                    await self._replay()
                    is_redo = True
                    return await guard.replay(*failed, borrow=borrow, is_redo=True)
            except Faulted as again:
                faulted, claim = again, guard.tenure.claim
                if is_redo and (first_is_elsewhere or again.symptom.is_elsewhere):
                    raise _Abandoned("failed", "a service that it needs is out") from None
                # The server may only have passed its probe. The pool restarts it this time.
                is_same = claim and (claim.slot, claim.generation) == (first.slot, first.generation)
                if is_redo and not is_same:
                    raise _Abandoned("reproduced", "it has failed there again") from None
                if not is_redo:
                    guard.end_watches()
        raise _Abandoned("failed", f"{_MOST_REPLAYS} replays have met faults")

    def _obstacle(self) -> str | None:
        if self._differences >= _MOST_DIFFERENCES:
            return "the env does not replay"
        if self._guard.episode.is_over_budget:
            return "the fault budget is used up"
        return self._guard.episode.recording.gap

    async def _open(self, space: Any) -> bool:
        """Gets an env as far as its reset. False if it is worth trying another."""
        guard, recording = self._guard, self._guard.episode.recording
        try:
            await guard.load(space)
            await guard.lease(guard.give_up_at)
            await guard.build(recording.start.attributes, False, recording.start)
            for call in recording.start.calls:
                await guard.replay(*call)
            step = await guard.replay("reset", (recording.seed, snapshot(recording.options)))
        except Raised as raised:
            if guard.end_watches():  # a late env may hold a port that this one needs
                return False
            raise _Abandoned("failed", f"a new env raised {describe_error(raised.error)}") from None
        guard.tenure.episode_began(guard.episode.seeds)
        self._verify(recording.first, step, "its reset")
        return True

    async def _replay(self) -> None:
        guard, recording = self._guard, self._guard.episode.recording
        (entries, digests), saved = recording.to_replay(), recording.snapshot
        number = first = saved.steps if saved else 0
        try:
            for entry in entries:
                if type(entry) is Call:
                    await guard.replay(entry.operation, snapshot(entry.args))
                    continue
                if saved is not None and number == first:
                    await guard.replay("restore", (saved,))
                step = await guard.replay("step", (snapshot(entry),))
                self._verify(digests[number - first], step, f"step {number + 1}")
                number += 1
        except Raised as raised:
            raise self._differs(f"step {number + 1}", describe_error(raised.error)) from None
        self._differences = 0

    def _verify(self, first: Digest, step: Any, where: str) -> None:
        assert self._plan.digester is not None
        if part := self._plan.digester.difference(first, step):
            raise self._differs(where, part)

    def _differs(self, where: str, part: str) -> _Abandoned:
        why = f"its replay differs at {where}, in {part}"
        self._differences += 1
        if self._differences == _MOST_DIFFERENCES:
            self._host.reporter.warn(
                f"has failed to replay {_MOST_DIFFERENCES} episodes in a row, so no more are "
                f"resumed. The last time, {why}. Seed all of its chance in reset, or have "
                "resume_key pick what must match"
            )
        return _Abandoned("differed", why)
