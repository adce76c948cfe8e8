"""One wrapper's episodes, each begun on whichever env works. It does no I/O."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from gymnasium.error import ResetNeeded

from envpool_mgr._core.commands import Reason
from envpool_mgr._env.bring_up import Differs, catch_up
from envpool_mgr._env.deadlines import Timing
from envpool_mgr._env.episode import Episodes, Seeds
from envpool_mgr._env.faults import FAULT_KEY, Fault, Faulted, Raised, Step, Symptom
from envpool_mgr._env.giving_up import POISON_INSTANCES, Attempts, ResetInput
from envpool_mgr._env.host import Host
from envpool_mgr._env.leased_env import Journal, LeasedEnv
from envpool_mgr._env.process.worker import KILL_SECONDS
from envpool_mgr._env.progress import Progress
from envpool_mgr._env.recording import Recording
from envpool_mgr._env.resume import Request, Resumer
from envpool_mgr._env.setup import Call, Setup, write_change
from envpool_mgr._env.standbys import Standbys, Ticket
from envpool_mgr._env.succession import Succession
from envpool_mgr._env.wear import Wear
from envpool_mgr._errors import ConfigError, EnvPoolError, PoolUnavailable, describe_error

T = TypeVar("T")

_REASONS: dict[object, Reason] = {"crash": "exited", "timeout": "unresponsive"}


class Guard:
    """After any exception, call `settle`.

    Attributes:
        running: The env on which an episode runs. A healthy step goes straight to it.
    """

    def __init__(self, host: Host, standbys: Standbys | None, parents: Guard | None = None) -> None:
        self._host, self.plan, self._reporter = host, host.plan, host.reporter
        self.counts, self._stalls = host.reporter.tally.counts, host.reporter.stalls
        self.timing = Timing(host.plan.paces, self.counts)
        self.episodes, self._seeds = Episodes(host.plan, self.counts), Seeds()
        shared_numbers = standbys.numbers if standbys else None
        self.envs: Succession = Succession(
            host, self, shared_numbers, parents.envs if parents else None
        )
        self.standbys = standbys
        self.running: LeasedEnv | None = None
        self.last_fault: Fault | None = None
        # An env that was reset only to answer a question, and so must not run an episode.
        self._reset_for_answer: LeasedEnv | None = None
        self._wear = Wear()
        self._resumer = Resumer(host, self.envs, self.episodes, self._seeds)

    @property
    def is_in_call(self) -> bool:
        return (env := self.envs.env) is not None and not env.worker.is_idle

    @property
    def overdue_seconds(self) -> float:
        return env.overdue_seconds if (env := self.envs.env) is not None else 0.0

    async def describe(self) -> None:
        """Finds the spaces. It builds an env only if nobody knows them."""
        if not await self.envs.spaces.recall(self._host):
            await self._retry("build", self.envs.find_spaces)
            await self.let_go_of_lease()

    async def reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        envs, episodes, began = self.envs, self.episodes, self._host.stopwatch()
        # Before any wait, so that the envs of a vector env draw in the order of their calls.
        ticket = self.standbys.ticket_for(seed, options) if self.standbys else None
        was_running, self.running = self.running, None
        worked = episodes.end(was_running.worker.last_info if was_running else None)
        if (env := envs.ready()) is not None:
            if env is self._reset_for_answer:
                await envs.close()
            elif self._wear.is_due(env.episodes):
                await envs.close("recycled", outcome="worn" if self._wear.is_servers else None)
            elif not await env.may_go_on(worked):
                await envs.close("recycled")
        episodes.check_budget(self.last_fault)
        self._seeds.next_reset(seed)
        given = ResetInput(seed, options)
        settings = None if episodes.number else self._host.script_settings(seed)

        async def attempt(env: LeasedEnv) -> Step:
            if settings is not None:  # the script may have seeded itself since the env was built
                await env.call(Call("follow", (settings,)))
            return await self._reset(env, given, ticket)

        try:
            with self._stalls.calling():
                step = await self._trade(ticket) if ticket else None
                step = step or await self.on_env(given, attempt)
        finally:
            self.counts.calls["reset"].observe(took := self._host.stopwatch() - began)
        env = envs.env
        assert env is not None
        if self.standbys is not None:
            self.standbys.refill(envs.setup, envs.spaces.to_check, took)
        self._wear.reset_worked(env.episodes)
        env.episode_began(self._seeds.rng)
        episodes.begin(env.recording)
        self.running, self._stalls.is_broken = env, False
        self._host.keep_warm()  # only now, so that no recovery competes with it
        return step

    async def finish_step(self, borrow: bool) -> Step:
        """For a step that `running` has not given at once. It never raises for a fault."""

        async def step_again(fresh: LeasedEnv) -> Step:
            fresh.begin_step(action)
            try:
                return await fresh.finish_step(borrow)
            except Faulted:
                fresh.recording.take_last_action()
                raise

        if (env := self.running) is None:
            return self._invent_step()
        try:
            try:
                return await env.finish_step(borrow)
            except (Faulted, Raised) as caught:
                if not (
                    self.plan.resume and (isinstance(caught, Faulted) or self._is_testable(caught))
                ):
                    raise
                failure, action = caught, env.recording.take_last_action()
            if isinstance(failure, Faulted):
                return await self.resume(failure, step_again) or self._invent_step()
            return await self._try_step_again(failure, env, step_again)
        except Faulted:
            return self._invent_step()
        except Raised:
            env.recording.spoil("a call in it has raised")
            raise

    async def close(self, *, is_asked: bool = True) -> None:
        self.running = None
        self.episodes.take_cut()
        warm, bug = self._host.leave(), None
        try:
            if self.standbys is not None:
                await self.standbys.close(self._host)
            await self.envs.close(is_asked=is_asked)
        except Raised as raised:
            bug = raised
        for gone in warm:
            await gone.within(KILL_SECONDS, self._host.now)
        await self._reporter.closed()
        if bug is not None:
            raise bug

    def drop(self) -> None:
        """As `close`, with no clean-up and no waiting."""
        self.running = None
        self._host.leave()
        if self.standbys is not None:
            self.standbys.drop(self._host)
        self.envs.drop()

    def settle(self) -> None:
        """Comes to rest after Ctrl-C or an error."""
        if (env := self.running) is not None and env.state != "ready":
            env.recording.spoil("a call in it was interrupted")
        self.envs.settle()
        self.running = self.running and self.envs.env

    def report(
        self,
        env: LeasedEnv,
        symptom: Symptom,
        operation: str,
        *,
        is_kept: bool,
        step: int | None = None,
    ) -> tuple[str, Journal]:
        episodes, is_cut = self.episodes, self.running is env
        self._stalls.failed(env.call_seconds)
        self.last_fault, journal = self._reporter.fault(
            symptom,
            operation,
            env.claim,
            env.recording if operation in ("step", "reset") else None,
            is_lost=is_cut and not self.plan.resume,
            episode=episodes.number,
            step=episodes.steps if step is None else step,
            seed=env.seed,
            recent_actions=tuple(episodes.recording.recent_actions() if episodes.recording else ()),
        )
        if operation == "reset" and not symptom.is_elsewhere:
            self._wear.reset_failed(env.episodes, is_servers=symptom.exit is None)
        if is_cut:
            self.running = None
            episodes.cut(self.last_fault, env.worker.last_observation(), env.worker.last_info())
        if not is_kept:
            self.envs.retire(_REASONS.get(symptom.kind, "faulted"))
        return str(self.last_fault), journal

    # Going on from where another guard has got to

    def progress(self) -> Progress:
        episodes, tickets = self.episodes, self.standbys.position if self.standbys else None
        cut = episodes.last_cut and (*episodes.last_cut, episodes.cut_by is not None)
        setup, recording = self.envs.setup, None if cut else episodes.recording
        return Progress(
            setup, self._seeds.position, tickets, episodes.number, episodes.steps, recording, cut
        )

    def go_on_from(self, progress: Progress) -> None:
        """Ends the present env. An episode runs only once `replay` has worked."""
        self.running = None
        self.envs.dismiss("worked", reason=None)
        self.envs.go_back_to(progress.setup)
        self._seeds.go_to(progress.seeds)
        self.episodes.go_on_from(progress)
        if self.standbys is not None and progress.tickets is not None:
            self.standbys.go_to(progress.tickets)

    async def replay(self, recording: Recording) -> LeasedEnv:
        """Runs the episode on a fresh env. Only its calls have deadlines, however long it is."""
        envs, setup = self.envs, self.envs.setup

        async def attempt(until: float) -> LeasedEnv:
            envs.dismiss("worked")
            envs.go_back_to(Setup())
            env = await envs.open(until, has_run=False)
            for change, error in await catch_up(env, recording.setup, recording):
                raise Differs(f"{change.method or change.key}", describe_error(error))
            return env

        try:
            env = await self._retry("its replay", attempt)
        finally:
            envs.go_back_to(setup)
        env.has_had(setup.changes)
        env.episode_began(self._seeds.rng)
        self._reporter.forgot([], setup.incomplete)
        self.running, self._stalls.is_broken = env, False
        self._host.keep_warm()
        return env

    # Trying one env after another

    async def on_env(self, what: object, request: Request[T]) -> T:
        """Tries the request on one env after another, for up to `acquire_timeout`."""

        async def attempt(until: float) -> T:
            return await request(await self.envs.open(until, has_run=self.episodes.number > 0))

        try:
            with self._stalls.calling():
                return await self._retry(what, attempt)
        except Raised as caught:
            # Simulators that start side by side may race for a port or a folder at the first reset.
            may_have_raced = caught.symptom is not None and caught.symptom.child_has_ended
            is_reset = caught.operation == "reset" and (self.episodes.number or may_have_raced)
            is_build = caught.operation == "build" and self.envs.spaces.built
            if not ((is_reset or is_build) and self._is_testable(caught)):
                raise
            raised, env = caught, self.envs.env
        assert env is not None and raised.symptom is not None  # noqa: PT018
        if is_reset and isinstance(what, ResetInput):
            what.repeat(raised.symptom.chance if env.recording.seed is None else env.recording.seed)
        return await self._experiment(raised, env, lambda: self._retry(what, attempt, raised))

    def _is_testable(self, raised: Raised) -> bool:
        """Whether it came from the env's own code, for which a fresh process can be had."""
        is_envs = raised.symptom is not None and bool(raised.symptom.stack)
        return (
            is_envs
            and self.plan.isolation == "process"
            and not isinstance(raised.error, EnvPoolError)
        )

    async def _experiment(
        self, raised: Raised, env: LeasedEnv, again: Callable[[], Awaitable[T | None]]
    ) -> T:
        """An exception is a fault only if the same call works in a fresh process."""
        setup, step, began = self.envs.setup, self.episodes.steps, self._host.stopwatch()
        self.envs.set_aside()
        try:
            if (result := await again()) is None:
                raise raised
        except BaseException as error:
            self.envs.put_back(setup)
            raise raised if isinstance(error, Raised | PoolUnavailable) else error from None
        assert raised.symptom is not None
        self._stalls.add_last("replacement", self._host.stopwatch() - began)
        detail = f"the env raised {raised.symptom.detail}, and a fresh one did not"
        symptom = Symptom("crash", detail, raised.symptom.stack)
        self.report(env, symptom, raised.operation, is_kept=True, step=step)[1]("")
        self._reporter.warn(f"was replaced after this exception:\n{symptom.stack.rstrip()}")
        self.envs.end_suspect()
        return result

    async def _try_step_again(self, raised: Raised, env: LeasedEnv, redo: Request[Step]) -> Step:
        self.running = None
        try:
            step = await self._experiment(raised, env, lambda: self._resumer.try_again(redo))
        except BaseException:
            self.running = env if self.envs.env is env else None
            if self.running is None:
                self.envs.dismiss("worked")
            raise
        assert self.envs.env is not None and self.last_fault is not None  # noqa: PT018
        self.envs.env.end_replay()
        self.running = self.envs.env
        self.last_fault = dataclasses.replace(self.last_fault, resumed=True, reproduced=False)
        self._reporter.resume_ended(self.last_fault, "resumed", "")
        return step

    async def _retry(
        self, what: object, attempt: Callable[[float], Awaitable[T]], first: Raised | None = None
    ) -> T:
        envs, attempts, earlier = self.envs, Attempts(self._host, what), self.last_fault
        while True:
            refusal = None
            try:
                envs.ready()
                return await attempt(attempts.deadline)
            except Raised as raised:
                # An env that is kept to be looked at may hold a port that this one needs.
                may_repeat = isinstance(what, ResetInput) or raised.operation == "build"
                if not may_repeat or (first and first.is_like(raised)) or not envs.end_watches():
                    raise
                envs.dismiss("worked")
            except Faulted as faulted:
                envs.end_watches()
                envs.settle()
                if not self.episodes.number:
                    await self._check_unproven(attempts, faulted)
                if isinstance(what, ResetInput):
                    what.check()
            except PoolUnavailable as error:
                if self.last_fault is earlier or self._host.now() < attempts.deadline:
                    raise
                refusal = error
            await attempts.pause(self.last_fault, refusal)

    async def _check_unproven(self, attempts: Attempts, faulted: Faulted) -> None:
        try:
            await attempts.check_unproven(faulted, self.last_fault, bool(self.envs.spaces.built))
        except Exception:
            await self.envs.close()
            raise

    async def _reset(self, env: LeasedEnv, given: ResetInput, ticket: Ticket | None) -> Step:
        instance, seed, seeds = env.claim.instance if env.claim else env, given.seed, self._seeds
        if has_control := given.needs_control(instance):
            try:
                await env.try_reset(seeds.derive(2**31 + given.failures))
            except Faulted:
                given.control_failed()
                raise
        # Without a seed, a replacement whose factory seeds it would play the first episodes again.
        is_replacement = not env.episodes and bool(self.episodes.number or seeds.is_given)
        seeds_all = self.plan.resume or ticket is not None
        if (same := None if given.failures else given.same_chance) and isinstance(same, dict):
            await env.call(Call("restore_chance", (same,)))
        elif isinstance(same, int):
            seed = same
        elif seed is None and (seeds_all or has_control or is_replacement):
            # A seed of our own making must never end a run, so failures bring another. With
            # `resume` they must first show it to be the cause, or an outage would change the run.
            round_number = given.failures // (POISON_INSTANCES if seeds_all else 1)
            seed = ticket.seed if ticket and not round_number else seeds.derive(round_number)
        try:
            step = await env.reset(seed, given.options, self.envs.setup, has_input=given.is_users)
        except Faulted as faulted:
            if faulted.is_reported:
                given.failed(instance, faulted.symptom)
            raise
        env.recording.begin(step, env.worker.news.get("carried_before"))
        if given.options and (writes := env.worker.news.get("kept_options")):
            self.envs.add(map(write_change, writes), made_in=env)
        return step

    async def _trade(self, ticket: Ticket) -> Step | None:
        """The first step of a standby's episode, if its env has become ours."""
        envs, standbys = self.envs, self.standbys
        assert standbys is not None
        if not self.episodes.number:
            standbys.skip(ticket)
            return None
        if envs.env is not None and "carried" in envs.env.worker.news:
            with contextlib.suppress(Faulted):
                await envs.env.call(Call("hand_over"))
        setup = envs.setup
        if (standby := await standbys.take(ticket, setup, has_env=bool(envs.env))) is None:
            return None
        env, step = standby.trade(envs.take)
        if setup.carried is not None:
            try:
                await env.call(Call("take_over", (setup.carried._replace(state=None),)))
            except Faulted:
                envs.dismiss("worked")
                envs.go_back_to(setup)
                return None
        env.recording.begin(step, setup.carried)
        return step

    async def reset_for_answer(self, env: LeasedEnv) -> None:
        self._reset_for_answer = env
        await env.try_reset(self._seeds.derive(0))

    async def let_go_of_lease(self) -> None:
        """Before its first episode a wrapper is in nobody's way: most are built long before use."""
        self.settle()
        if self.plan.pool is not None and not self.episodes.number:
            setup, env = self.envs.setup, self.envs.env
            if env is None or not setup.changes:
                await self.envs.close()
            elif not setup.incomplete:  # or no other env could be the same
                env.offer()

    async def resume(self, faulted: Faulted, redo: Request[T]) -> T | None:
        """The answer to the request that has met the fault, or None if its episode stays cut."""

        def ended(fault: Fault) -> None:
            self.last_fault, self.running = fault, self.envs.env if fault.resumed else None

        assert self.last_fault is not None
        with self._stalls.calling():
            return await self._resumer.resume(self.last_fault, faulted, redo, ended)

    def _invent_step(self) -> Step:
        if (cut_by := self.episodes.take_cut()) is None:
            raise ResetNeeded("No episode is running: call reset() before step().")
        (fault, observation, info), penalty = cut_by, self.plan.penalty
        info[FAULT_KEY], reward = fault.kind, None if penalty is None else penalty(fault)
        if reward is None:
            return observation, 0.0, False, True, info
        is_number = isinstance(reward, numbers.Real) and not isinstance(reward, bool)
        if not (is_number and math.isfinite(reward)):
            raise ConfigError(f"penalty must return a finite reward or None; got {reward!r}.")
        return observation, float(reward), True, False, info
