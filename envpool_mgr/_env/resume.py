"""Replays an episode that a fault has cut on a new env, and does there what has failed.

A replay begins with the env as the episode found it, so statistics count no step twice. The reset
follows, and then each step and change in order. `render` and methods that change nothing are left
out, unless they draw from the env's generator. Every reset needs a seed, because many envs keep a
generator that cannot be copied. The failed step is tried on one fresh instance only, so that a bad
action cannot break each server of the pool in turn.

An attempt ends as `resumed`, `reproduced`, `differed` or `timeout`; as `failed` if the replays met
faults or the pool has gone; or as `skipped` if the episode is past a limit.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from typing import TypeVar

from envpool_mgr._env.bring_up import Differs
from envpool_mgr._env.episode import Episodes, Seeds
from envpool_mgr._env.faults import Fault, Faulted, OutOfTime, Raised
from envpool_mgr._env.host import Host
from envpool_mgr._env.leased_env import LeasedEnv
from envpool_mgr._env.recording import Recording
from envpool_mgr._env.succession import Succession
from envpool_mgr._errors import PoolUnavailable, describe_error
from envpool_mgr._observe.counts import ResumeOutcome

T = TypeVar("T")
Request = Callable[[LeasedEnv], Awaitable[T]]

_MOST_REPLAYS = 3
# After so many replays in a row have differed, the env is taken to be one that does not replay.
_MOST_DIFFERENCES = 3


@dataclasses.dataclass(eq=False)
class _NotResumed(Exception):
    outcome: ResumeOutcome
    why: str


class Resumer:
    def __init__(self, host: Host, envs: Succession, episodes: Episodes, seeds: Seeds) -> None:
        self._host, self._envs, self._episodes, self._seeds = host, envs, episodes, seeds
        self._differences = 0

    async def resume(
        self, fault: Fault, faulted: Faulted, redo: Request[T], ended: Callable[[Fault], None]
    ) -> T | None:
        """None if the episode stays cut. However this ends, `ended` gets the fault's last form."""
        envs, now, limit = self._envs, self._host.now, self._host.plan.resume_timeout
        outcome: ResumeOutcome = "failed"
        why, until = "it was interrupted", now() + limit
        try:
            answer = await self._replay(fault, faulted.symptom.is_elsewhere, redo, until)
            outcome = "resumed"
            return answer
        except Raised:  # that is what the call really does
            outcome, why = "resumed" if envs.ready() else "failed", "the env has raised"
            raise
        except _NotResumed as stop:
            outcome, why = stop.outcome, stop.why
        except (OutOfTime, PoolUnavailable) as error:
            outcome, why = "timeout", f"it took longer than resume_timeout={limit:g} s"
            if isinstance(error, PoolUnavailable) and now() < until - 0.5:  # it did not wait
                outcome, why = "failed", str(error).rstrip(".")
        finally:
            if outcome == "resumed" and envs.env is not None:
                envs.env.end_replay()
            elif outcome != "skipped":
                envs.dismiss("worked")
            was_tried = outcome in ("resumed", "reproduced") and fault.operation == "step"
            reproduced = outcome == "reproduced" if was_tried else None
            fault = dataclasses.replace(fault, resumed=outcome == "resumed", reproduced=reproduced)
            self._episodes.learn_outcome(fault)
            self._host.reporter.resume_ended(fault, outcome, why)
            ended(fault)
        return None

    async def try_again(self, redo: Request[T]) -> T | None:
        """For a call that has raised. None if the episode cannot be brought that far again."""
        until = self._host.now() + self._host.plan.resume_timeout
        with contextlib.suppress(_NotResumed, OutOfTime, PoolUnavailable):
            return await self._replay(None, False, redo, until)
        return None

    async def _replay(
        self, first: Fault | None, is_elsewhere: bool, redo: Request[T], until: float
    ) -> T:
        envs, recording, was_elsewhere = self._envs, self._recording(), is_elsewhere
        for attempt in range(1, _MOST_REPLAYS + 1):
            envs.dismiss("worked" if was_elsewhere else "suspect", str(first or ""))
            try:
                env = await envs.open(until, has_run=True, along=recording)
            except Faulted as again:
                was_elsewhere = again.symptom.is_elsewhere
                envs.end_watches()
                continue
            except Raised as raised:
                # A late env, or another job, may have held a port that this one needs.
                if envs.end_watches() or attempt == 1:
                    continue
                why = f"a new env raised {describe_error(raised.error)}"
                raise _NotResumed("failed", why) from None
            except Differs as differs:
                raise self._differed(differs) from None
            self._differences = 0
            env.episode_began(self._seeds.rng)
            try:
                return await redo(env)
            except Faulted as again:
                was_elsewhere, claim = again.symptom.is_elsewhere, again.claim
            if is_elsewhere or was_elsewhere:
                raise _NotResumed("failed", "a service that it needs is out")
            # The same server may only have passed its probe. The pool restarts it this time.
            if not (claim and first) or (claim.slot, claim.generation) != (
                first.slot,
                first.generation,
            ):
                raise _NotResumed("reproduced", "it has failed there again")
        raise _NotResumed("failed", f"{_MOST_REPLAYS} replays have met faults")

    def _recording(self) -> Recording:
        recording = self._episodes.recording
        assert recording is not None
        if self._differences >= _MOST_DIFFERENCES:
            raise _NotResumed("skipped", "the env does not replay")
        if recording.gap:
            raise _NotResumed("skipped", recording.gap)
        return recording

    def _differed(self, differs: Differs) -> _NotResumed:
        why = f"its replay differs at {differs.where}, in {differs.part}"
        self._differences += 1
        if self._differences == _MOST_DIFFERENCES:
            self._host.reporter.warn(
                f"has failed to replay {_MOST_DIFFERENCES} episodes in a row, so no more are "
                f"resumed. The last time, {why}. Seed all of its chance in reset, or have "
                "resume_key pick what must match"
            )
        return _NotResumed("differed", why)
