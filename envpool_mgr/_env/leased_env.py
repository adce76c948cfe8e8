"""The life of one env: one worker on one lease, used once.

It does no I/O and never blocks. It acts through its `Host`, and each move that has to wait is a
coroutine. It belongs to one driver at a time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn, Protocol, cast

from numpy import ndarray

from envpool_mgr._core.events import Outcome
from envpool_mgr._env.deadlines import Deadline, Timing
from envpool_mgr._env.faults import Faulted, OutOfTime, Raised, Step, Symptom
from envpool_mgr._env.host import Host
from envpool_mgr._env.messages import Answer
from envpool_mgr._env.process.worker import KILL_SECONDS, Ending, Worker
from envpool_mgr._env.recording import Recording, copy_of
from envpool_mgr._env.setup import Call, Change, Setup
from envpool_mgr._env.spec.building import BuildOptions
from envpool_mgr._env.spec.recipe import Description
from envpool_mgr._env.turns import Turn
from envpool_mgr._env.verdict import judge, with_actions, with_server
from envpool_mgr._env.watch import watch
from envpool_mgr._observe.counts import Counts
from envpool_mgr._observe.stalls import is_overdue
from envpool_mgr._pool.client import Claim
from envpool_mgr._waiting import Signal

# Every move that an env may make. Any call can be interrupted, so "ending" follows any state.
TRANSITIONS: dict[str, set[str]] = {
    "loading": {"leasing", "diagnosing", "ending"},  # its worker imports the user's code
    "leasing": {"building", "ending"},  # it waits for earlier envs to go, and for a server
    "building": {"ready", "diagnosing", "ending"},  # the factory runs
    "ready": {"stepping", "calling", "offered", "ending"},
    "stepping": {"ready", "diagnosing", "ending"},
    "calling": {"ready", "diagnosing", "ending"},  # a reset, a method, a replayed step and so on
    "offered": {"ready", "ending"},  # ready, but the pool may take the lease back
    "diagnosing": {"ready", "watched", "ending"},  # a call has failed, and the server is looked at
    "watched": {"ending"},  # a learned deadline has cut it, and it may still answer
    "ending": {"gone"},
    "gone": set(),
}
# These get `reset_timeout`.
_LONG_CALLS = ("call_method", "apply", "restore")
# The least time that a server gets to answer a probe while our client is still connected.
_LEAST_PROBE_SECONDS = 0.5
_MOST_SPENT_SECONDS = 0.1
# A server may exit normally as soon as it has answered, and its client gets so long to follow.
_LAST_ANSWER_SECONDS = 1.0
_MEMORY_CHECK_SECONDS = 1.0
# A scheduler stops a job one process at a time, so one look at a stopped process is not enough.
_LOOK_SECONDS, _STOPPED_LOOKS = 0.5, 3
_LONGEST_CLOSE_SECONDS = 3600.0

Stopped = Literal["env", "server"] | None
# Writes a fault to the journal, with the env's stack.
Journal = Callable[[str], None]


class Owner(Protocol):
    """Whom an env works for: a guard, or the standbys."""

    counts: Counts
    timing: Timing

    def report(
        self, env: LeasedEnv, symptom: Symptom, operation: str, *, is_kept: bool
    ) -> tuple[str, Journal]:
        """Hears of a fault while the env is still there. Returns the fault in words."""


class LeasedEnv:
    """A fault raises `Faulted` once it is dealt with, and the user's bug raises `Raised`.

    After any other exception, call `settle`.

    Attributes:
        changes: Those of a `Setup` that it has had.
        recording: Of its latest reset, and what has followed.
        seed: The last that it was given.
        give_up_at: While it replays an episode, when that ends, whatever it is waiting for.
        gone: Set once the worker is freed and the lease is handed back.
    """

    recording: Recording

    def __init__(
        self, host: Host, owner: Owner, worker: Worker, loaded: Answer | None, give_up_at: float
    ) -> None:
        self._host, self._plan = host, host.plan
        self._now, self._stopwatch = host.now, host.stopwatch
        self.state, self.worker, self.give_up_at = "loading", worker, give_up_at
        self.claim: Claim | None = None
        self.gone, self._revoked, self._unwatched = Signal[None](), Signal[str](), Signal[None]()
        self.changes: tuple[Change, ...] = ()
        self.description: Description | None = None
        self.seed: int | None = None
        self.episodes, self._limits, self._born = 0, host.plan.recycle, host.now()
        self._measure_at = self._began = 0.0
        self._shown_at = self._awaited_step = -math.inf
        self._is_built = self.has_had_reset = self._had_bad_data = False
        self._options: BuildOptions | None = None
        self._deadline = Deadline(host.now(), host.plan.import_timeout)
        # An answer that is in, and that nobody has acted on yet.
        self._early = loaded
        # Whichever thread pops this decides what becomes of a lease that is on offer.
        self._offer: list[None] = []
        self._turns: tuple[Turn, Turn] | None = None
        self.hand_to(owner)

    @classmethod
    async def start(cls, host: Host, owner: Owner, give_up_at: float = math.inf) -> LeasedEnv:
        until = min(host.now() + host.plan.import_timeout, give_up_at)
        return cls(host, owner, *await host.load(until), give_up_at)

    @property
    def is_over(self) -> bool:
        return self.state in ("watched", "ending", "gone")

    @property
    def call_seconds(self) -> float:
        """How long ago its latest call was sent, unless that was a prompt step."""
        return self._now() - self._deadline.sent_at

    @property
    def overdue_seconds(self) -> float:
        """As `call_seconds`, if a step or reset has taken far longer than others did; or else 0."""
        usual: float | None = None
        if self.state == "stepping" and self._awaited_step == self._began:
            usual = self._counts.slowest_step or None
        elif self.state == "calling" and self._deadline.kind == "reset":
            usual = self._counts.calls["reset"].median
        seconds = self.call_seconds
        return seconds if usual is not None and is_overdue(seconds, usual) else 0.0

    def replaying(self) -> contextlib.AbstractContextManager[None]:
        """A replay is lost time after a fault, but not when the user has asked for it."""
        stalls = self._host.reporter.stalls
        return stalls.during("replay", only_if=stalls.is_broken)

    def hand_to(self, owner: Owner) -> None:
        self._owner, self._counts = owner, owner.counts
        self._durations = owner.counts.calls["step"]
        # Its first step may have to warm up, and so never gets a learned deadline.
        self._steps_before = -1 if self.episodes else owner.counts.steps

    # Coming up

    def queue_up(self) -> None:
        """Takes its turn to be built now, so that a vector env's first envs keep their order."""
        self._turns = self._host.turns.next()

    async def lease(self, earlier: Iterable[LeasedEnv], until: float) -> None:
        """It follows the imports, which need no server. An earlier env may hold a port or a GPU."""
        await self._conclude("build")
        self._enter("leasing")
        for env in earlier:
            await env.wait_until_gone(self.give_up_at - self._now())
        self._check_time()
        if (claim := await self._host.lease(max(0.0, until - self._now()))) is not None:
            self.claim, self._revoked = claim, claim.revoked

    async def build(self, options: BuildOptions) -> None:
        self._enter("building")
        endpoint = self.claim.endpoint if self.claim else None
        self._options = dataclasses.replace(options, endpoint=endpoint)
        patience = self._plan.import_timeout if self._turns else 0.0
        before, turn = self._turns = self._turns or self._host.turns.next()
        await before.wait_out(patience, self._now)
        turn.began.set()
        self._send(Call("build", (self._options,)), "build")
        [self.description] = await self._conclude("build")
        turn.end()
        self._is_built = True
        self._enter("ready")

    def has_had(self, changes: tuple[Change, ...]) -> None:
        self.changes = changes

    def take_on(self, recording: Recording) -> None:
        """Its replay has got as far as that episode, which now goes on here."""
        self.recording = recording

    def end_replay(self) -> None:
        self.give_up_at = math.inf

    # At work

    async def call(self, call: Call, *, is_replayed: bool = False) -> tuple[Any, ...]:
        """A step that is replayed never gets a learned deadline, or a pause would seem to recur."""
        plan, operation = self._plan, call.operation
        limit: float | str = plan.reset_timeout if operation in _LONG_CALLS else plan.step_timeout
        has_input = False
        self._check_time()
        self._enter("calling")
        if operation == "reset":
            seed, options, has_input = call.args
            call = Call("reset", (seed, options))
            limit = "reset" if self.episodes else "first reset"
            self.has_had_reset, self.seed = True, self.seed if seed is None else seed
        self._send(call, limit)
        answer = await self._conclude("replay" if is_replayed else operation, has_input=has_input)
        self._enter("ready")
        return answer

    async def reset(
        self, seed: int | None, options: Any, setup: Setup, *, has_input: bool = False
    ) -> Step:
        """`has_input` says that the seed or the options are the user's."""
        self.recording = Recording(seed, options, setup, self._plan.digester)
        return cast(Step, await self.call(Call("reset", (seed, options, has_input))))

    async def try_reset(self, seed: int | None) -> None:
        """A reset of our own, which leaves what is carried as it was.

        The env may well refuse it, for lack of the user's options.
        """
        self.recording = Recording(seed, None, Setup(self.changes), None)
        self._enter("calling")
        self.has_had_reset = True
        self._send(Call("try_reset", (seed,)), self._plan.reset_timeout)
        await self._conclude("reset")
        self._had_bad_data = False
        self._enter("ready")

    def episode_began(self, rng: Callable[[], random.Random]) -> None:
        if self._limits and not self.episodes:
            self._limits = self._limits.staggered(rng())
        self.episodes += 1
        if self._now() >= self._shown_at + 1:
            self._show_deadline()

    # These two are the healthy step, which takes microseconds. So they spare every call.

    def begin_step(self, action: Any) -> None:
        """Lets the step run. Follow it with `take_step`, and if that gives None, `finish_step`."""
        self.recording.entries.append(action.copy() if type(action) is ndarray else copy_of(action))
        self.state = "stepping"
        self._began = self._stopwatch()
        if self._revoked.is_set:
            self._early = self._lost()
        else:
            self.worker.send_step(action)

    def take_step(self, patience: float, borrow: bool) -> Step | None:
        """The step, if it has worked within `patience` seconds."""
        step = self._early or self.worker.receive(patience, borrow)
        if type(step) is not tuple:
            self._early = step
            return None
        self.state = "ready"
        counts = self._counts
        self._durations.observe(took := self._stopwatch() - self._began)
        if took > counts.slowest_step:
            counts.slowest_step = took
        counts.steps += 1
        if step[2] or step[3]:
            counts.episodes["terminated" if step[2] else "truncated"] += 1
        if len((recording := self.recording).entries) >= recording.due_at:
            recording.add_result(step, self.worker.news.get("snapshot"))
            if recording.due_at or not counts.steps % 256:
                self._show_deadline()
        return step

    async def finish_step(self, borrow: bool) -> Step:
        # The stopwatch runs on while the job is stopped, so only a short time is believed.
        spent = min(self._stopwatch() - self._began, _MOST_SPENT_SECONDS)
        is_first = self._counts.steps == self._steps_before
        self._set_deadline(self._plan.step_timeout if is_first else "step", spent)
        self._awaited_step = self._began
        try:
            self._early = await self._conclude("step", borrow=borrow)
            return cast(Step, self.take_step(0.0, borrow))
        except Faulted:
            self._durations.observe(self._stopwatch() - self._began)
            raise
        finally:
            self._early = None

    async def may_go_on(self, worked: bool) -> bool:
        """Between episodes: tells the pool how the last one went, and asks whether to go on."""
        self._had_bad_data &= not worked
        claim, step_seconds = self.claim, None
        if claim is not None and claim.info.times_steps and claim.lost is None:
            with contextlib.suppress(Faulted):  # timed beside the env, where no sibling is a part
                [step_seconds] = await self.call(Call("step_seconds"))
        if self.is_over or (self.episodes and self._limits and self._has_reached_limit()):
            return False
        if self.episodes and claim is not None and not await claim.renew(worked, step_seconds):
            return False
        return not self._revoked.is_set

    def offer(self) -> None:
        """Until `withdraw_offer`, the env ends in the background if the pool wants its lease."""
        if self.claim is not None:
            self._enter("offered")
            self._offer.append(None)
            self.claim.reclaimed.listeners.add(self._give_way)
            self.claim.offer(True)
            if self.claim.reclaimed.is_set:
                self._give_way()

    def withdraw_offer(self) -> bool:
        """Returns whether the env is ready."""
        if self.claim is not None and self._take_offer():
            self.claim.offer(False)
            self._enter("ready")
        return self.state == "ready"

    # Its end

    async def close(self, is_asked: bool = True, outcome: Outcome | None = None) -> None:
        """Lets the env clean up if it still can, and ends it. Raises what its `close` raises."""
        error = None
        how: Ending = "kill"
        if self.withdraw_offer():
            self._enter("calling")
            if not isinstance(answer := await self._ask_to_close(is_asked), Symptom):
                how = "close"  # its destructors still run
            else:
                if answer.kind == "timeout":
                    self._host.reporter.warn(f"was killed in its close(): {answer.detail}")
                is_fault = answer.kind or (self.claim and await self.claim.just_died())
                error = None if is_fault else answer.error
        if not (self.is_over or self.state == "offered"):
            self._enter("ending")
            await self._end(how, outcome)
        await self.wait_until_gone()
        if error is not None:
            raise Raised(error)

    def dismiss(self, outcome: Outcome, detail: str = "") -> None:
        """As `close`, in the background."""
        if self.withdraw_offer():
            self._end_later("kill" if self._revoked.is_set else "close", outcome, detail)

    def drop(self) -> None:
        """Ends the env with no clean-up. It never waits, so the collector may call it."""
        self.withdraw_offer()
        self.stop_watching()
        if not (self.is_over or self.state == "offered"):
            outcome: Outcome | None = "suspect" if self.state == "diagnosing" else None
            self._enter("ending")
            self._release(outcome, "its holder left after an error")

    def settle(self) -> None:
        """Comes to rest after Ctrl-C or an error. An answer that is still owed would come late."""
        if not (self.is_over or self.state in ("ready", "offered")):
            is_whole = self._is_built and self.worker.is_idle and self._early is None
            if is_whole and self.state != "diagnosing":
                self._enter("ready")
            else:
                self.drop()

    def stop_watching(self) -> None:
        self._unwatched.set()

    @property
    def is_watched(self) -> bool:
        return self.state == "watched" and not self._unwatched.is_set

    async def wait_until_gone(self, most: float = math.inf) -> None:
        await self.gone.within(min(self._plan.close_timeout + KILL_SECONDS, most), self._now)

    async def _ask_to_close(self, is_asked: bool) -> Answer:
        """It gets its time again and again, for as long as it goes on writing."""
        host, last = self._host, self._now() + _LONGEST_CLOSE_SECONDS
        written = host.bytes_written(self.worker.pid)
        self._send(Call("close", (is_asked,)), self._plan.close_timeout)
        while isinstance(answer := await self._answer(False), Symptom) and not self.worker.is_idle:
            before, written = written, host.bytes_written(self.worker.pid)
            if answer.kind != "timeout" or written == before or self._now() >= last:
                break
            self._set_deadline(self._plan.close_timeout)
        return answer

    def _enter(self, state: str) -> None:
        assert state in TRANSITIONS[self.state], f"from {self.state} to {state}"
        self.state = state

    def _end_later(
        self, how: Ending, outcome: Outcome, detail: str = "", journal: Journal | None = None
    ) -> None:
        self._enter("ending")
        self._host.in_background(self._end(how, outcome, detail, journal))

    async def _watch(self, detail: str, journal: Journal) -> None:
        pace, sent_at = self._plan.paces["step"], self._deadline.sent_at
        verdict: tuple[Ending, Outcome] = "dump", "suspect"
        claim = self.claim
        if claim is not None and claim.info.may_overlap:  # so its slot need not wait for us
            claim.linger(pace.most)
            claim.hand_back("broken", detail)
            claim = None
        with contextlib.suppress(Exception):  # as from a late answer that cannot be unpickled
            verdict = await watch(self._host, self.worker, claim, pace, sent_at, self._unwatched)
        self._enter("ending")
        await self._end(*verdict, detail, journal)
        if self.claim is not claim and self.claim is not None:
            self.claim.linger(0.0)

    async def _end(
        self,
        how: Ending,
        outcome: Outcome | None = None,
        detail: str = "",
        journal: Journal | None = None,
    ) -> None:
        """The lease goes back last: the next holder must not share the server with our client."""
        try:
            await self._stop_worker(how)
            if journal is not None:
                journal(self.worker.stack())
        finally:
            self._release(outcome, detail)

    async def _stop_worker(self, how: Ending) -> None:
        self.worker.end(how, grace := self._plan.close_timeout)
        await self.worker.gone.within(grace + KILL_SECONDS * self.worker.is_isolated, self._now)

    def _release(self, outcome: Outcome | None, detail: str) -> None:
        if outcome is None and not self.worker.is_idle:
            outcome, detail = "suspect", "its holder left in the middle of a call"
        self.worker.free()
        if self.claim is not None:
            self.claim.hand_back(outcome or ("worked" if self._options else "unused"), detail)
        if self._turns is not None:
            self._turns[1].end()
        self._enter("gone")
        self.gone.set()

    def _take_offer(self) -> bool:
        try:
            self._offer.pop()
        except IndexError:
            return False
        return True

    def _give_way(self) -> None:
        if self._take_offer():
            self._end_later("kill" if self._revoked.is_set else "close", "worked")

    def _has_reached_limit(self) -> bool:
        now, memory = self._now(), 0
        if self._limits.memory and now >= self._measure_at:
            memory = self._host.memory_of(self.worker.pid)
            # At most a tenth of the time goes into this, however short the episodes are.
            self._measure_at = now + min(10 * (self._now() - now), _MEMORY_CHECK_SECONDS)
        return self._limits.reached(self.episodes, now - self._born, memory) is not None

    # A call, from its deadline to its diagnosis

    def _check_time(self) -> None:
        if self._now() >= self.give_up_at:
            raise OutOfTime

    def _set_deadline(self, limit: float | str, spent: float = 0.0) -> None:
        """`limit` is seconds, or the kind of a call whose deadline may be learned."""
        sent_at, learned = self._now() - spent, self._owner.timing.deadline
        self._deadline = (
            learned(limit, sent_at) if isinstance(limit, str) else Deadline(sent_at, limit)
        )

    def _show_deadline(self) -> None:
        timing, self._shown_at = self._owner.timing, self._now()
        deadline = timing.deadline("step", self._shown_at)
        self._counts.step_deadline = timing.settled(deadline, self._host.hangs).seconds

    def _send(self, call: Call, limit: float | str) -> None:
        self._set_deadline(limit)
        if self._revoked.is_set:  # its server may be somebody else's by now
            self._early = self._lost()
        elif call.operation == "step":
            self.worker.send_step(*call.args)
        else:
            self.worker.send(call)

    def _lost(self) -> Symptom:
        return Symptom("crash", str(self._revoked.value))

    def _late(self, stopped: Stopped) -> Symptom:
        is_hasty, seconds = self._owner.timing.missed(self._deadline), self._deadline.seconds
        detail = f"the learned {seconds:.3g}" if is_hasty else f"{seconds:g}"
        return Symptom(
            "timeout", f"no answer within {detail} s", is_hasty=is_hasty, stopped=stopped
        )

    async def _stopped(self) -> Stopped:
        if self._host.has_stopped_process(self.worker.pid):
            return "env"
        return "server" if self.claim is not None and await self.claim.is_stopped() else None

    async def _answer(self, borrow: bool) -> Answer:
        worker, revoked, claim, timing = self.worker, self._revoked, self.claim, self._owner.timing
        answer, self._early = self._early, None
        lost_at, is_settled = math.inf, not timing.is_early(self._deadline)
        look_at, stopped, stopped_looks = self._deadline.sent_at + _LOOK_SECONDS, None, 0
        while answer is None and (answer := worker.receive(0.0, borrow)) is None:
            if not worker.is_isolated:
                await worker.wait(math.inf, revoked)
                continue
            if revoked.is_set:
                grace = _LAST_ANSWER_SECONDS if claim and claim.exit_code == 0 else 0.0
                lost_at = min(lost_at, self._now() + grace)
            deadline, now = min(self._deadline.at, lost_at), self._now()
            if now >= self.give_up_at < deadline:
                raise OutOfTime
            if now >= deadline and not (is_settled or revoked.is_set):
                await self._host.hangs.catch_up()
                self._deadline, is_settled = timing.settled(self._deadline, self._host.hangs), True
            elif now >= deadline:
                return self._lost() if revoked.is_set else self._late(stopped)
            elif now >= look_at:
                stopped, look_at = await self._stopped(), now + _LOOK_SECONDS
                if (stopped_looks := stopped_looks + 1 if stopped else 0) >= _STOPPED_LOOKS:
                    return _is_stopped(stopped)
            else:
                left = min(deadline, self.give_up_at, look_at) - now
                await worker.wait(left, Signal() if revoked.is_set else revoked)
        return answer

    async def _doubt(self, ending: Symptom, claim: Claim) -> Symptom | None:
        """What has become of the server, if that explains the end of the episode."""
        has_hung_up, is_connected = (ending.doubted_ending == how for how in ("hung up", "slow"))
        if not is_connected and await claim.has_crashed(has_hung_up=has_hung_up):
            return ending
        for look in range(_STOPPED_LOOKS):
            await self._revoked.within(_LOOK_SECONDS * bool(look), self._now)
            if not await claim.is_stopped():
                return ending if claim.lost and claim.exit_code != 0 else None
        return _is_stopped("server")

    async def _conclude(
        self, operation: str, *, borrow: bool = False, has_input: bool = False
    ) -> tuple[Any, ...]:
        answer, claim = await self._answer(borrow), self.claim
        if isinstance(answer, Symptom) and answer.doubted_ending and claim is not None:
            if (cause := await self._doubt(answer, claim)) is not None:
                await self._diagnose(cause, operation, has_input)
            self._set_deadline(self._plan.step_timeout)
            self.worker.send(Call("confirm_ending"))  # which does not touch the server
            answer = await self._answer(borrow)
        if isinstance(answer, Symptom):
            await self._diagnose(answer, operation, has_input)
        self._owner.timing.met(self._deadline, self._now())
        return answer

    async def _diagnose(self, symptom: Symptom, operation: str, has_input: bool) -> NoReturn:
        self._enter("diagnosing")
        claim, is_whole, fails_probe = self.claim, self._is_built, False
        is_missing = operation == "get_attr" and isinstance(symptom.error, AttributeError)
        if claim is not None and not (symptom.is_elsewhere or is_missing):
            if symptom.kind is None:
                left = min(self._deadline.at, self.give_up_at) - self._now()
                patience = max(left / 2, _LEAST_PROBE_SECONDS)
                if (fails_probe := not await claim.passes_probe(patience)) and not claim.lost:
                    # A server with room for one client cannot answer until ours has gone. It gets
                    # the whole probe_timeout: a late step is better than a hidden bug.
                    is_whole = False
                    await self._stop_worker("kill")
                    fails_probe = not await claim.passes_probe()
            elif symptom.kind == "disconnect":
                await claim.just_died()
            elif symptom.exit is not None and not is_whole:
                fails_probe = not await claim.passes_probe()  # native clients abort in an outage
            symptom = with_server(symptom, lost=claim.lost, fails_probe=fails_probe)
            if claim.exit_code == 0 and operation == "reset" and self.episodes:
                self._enter("ending")  # a server that leaves after an episode has not failed
                await self._end("kill", "worked")
                raise Faulted(symptom, claim, is_reported=False)
        if operation == "step":
            symptom = with_actions(symptom, self.recording.recent_actions())
        verdict = judge(
            symptom,
            is_built=is_whole,
            had_bad_data=self._had_bad_data,
            has_input=has_input,
            is_shared=claim is not None and claim.info.capacity > 1,
        )
        if verdict == "raise":
            assert symptom.error is not None
            if self.episodes and operation == "call_method":
                self.recording.spoil("a call in it has raised")
            self._enter("ready" if is_whole else "ending")
            if not is_whole:
                await self._end("kill", "suspect" if self._is_built else None, symptom.detail)
            raise Raised(symptom.error, symptom, operation)

        detail, journal = self._owner.report(self, symptom, operation, is_kept=verdict == "keep")
        has_had_all = self._now() - self._deadline.sent_at >= 0.95 * self._deadline.seconds
        if symptom.kind == "timeout" and has_had_all and not (symptom.is_hasty or symptom.stopped):
            self._host.hangs.note(are_proved=self._plan.paces["step"].learning != "never")
        if verdict == "keep":
            self._had_bad_data |= symptom.kind == "bad_data"
            journal("")
            self._enter("ready")
        elif symptom.is_hasty and operation == "step":
            self._enter("watched")
            self._host.in_background(self._watch(detail, journal))
        else:
            outcome: Outcome = "broken" if verdict == "restart" else "suspect"
            how: Ending = "kill" if self.worker.is_idle else "dump"
            # In the background, so that the step returns at its deadline.
            self._end_later(how, "worked" if symptom.is_elsewhere else outcome, detail, journal)
        raise Faulted(symptom, claim, fails_probe)


def _is_stopped(whose: Stopped) -> Symptom:
    what = "its server" if whose == "server" else "the env's process, or one that it has started"
    return Symptom("timeout", f"a signal has stopped {what}", stopped=whose)
