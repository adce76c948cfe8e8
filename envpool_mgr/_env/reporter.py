"""Counts, logs and journals what happens to an env, for its pool or for itself."""

from __future__ import annotations

import dataclasses
import json
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from envpool_mgr._core.commands import Reason
from envpool_mgr._core.slot import Slot
from envpool_mgr._env.episode_file import EpisodeFile
from envpool_mgr._env.faults import Fault, Symptom
from envpool_mgr._env.journal_line import incident_of
from envpool_mgr._env.recording import Recording
from envpool_mgr._env.setup import MOST_CALLS
from envpool_mgr._env.spec.plan import EnvPlan
from envpool_mgr._errors import describe_error
from envpool_mgr._observe import summary
from envpool_mgr._observe.counts import Counts, Histogram, ResumeOutcome, Tally
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._observe.log_dir import LogDir
from envpool_mgr._observe.stalls import Caller
from envpool_mgr._observe.status import RECENT_INCIDENTS, Loss, PoolStatus, loss_of, slot_status
from envpool_mgr._pool import client
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._waiting import block

logger = logging.getLogger("envpool_mgr.env")

_INVENTED_STEP_ADVICE = (
    " The step that reports it is invented, so do not train on it. Leave out truncated steps that "
    'have info["envpool_fault"]. Stable-Baselines3 and TorchRL in this process do so unasked, '
    "and so does RLlib under configure."
)


class Reporter(ABC):
    def __init__(self, plan: EnvPlan, caller: Caller | None = None) -> None:
        self._plan, self.name, self.tally = plan, plan.name, Tally(caller, is_env=True)
        self.stalls = self.tally.stalls
        # Whether an adapter keeps invented steps from the trainer, so that the user need not.
        self.has_adapter = False
        self._told: set[str] = set()

    def fault(
        self,
        symptom: Symptom,
        operation: str,
        claim: client.Claim | None,
        recording: Recording | None,
        *,
        seed: int | None,
        is_lost: bool = False,
        episode: int = 0,
        step: int = 0,
        recent_actions: tuple[Any, ...] = (),
    ) -> tuple[Fault, Callable[[str], None]]:
        """The fault, and a function that journals it once the env's stack is known.

        `recording` has led up to it, and `is_lost` says that it costs an episode.
        """
        assert symptom.kind is not None
        fault = Fault(
            kind=symptom.kind,
            detail=symptom.detail,
            operation=operation,
            time=time.time(),
            episode=episode,
            step=step,
            seed=seed,
            recent_actions=recent_actions,
            slot=claim.slot if claim else None,
            generation=claim.generation if claim else None,
            endpoint=claim.endpoint if claim else None,
            exit_code=symptom.exit.code if symptom.exit else claim.exit_code if claim else None,
        )
        self.tally.counts.faults[fault.kind] += 1
        self._note_for_summary()
        advice = self._episode_is_lost() if is_lost else ""
        self._send(None)
        logger.warning("Fault in %r, episode %d: %s.%s", self.name, episode, fault, advice)
        has_folder = self._plan.pool or self._plan.log_dir
        calls = recording.calls() if recording and has_folder else None

        def journal(stack: str) -> None:
            holder = claim.holder if claim else None
            incident = incident_of(fault, symptom, pool=self.name, holder=holder, stack=stack)
            self._send(incident, EpisodeFile.of(self._plan, calls).encoded() if calls else None)

        return fault, journal

    def resume_ended(self, fault: Fault, outcome: ResumeOutcome, why: str) -> None:
        self.tally.counts.resumes[outcome] += 1
        if fault.resumed:
            self.stalls.is_broken = False
            logger.info("Episode %d of %r has resumed.", fault.episode, self.name)
        else:
            advice = self._episode_is_lost()
            level = logging.WARNING if advice else logging.INFO
            logger.log(
                level, "Episode %d of %r is cut: %s.%s", fault.episode, self.name, why, advice
            )
        self._send(None)

    def warn(self, what: str) -> None:
        logger.warning("An env of %r %s.", self.name, what)

    def forgot(self, uncarried: list[str], incomplete: Iterable[str] = ()) -> None:
        """Tells once of what a new env lacks."""
        if uncarried and self._is_first("uncarried"):
            names = json.dumps([*self._plan.carry, *uncarried], ensure_ascii=False)
            self.warn(
                f"has replaced another, and forgotten {', '.join(uncarried)}, which that one had "
                f"changed by itself. To keep them, pass carry={names}"
            )
        for method in filter(self._is_first, incomplete):
            self.warn(
                f"has replaced another, and its simulator has had only the latest calls of "
                f"{method}(), since no more than {MOST_CALLS} or 64 MiB are kept"
            )

    def refused(self, method: str, error: BaseException) -> None:
        if self._is_first(f"refused {method}"):
            self.warn(
                f"has replaced another, and lacks what {method}() did to that one: the same call "
                f"now raises {describe_error(error)}"
            )

    def env_began(self, pid: int | None) -> None:  # noqa: B027  (a pool's slots are its servers)
        """Called with None before the factory is, and with the env's process once it is built."""

    def env_ended(self, reason: Reason | None) -> None:
        """`reason` is None if no replacement is meant to follow."""
        self._send(None)

    async def closed(self) -> None:
        await self.flush()
        summary.closed(self.tally)

    @abstractmethod
    def status(self, *, history: bool = False) -> PoolStatus: ...

    @abstractmethod
    async def flush(self) -> None:
        """Waits, briefly, until all reports have arrived."""

    @abstractmethod
    def _send(self, incident: Incident | None, episode: bytes | None = None) -> None: ...

    def _note_for_summary(self) -> None:  # noqa: B027
        """Called at each fault."""

    def _episode_is_lost(self) -> str:
        """Counts it, and returns the advice that is due."""
        self.tally.counts.episodes["fault"] += 1
        return _INVENTED_STEP_ADVICE if not self.has_adapter and self._is_first("invented") else ""

    def _is_first(self, topic: str) -> bool:
        is_first = topic not in self._told
        self._told.add(topic)
        return is_first


class PoolReporter(Reporter):
    def __init__(self, plan: EnvPlan, caller: Caller, pool: PoolInfo) -> None:
        super().__init__(plan, caller)
        self._pool = pool

    def status(self, *, history: bool = False) -> PoolStatus:
        return block(client.status(self._pool, history))

    async def flush(self) -> None:
        await client.flush(self._pool)

    def _send(self, incident: Incident | None, episode: bytes | None = None) -> None:
        client.report(self._pool, self.tally, incident, episode)

    def _note_for_summary(self) -> None:
        if self._pool.has_own_summary:
            summary.met_fault(self.name, self._pool.address, self.tally)


class SoloReporter(Reporter):
    """Shows an env without a pool as a pool of one, whose instance is the env's own process."""

    def __init__(self, plan: EnvPlan, caller: Caller) -> None:
        super().__init__(plan, caller)
        self._made_at = time.time()
        self._log_dir = LogDir(plan.name, plan.log_dir) if plan.log_dir else None
        self._slot = Slot(0, time.monotonic(), "stopped")
        self._pid: int | None = None
        self._started_at: float | None = None
        self._recoveries = Histogram()
        self._recent: deque[Incident] = deque(maxlen=RECENT_INCIDENTS)

    def env_began(self, pid: int | None) -> None:
        slot, now = self._slot, time.monotonic()
        slot.enter("starting" if pid is None else "ready", now)
        if pid is not None:
            self._pid, self._started_at = pid, time.time()
            slot.generation += 1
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
            name=self.name,
            started_at=self._made_at,
            slots=(slot,),
            waiters=0,
            counts=self.tally.counts.copy(),
            loss=self._loss(),
            acquire_durations=Histogram(),
            recovery_durations=self._recoveries,
            last_failure=slot.last_failure,
            calls_in_flight=self.tally.in_flight(),
            incidents=recent if history else (),
        )

    async def flush(self) -> None:
        if self._log_dir is not None:
            self._log_dir.close()

    def _send(self, incident: Incident | None, episode: bytes | None = None) -> None:
        if incident is not None:
            self._slot.last_failure = incident.detail
            self._recent.append(incident)
            if self._log_dir is not None:
                self._log_dir.record(incident, episode=episode)

    def _note_for_summary(self) -> None:
        summary.met_fault(self.name, None, self.tally)

    def _loss(self) -> Loss:
        """That of all envs of a vector env."""
        caller, now = self.stalls.caller, time.monotonic()
        stalls = caller.standing()
        return loss_of(caller.lost.with_stalls(stalls, now), stalls, now)


def merged(parts: Sequence[PoolStatus]) -> PoolStatus:
    """The statuses of several envs without a pool, as that of one pool."""
    counts, recoveries = Counts(), Histogram()
    for part in parts:
        counts.add(part.counts)
        recoveries.add(part.recovery_durations)
    return dataclasses.replace(
        parts[0],
        slots=tuple(dataclasses.replace(p.slots[0], slot=i) for i, p in enumerate(parts)),
        counts=counts,
        recovery_durations=recoveries,
        calls_in_flight=sum(part.calls_in_flight for part in parts),
        incidents=tuple(sorted((i for p in parts for i in p.incidents), key=lambda i: i.time)),
    )
