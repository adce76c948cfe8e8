"""The states of one env, as one table, and the moves between them.

A guard does no I/O and never blocks. It acts through its `Host`, and each move that has to wait is
a coroutine, which the driver runs beside those of other guards.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NoReturn, cast

from gymnasium.error import ResetNeeded
from numpy import ndarray

from envpool_mgr._env.episode import Episode, snapshot
from envpool_mgr._env.faults import FAULT_KEY, Fault, Faulted, OutOfTime, Raised, Step, Symptom
from envpool_mgr._env.recording import Recording, Start
from envpool_mgr._env.spec.building import Briefing
from envpool_mgr._env.tenure import KILL_SECONDS, Tenure
from envpool_mgr._env.verdict import Verdict, judge, with_actions, with_server
from envpool_mgr._env.watch import Watch
from envpool_mgr._errors import ConfigError
from envpool_mgr._waiting import Signal

if TYPE_CHECKING:
    from envpool_mgr._core.commands import Reason
    from envpool_mgr._core.events import Outcome
    from envpool_mgr._env.child.carried import Saved
    from envpool_mgr._env.host import Host
    from envpool_mgr._env.process.worker import Answer
    from envpool_mgr._env.spec.plan import EnvPlan

# Every move that a guard may make. Any request can be interrupted, so "retiring" follows any state.
TRANSITIONS: dict[str, set[str]] = {
    "empty": {"loading", "ready"},  # to "ready" with the env of a standby
    "loading": {"leasing", "diagnosing", "retiring"},  # a worker imports the user's code
    "leasing": {"building", "retiring"},  # for the last env to be gone, and for a server
    "building": {"ready", "diagnosing", "retiring"},  # the factory runs
    "ready": {"resetting", "stepping", "calling", "replaying", "offered", "retiring", "empty"},
    "resetting": {"ready", "diagnosing", "retiring"},
    "stepping": {"ready", "diagnosing", "retiring"},
    "calling": {"ready", "diagnosing", "retiring"},  # render, attributes, methods and close
    "replaying": {"ready", "diagnosing", "retiring"},  # a call that another env has had before
    "diagnosing": {"ready", "retiring"},  # a call has failed, and the server is looked at
    "offered": {"ready", "retiring"},  # ready, but the pool may take the lease back
    "retiring": {"loading", "empty", "ready"},  # the env has been told to end
}
_AT_REST = ("empty", "ready", "offered", "retiring")
# The least time that a server gets to answer a probe while our client is still connected.
_LEAST_PROBE_SECONDS = 0.5
_MOST_SPENT_SECONDS = 0.1
# A server may exit normally as soon as it has answered, and its client gets so long to follow.
_LAST_ANSWER_SECONDS = 1.0
_MOST_WATCHES = 3
_REASONS: dict[object, Reason] = {"crash": "exited", "timeout": "unresponsive"}


class Guard:
    """A fault raises `Faulted` once it is dealt with, and the user's bug raises `Raised`.

    After any other exception, call `settle`.
    """

    # The present env. In "empty", "retiring" and the start of "loading" it is the last one.
    tenure: Tenure

    def __init__(self, plan: EnvPlan, host: Host) -> None:
        self._plan, self._host, self._reporter = plan, host, host.reporter
        self._now, self._stopwatch = host.now, host.stopwatch
        self._counts = host.reporter.tally.counts
        self._step_durations = self._counts.calls["step"]
        self.state = "empty"
        self.episode = Episode(plan.fault_budget, plan.fault_window, resumes=plan.resume)
        self._digest = plan.digester.of if plan.digester else None
        self.last_fault: Fault | None = None
        # The `over` of each earlier env that may still be there.
        self._retired: list[Signal[None]] = []
        self.has_env = self._has_ever_built = False
        # An answer that is in, and that nobody has acted on yet.
        self._early: Answer | None = None
        # How many of the earlier envs were reset, and their news.
        self._envs_before, self._old_news = 0, dict[str, Any]()
        # When a replay ends, whatever it is waiting for.
        self.give_up_at = math.inf
        self._watches: list[Watch] = []
        self.is_collected_late = False
        self._numbers: Iterator[int] | None = None
        # The kind of the call under way, if its deadline may be a learned one.
        self._kind: str | None = None
        self._seen = Counter[str]()
        # The kind of reset or build that a learned deadline has cut. None is cut until one works.
        self._cut_early: str | None = None

    @property
    def is_in_call(self) -> bool:
        return self.has_env and not self.tenure.worker.is_idle

    @property
    def news(self) -> dict[str, Any]:
        """The latest of each kind of `InnerEnv.news`, from any env."""
        return self._old_news | (self.tenure.worker.news if self.has_env else {})

    def inherit(self, parents: Guard) -> None:
        self._envs_before, self._old_news = parents._envs_before + parents.has_env, parents.news

    def share_numbers(self, numbers: Iterator[int], *, is_first: bool) -> None:
        self._numbers, self._envs_before = numbers, max(self._envs_before, not is_first)

    def expect_carried(self, carried: Saved | None) -> None:
        """For the next env that is built."""
        self._old_news = {"carried": carried} if carried else {}

    # Getting an env

    def trade_with(self, other: Guard) -> None:
        """Takes the env that the other has reset, and gives it ours, if we have one."""
        ours, self._old_news = self.tenure if self.has_env else None, self.news
        self.tenure, self.has_env = other.tenure, True
        self.tenure.steps_before = -1 if self.tenure.episodes else self._counts.steps
        self.episode.recording = other.episode.recording
        self.episode.seed = other.episode.recording.seed
        if ours is not None:
            other.tenure = ours
        else:
            self._enter("ready")
            self._reporter.env_began(self.tenure.worker.pid)
            other.has_env = False
            other._enter("empty")

    async def load(self, space: Any) -> None:
        """Starts a worker, while the last one ends. It checks observations against `space`."""
        self._enter("loading")
        self._set_deadline(self._plan.import_timeout)
        worker, self._early = await self._host.load(min(self._deadline, self.give_up_at))
        self.tenure, self.has_env = Tenure(self._plan, self._host, worker), True
        self.episode.seed = None
        await self._conclude("build")
        if space is not None:
            self._send("expect", (space,), self._plan.import_timeout)
            await self._conclude("build")

    async def lease(self, deadline: float) -> None:
        """It follows the imports, which may be slow and need no server."""
        self._enter("leasing")
        await self._await_retired()
        self._check_time()
        if (claim := await self._host.lease(max(0.0, deadline - self._now()))) is not None:
            self.tenure.attach(claim)

    async def build(
        self, attributes: dict[str, Any], describe: bool, start: Start | None = None
    ) -> Any:
        """With a `start`, it gets what was carried into that episode, and not the latest."""
        tenure, plan = self.tenure, self._plan
        self._enter("building")
        self._reporter.env_began(None)
        tenure.is_used, tenure.steps_before = True, self._counts.steps
        endpoint = tenure.claim.endpoint if tenure.claim else None
        carried = start.carried if start else self._old_news.get("carried")
        number = next(self._numbers) if self._numbers and self._envs_before else self._envs_before
        briefing = Briefing(plan.deadlines, number, carried, self._host.made_at)
        self._send("build", (endpoint, briefing, attributes, describe), "build")
        [description] = await self._conclude("build")
        tenure.is_built = self._has_ever_built = True
        self._reporter.env_began(tenure.worker.pid)
        self._enter("ready")
        return description

    # Using it

    async def reset(self, seed: int | None, options: Any, *, has_input: bool = False) -> Step:
        self._enter("resetting")
        self.episode.recording = Recording(seed, snapshot(options), self.episode.next_start)
        self._send_reset((seed, options))
        step = await self._conclude("reset", has_input=has_input)
        self._enter("ready")
        self._show_deadline()
        return step

    async def try_reset(self, seed: int | None) -> None:
        """A reset of our own. The env may well refuse it, for lack of the user's options."""
        try:
            await self.reset(seed, None)
        except Raised:
            if self.state != "ready":
                raise

    async def call(self, operation: str, args: tuple[Any, ...]) -> Any:
        plan = self._plan
        self._enter("calling")
        self.tenure.is_unique |= operation == "call_method"
        timeout = plan.reset_timeout if operation == "call_method" else plan.step_timeout
        self._send(operation, args, timeout)
        [result] = await self._conclude(operation)
        self._enter("ready")
        return result

    async def replay(
        self, operation: str, args: tuple[Any, ...], *, borrow: bool = False, is_redo: bool = False
    ) -> tuple[Any, ...]:
        """Makes a call of the cut episode again. The `redo` is the one that has met the fault."""
        self._check_time()
        self._enter("replaying")
        self._began, plan = self._stopwatch(), self._plan
        if operation == "reset":
            self._send_reset(args)
        else:  # never a learned deadline, or an honest pause would seem to be reproduced
            is_long = operation in ("call_method", "restore")
            self._send(operation, args, plan.reset_timeout if is_long else plan.step_timeout)
        answer = await self._conclude(operation if is_redo else "replay", borrow=borrow)
        self._enter("ready")
        return answer

    def end_replay(self, fault: Fault, news: dict[str, Any] | None) -> None:
        """If an env was tried and has not got there, the `news` from before it stand."""
        self.give_up_at = math.inf
        if not fault.resumed and news is not None:
            self.dismiss("worked")
            self._old_news = news
        self.last_fault = fault
        self.episode.learn_outcome(fault)

    def accept_step(self, step: Step, borrow: bool) -> Step:
        """Counts and records a step that `take_step` has not seen come."""
        if self.state != "stepping":
            self._enter("stepping")
        self._early = step
        return cast(Step, self.take_step(0.0, borrow))

    # These two are the healthy step, which takes microseconds. So they spare every call.

    def begin_step(self, action: Any) -> None:
        """Lets the step run. Follow it with `take_step`, and if that gives None, `finish_step`."""
        episode = self.episode
        if episode.is_running:
            episode.actions.append(action.copy() if type(action) is ndarray else snapshot(action))
            self.state, self._began, tenure = "stepping", self._stopwatch(), self.tenure
            if tenure.revoked.is_set:
                self._early = self._lost()
            else:
                tenure.worker.send_step(action)

    def take_step(self, patience: float, borrow: bool) -> Step | None:
        """The step, if it has worked within `patience` seconds."""
        if self.state != "stepping":
            return None
        step = self._early or self.tenure.worker.receive(patience, borrow)
        if type(step) is not tuple:
            self._early = step
            return None
        self.state, self._early = "ready", None
        counts, episode, took = self._counts, self.episode, self._stopwatch() - self._began
        self._step_durations.observe(took)
        if took > counts.slowest_step:
            counts.slowest_step = took
        counts.steps += 1
        episode.steps += 1
        if step[2] or step[3]:
            counts.episodes["terminated" if step[2] else "truncated"] += 1
        recording = episode.recording
        recording.entries.append(episode.actions[-1])
        if self._digest is not None:
            try:
                recording.digests.append(self._digest(step))
            except Exception:
                recording.gap = "resume_key has raised"
                raise
        if len(recording.entries) >= recording.look_at:
            recording.look(self.tenure.worker.news)
            self._show_deadline()
        return step

    async def finish_step(self, borrow: bool) -> Step:
        """For a step that is under way."""
        # The stopwatch runs on while the job is stopped, so only a short time is believed.
        spent = min(self._stopwatch() - self._began, _MOST_SPENT_SECONDS)
        is_first = self._counts.steps == self.tenure.steps_before  # it may have to warm up
        self._set_deadline(self._plan.step_timeout if is_first else "step", spent)
        try:
            return self.accept_step(await self._conclude("step", borrow=borrow), borrow)
        except Faulted:
            self._step_durations.observe(self._stopwatch() - self._began)
            raise

    def invent_step(self) -> Step:
        """The step that reports the fault which has cut the episode."""
        cut_by, self.episode.cut_by = self.episode.cut_by, None
        if cut_by is None:
            raise ResetNeeded("No episode is running: call reset() before step().")
        (fault, observation), penalty = cut_by, self._plan.penalty
        info, reward = {FAULT_KEY: fault.kind}, None if penalty is None else penalty(fault)
        if reward is None:
            return observation, 0.0, False, True, info
        is_number = isinstance(reward, numbers.Real) and not isinstance(reward, bool)
        if not (is_number and math.isfinite(reward)):
            raise ConfigError(f"penalty must return a finite reward or None; got {reward!r}.")
        return observation, float(reward), True, False, info

    # Letting it go

    def offer_lease(self) -> None:
        self._enter("offered")
        self.tenure.offer()

    def withdraw_offer(self) -> None:
        if self.state == "offered" and self.tenure.withdraw_offer():
            self._enter("ready")
        elif self.state == "offered":
            self._retire(None)

    async def close_env(self, reason: Reason | None = None) -> None:
        """Lets the env clean up if it still can, ends it, and hands back the lease."""
        self.withdraw_offer()
        self.end_watches()
        error = await self._ask_to_close() if self.state == "ready" else None
        if self.has_env:
            self._retire(reason)
            await self.tenure.end("kill")
        await self._await_retired()
        if self.state == "retiring":
            self._enter("empty")
        if error is not None:
            raise Raised(error)

    def dismiss(self, outcome: Outcome) -> None:
        """As `close_env`, in the background."""
        self.settle()
        if self.state == "ready":
            self._retire("faulted")
            how: Literal["kill", "close"] = "kill" if self.tenure.revoked.is_set else "close"
            self._host.in_background(self.tenure.end(how, outcome, str(self.last_fault)))

    def end_watches(self) -> bool:
        """Has the late envs end before the next is built. Returns whether there were any."""
        watches, self._watches = self._watches, []
        for watch in watches:
            watch.stop.set()
            self._retired.append(watch.tenure.over)
        return bool(watches)

    def settle(self) -> None:
        """Comes to rest after Ctrl-C or an error. An answer that is still owed would come late."""
        if self.state not in _AT_REST:
            if self.episode.is_running:
                self.episode.recording.gap = "a call in it was interrupted"
            is_whole = self.has_env and self.tenure.is_built and self.tenure.worker.is_idle
            if is_whole and self._early is None and self.state != "diagnosing":
                self._enter("ready")
            else:
                self.drop()

    def drop(self) -> None:
        """Ends the env with no clean-up. It never waits, so the collector may call it."""
        self.withdraw_offer()
        if self.has_env:
            is_suspect = self.state == "diagnosing"
            self._retire(None)
            self.tenure.release("suspect" if is_suspect else None, "its holder left after an error")
        elif self.state == "loading":
            self._enter("retiring")

    def _enter(self, state: str) -> None:
        assert state in TRANSITIONS[self.state], f"from {self.state} to {state}"
        self.state = state

    def _check_time(self) -> None:
        if self._now() >= self.give_up_at:
            raise OutOfTime

    def _set_deadline(self, limit: float | str, spent: float = 0.0) -> None:
        """`limit` is seconds, or the kind of a call whose deadline may be learned."""
        self._kind = limit if isinstance(limit, str) else None
        self._timeout = self._timeout_for(limit) if isinstance(limit, str) else limit
        self._sent_at = self._now() - spent
        self._deadline = self._sent_at + self._timeout

    def _timeout_for(self, kind: str) -> float:
        seen = self._counts.steps if kind == "step" else self._seen[kind] * (not self._cut_early)
        return self._plan.paces[kind].deadline(self._now(), seen)

    def _show_deadline(self) -> None:
        self._counts.step_deadline = self._timeout_for("step")

    def _send_reset(self, args: tuple[Any, ...]) -> None:
        kind, self.tenure.has_had_reset = "reset" if self.tenure.episodes else "first reset", True
        self._send("reset", args, kind)

    def _send(self, operation: str, args: tuple[Any, ...], limit: float | str) -> None:
        self._set_deadline(limit)
        if self.tenure.revoked.is_set:  # its server may be somebody else's by now
            self._early = self._lost()
        elif operation == "step":
            self.tenure.worker.send_step(*args)
        else:
            self.tenure.worker.send(operation, args)

    def _lost(self) -> Symptom:
        return Symptom("crash", str(self.tenure.revoked.value))

    def _late(self) -> Symptom:
        is_hasty = self._kind is not None and self._timeout < self._plan.paces[self._kind].most
        detail = f"the learned {self._timeout:.3g}" if is_hasty else f"{self._timeout:g}"
        if is_hasty and self._kind != "step":
            self._cut_early = self._kind
        return Symptom("timeout", f"no answer within {detail} s", is_hasty=is_hasty)

    async def _answer(self, borrow: bool) -> Answer:
        worker, revoked, claim = self.tenure.worker, self.tenure.revoked, self.tenure.claim
        answer, self._early = self._early, None
        while answer is None and (answer := worker.receive(0.0, borrow)) is None:
            if is_lost := revoked.is_set and worker.is_isolated:
                grace = _LAST_ANSWER_SECONDS if claim and claim.exit_code == 0 else 0.0
                self._deadline = min(self._deadline, self._now() + grace)
            until = min(self._deadline, self.give_up_at) if worker.is_isolated else math.inf
            if (left := until - self._now()) <= 0:
                if until < self._deadline:
                    raise OutOfTime
                return self._lost() if is_lost else self._late()
            await worker.wait(left, Signal() if is_lost else revoked)
        return answer

    async def _conclude(
        self, operation: str, *, borrow: bool = False, has_input: bool = False
    ) -> tuple[Any, ...]:
        answer, claim = await self._answer(borrow), self.tenure.claim
        if isinstance(answer, Symptom) and answer.doubted_ending and claim is not None:
            if await claim.has_crashed(has_hung_up=answer.doubted_ending == "hung up"):
                await self._diagnose(answer, operation, has_input)
            self._set_deadline(self._plan.step_timeout)
            self.tenure.worker.send("confirm_ending", ())  # which does not touch the server
            answer = await self._answer(borrow)
        if isinstance(answer, Symptom):
            await self._diagnose(answer, operation, has_input)
        if self._kind is not None and not self.is_collected_late:
            self._learn_from(self._kind)
        return answer

    def _learn_from(self, kind: str) -> None:
        self._seen[kind] += 1
        kinds = {kind}
        if self._cut_early and kind != "build":  # a replacement has done what was cut
            kinds, self._cut_early = {kind, self._cut_early}, None
        for each in kinds:
            self._plan.paces[each].took(self._now() - self._sent_at, self._now())

    async def _diagnose(self, symptom: Symptom, operation: str, has_input: bool) -> NoReturn:
        self._enter("diagnosing")
        tenure, claim, is_whole = self.tenure, self.tenure.claim, self.tenure.is_built
        fails_probe = False
        if claim is not None and not symptom.is_elsewhere:
            if symptom.kind is None:
                left = min(self._deadline, self.give_up_at) - self._now()
                patience = max(left / 2, _LEAST_PROBE_SECONDS)
                if (fails_probe := not await claim.passes_probe(patience)) and not claim.lost:
                    # A server with room for one client cannot answer until ours has gone. It gets
                    # the whole probe_timeout: a late step is better than a hidden bug.
                    is_whole = False
                    await tenure.stop_worker("kill")
                    fails_probe = not await claim.passes_probe()
            elif symptom.kind == "disconnect":
                await claim.just_died()
            elif symptom.exit is not None and not self._has_ever_built:
                fails_probe = not await claim.passes_probe()  # native clients abort in an outage
            symptom = with_server(symptom, lost=claim.lost, fails_probe=fails_probe)
            if claim.exit_code == 0 and operation == "reset" and tenure.episodes:
                self._retire(None)  # a server that leaves after an episode has not failed
                await tenure.end("kill", "worked")
                raise Faulted(symptom)
        if operation == "step":
            symptom = with_actions(symptom, self.episode.actions)
        verdict = judge(
            symptom, is_built=is_whole, had_bad_data=tenure.had_bad_data, has_input=has_input
        )
        if verdict == "raise":
            assert symptom.error is not None
            if operation in ("step", "call_method"):
                self.episode.recording.gap = "a call in it has raised"
            if is_whole:
                self._enter("ready")
            else:
                self._retire(None)
                await tenure.end("kill", "suspect" if tenure.is_built else None, symptom.detail)
            raise Raised(symptom.error)

        self._report(symptom, operation, verdict)
        raise Faulted(symptom, fails_probe)

    def _report(self, symptom: Symptom, operation: str, verdict: Verdict) -> None:
        """Tells of a fault, and carries out its verdict."""
        tenure, claim, episode = self.tenure, self.tenure.claim, self.episode
        fault = self.last_fault = self._reporter.fault(symptom, operation, episode, claim)
        if episode.is_running:
            episode.recording.take_snapshot_from(tenure.worker.news)
            episode.cut(fault, tenure.worker.last_observation())
        calls = episode.recording.calls_up_to(operation, episode.actions)
        journal = functools.partial(self._reporter.journal, fault, symptom, claim, calls)
        if verdict == "keep":
            tenure.had_bad_data |= fault.kind == "bad_data"
            journal("")
            self._enter("ready")
            return
        self._retire(_REASONS.get(fault.kind, "faulted"))
        self._watches = [watch for watch in self._watches if not watch.tenure.over.is_set]
        # In the background, so that the step returns at its deadline.
        if symptom.is_hasty and operation == "step" and len(self._watches) < _MOST_WATCHES:
            self._retired.remove(tenure.over)
            self._watches.append(Watch(self._host, tenure, self._plan.paces["step"], self._sent_at))
            self._host.in_background(self._watches[-1].run(str(fault), journal))
        else:
            # The next try gets all of its time, which it must not spend on the same hung server.
            is_unwatched = symptom.is_hasty and claim is not None and claim.info.capacity == 1
            outcome: Outcome = "broken" if verdict == "restart" or is_unwatched else "suspect"
            how: Literal["kill", "dump"] = "kill" if tenure.worker.is_idle else "dump"
            self._host.in_background(
                tenure.end(how, "worked" if symptom.is_elsewhere else outcome, str(fault), journal)
            )

    async def _ask_to_close(self) -> BaseException | None:
        """Returns what the env's `close` raises, unless that is a fault."""
        self._enter("calling")
        self._send("close", (), self._plan.close_timeout)
        answer, claim = await self._answer(False), self.tenure.claim
        if not isinstance(answer, Symptom):
            return None
        if answer.kind == "timeout":
            self._reporter.warn(f"was killed in its close(): {answer.detail}")
        return None if answer.kind or (claim and await claim.just_died()) else answer.error

    def _retire(self, reason: Reason | None) -> None:
        self._enter("retiring")
        self._retired = [over for over in (*self._retired, self.tenure.over) if not over.is_set]
        self._envs_before, self._old_news = self._envs_before + self.tenure.has_had_reset, self.news
        self.has_env, self._early = False, None
        self.episode.is_running = False
        self._reporter.env_ended(reason)

    async def _await_retired(self) -> None:
        for over in self._retired:
            limit = min(self._plan.close_timeout + KILL_SECONDS, self.give_up_at - self._now())
            await over.within(limit, self._now)
