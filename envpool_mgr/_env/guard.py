"""The states of one env, as one table, and the moves between them.

A guard does no I/O and never blocks. It acts through its `Host`, and each move that has to wait is
a coroutine, which the driver runs beside those of other guards.
"""

from __future__ import annotations

import functools
import math
import numbers
from typing import TYPE_CHECKING, Any, Literal, NoReturn, cast

from gymnasium.error import ResetNeeded
from numpy import ndarray

from envpool_mgr._env.episode import Episode, snapshot
from envpool_mgr._env.faults import FAULT_KEY, Fault, Faulted, Raised, Step, Symptom
from envpool_mgr._env.spec.building import Briefing
from envpool_mgr._env.tenure import KILL_SECONDS, Tenure
from envpool_mgr._env.verdict import judge, with_actions, with_server
from envpool_mgr._errors import ConfigError
from envpool_mgr._waiting import Signal

if TYPE_CHECKING:
    from envpool_mgr._core.commands import Reason
    from envpool_mgr._core.events import Outcome
    from envpool_mgr._env.host import Host
    from envpool_mgr._env.process.worker import Answer
    from envpool_mgr._env.spec.plan import EnvPlan

# Every move that a guard may make. Any request can be interrupted, so "retiring" follows any state.
TRANSITIONS: dict[str, set[str]] = {
    "empty": {"loading"},
    "loading": {"leasing", "diagnosing", "retiring"},  # a worker imports the user's code
    "leasing": {"building", "retiring"},  # for the last env to be gone, and for a server
    "building": {"ready", "diagnosing", "retiring"},  # the factory runs
    "ready": {"resetting", "stepping", "calling", "offered", "retiring"},
    "resetting": {"ready", "diagnosing", "retiring"},
    "stepping": {"ready", "diagnosing", "retiring"},
    "calling": {"ready", "diagnosing", "retiring"},  # render, attributes, methods and close
    "diagnosing": {"ready", "retiring"},  # a call has failed, and the server is looked at
    "offered": {"ready", "retiring"},  # ready, but the pool may take the lease back
    "retiring": {"loading", "empty"},  # the env has been told to end
}
_AT_REST = ("empty", "ready", "offered", "retiring")
# The least time that a server gets to answer a probe while our client is still connected.
_LEAST_PROBE_SECONDS = 0.5
_MOST_SPENT_SECONDS = 0.1
# A server may exit normally as soon as it has answered, and its client gets so long to follow.
_LAST_ANSWER_SECONDS = 1.0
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
        self.episode = Episode(plan.fault_budget, plan.fault_window)
        self.last_fault: Fault | None = None
        # The `over` of each earlier env that may still be there.
        self._retired: list[Signal[None]] = []
        self._has_env = self._has_ever_built = False
        # An answer that is in, and that nobody has acted on yet.
        self._early: Answer | None = None
        # How many of the earlier envs were reset, and their news.
        self._envs_before, self._old_news = 0, dict[str, Any]()

    @property
    def is_in_call(self) -> bool:
        return self._has_env and not self.tenure.worker.is_idle

    @property
    def news(self) -> dict[str, Any]:
        """The latest of each kind of `InnerEnv.news`, from any env."""
        return self._old_news | (self.tenure.worker.news if self._has_env else {})

    def inherit(self, parents: Guard) -> None:
        self._envs_before, self._old_news = parents._envs_before + parents._has_env, parents.news

    # Getting an env

    async def load(self, space: Any) -> None:
        """Starts a worker, while the last one ends. It checks observations against `space`."""
        self._enter("loading")
        self._set_deadline(self._plan.import_timeout)
        worker, self._early = await self._host.load(self._deadline)
        self.tenure, self._has_env = Tenure(self._plan, self._host, worker), True
        self.episode.seed = None
        await self._conclude("build")
        if space is not None:
            self._send("expect", (space,), self._plan.import_timeout)
            await self._conclude("build")

    async def lease(self, deadline: float) -> None:
        """It follows the imports, which may be slow and need no server."""
        self._enter("leasing")
        await self._await_retired()
        if (claim := await self._host.lease(max(0.0, deadline - self._now()))) is not None:
            self.tenure.attach(claim)

    async def build(self, attributes: dict[str, Any], describe: bool) -> Any:
        tenure, plan = self.tenure, self._plan
        self._enter("building")
        self._reporter.env_began(None)
        tenure.is_used = True
        endpoint = tenure.claim.endpoint if tenure.claim else None
        carried = self._old_news.get("carried")
        briefing = Briefing(plan.deadlines, self._envs_before, carried, self._host.made_at)
        self._send("build", (endpoint, briefing, attributes, describe), plan.reset_timeout)
        [description] = await self._conclude("build")
        tenure.is_built = self._has_ever_built = True
        self._reporter.env_began(tenure.worker.pid)
        self._enter("ready")
        return description

    # Using it

    async def reset(self, seed: int | None, options: Any, *, has_input: bool = False) -> Step:
        self._enter("resetting")
        self.tenure.has_had_reset = True
        self._send("reset", (seed, options), self._plan.reset_timeout)
        step = await self._conclude("reset", has_input=has_input)
        self._enter("ready")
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
        timeout = plan.reset_timeout if operation == "call_method" else plan.step_timeout
        self._send(operation, args, timeout)
        [result] = await self._conclude(operation)
        self._enter("ready")
        return result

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
        self._step_durations.observe(self._stopwatch() - self._began)
        self._counts.steps += 1
        self.episode.steps += 1
        if step[2] or step[3]:
            self._counts.episodes["terminated" if step[2] else "truncated"] += 1
        return step

    async def finish_step(self, borrow: bool) -> Step:
        """Never raises for a fault."""
        if self.state == "stepping":
            # The stopwatch runs on while the job is stopped, so only a short time is believed.
            spent = min(self._stopwatch() - self._began, _MOST_SPENT_SECONDS)
            self._set_deadline(self._plan.step_timeout, spent)
            try:
                self._early = await self._conclude("step", borrow=borrow)
                return cast(Step, self.take_step(0.0, borrow))
            except Faulted:
                self._step_durations.observe(self._stopwatch() - self._began)
        cut_by, self.episode.cut_by = self.episode.cut_by, None
        if cut_by is None:
            raise ResetNeeded("No episode is running: call reset() before step().")
        return self._invent_step(*cut_by)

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
        error = await self._ask_to_close() if self.state == "ready" else None
        if self._has_env:
            self._retire(reason)
            await self.tenure.end("kill")
        await self._await_retired()
        if self.state == "retiring":
            self._enter("empty")
        if error is not None:
            raise Raised(error)

    def settle(self) -> None:
        """Comes to rest after Ctrl-C or an error. An answer that is still owed would come late."""
        if self.state not in _AT_REST:
            is_whole = self._has_env and self.tenure.is_built and self.tenure.worker.is_idle
            if is_whole and self._early is None and self.state != "diagnosing":
                self._enter("ready")
            else:
                self.drop()

    def drop(self) -> None:
        """Ends the env with no clean-up. It never waits, so the collector may call it."""
        self.withdraw_offer()
        if self._has_env:
            is_suspect = self.state == "diagnosing"
            self._retire(None)
            self.tenure.release("suspect" if is_suspect else None, "its holder left after an error")
        elif self.state == "loading":
            self._enter("retiring")

    def _enter(self, state: str) -> None:
        assert state in TRANSITIONS[self.state], f"from {self.state} to {state}"
        self.state = state

    def _set_deadline(self, timeout: float, spent: float = 0.0) -> None:
        self._timeout, self._deadline = timeout, self._now() + timeout - spent

    def _send(self, operation: str, args: tuple[Any, ...], timeout: float) -> None:
        self._set_deadline(timeout)
        if self.tenure.revoked.is_set:  # its server may be somebody else's by now
            self._early = self._lost()
        else:
            self.tenure.worker.send(operation, args)

    def _lost(self) -> Symptom:
        return Symptom("crash", str(self.tenure.revoked.value))

    async def _answer(self, borrow: bool) -> Answer:
        worker, revoked, claim = self.tenure.worker, self.tenure.revoked, self.tenure.claim
        answer, self._early = self._early, None
        while answer is None and (answer := worker.receive(0.0, borrow)) is None:
            if is_lost := revoked.is_set and worker.is_isolated:
                grace = _LAST_ANSWER_SECONDS if claim and claim.exit_code == 0 else 0.0
                self._deadline = min(self._deadline, self._now() + grace)
            left = self._deadline - self._now() if worker.is_isolated else math.inf
            if left <= 0:
                late = Symptom("timeout", f"no answer within {self._timeout:g} s")
                return self._lost() if is_lost else late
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
        return answer

    async def _diagnose(self, symptom: Symptom, operation: str, has_input: bool) -> NoReturn:
        self._enter("diagnosing")
        tenure, claim, is_whole = self.tenure, self.tenure.claim, self.tenure.is_built
        fails_probe = False
        if claim is not None and not symptom.is_elsewhere:
            if symptom.kind is None:
                patience = max((self._deadline - self._now()) / 2, _LEAST_PROBE_SECONDS)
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
            if is_whole:
                self._enter("ready")
            else:
                self._retire(None)
                await tenure.end("kill", "suspect" if tenure.is_built else None, symptom.detail)
            raise Raised(symptom.error)

        fault = self.last_fault = self._reporter.fault(symptom, operation, self.episode, claim)
        if self.episode.is_running:
            self.episode.cut(fault, tenure.worker.last_observation())
        journal = functools.partial(self._reporter.journal, fault, symptom, claim)
        if verdict == "keep":
            tenure.had_bad_data |= fault.kind == "bad_data"
            journal("")
            self._enter("ready")
        else:
            outcome: Outcome = "broken" if verdict == "restart" else "suspect"
            how: Literal["kill", "dump"] = "kill" if tenure.worker.is_idle else "dump"
            self._retire(_REASONS.get(fault.kind, "faulted"))
            # In the background, so that the step returns at its deadline.
            self._host.in_background(
                tenure.end(how, "worked" if symptom.is_elsewhere else outcome, str(fault), journal)
            )
        raise Faulted(symptom, fails_probe)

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
        self._has_env, self._early = False, None
        self.episode.is_running = False
        self._reporter.env_ended(reason)

    async def _await_retired(self) -> None:
        for over in self._retired:
            await over.within(self._plan.close_timeout + KILL_SECONDS, self._now)

    def _invent_step(self, fault: Fault, observation: Any) -> Step:
        info = {FAULT_KEY: fault.kind}
        reward = None if self._plan.penalty is None else self._plan.penalty(fault)
        if reward is None:
            return observation, 0.0, False, True, info
        is_number = isinstance(reward, numbers.Real) and not isinstance(reward, bool)
        if not (is_number and math.isfinite(reward)):
            raise ConfigError(f"penalty must return a finite reward or None; got {reward!r}.")
        return observation, float(reward), True, False, info
