"""A wrapper's requests, each tried on one env after another. Like the guard, it does no I/O."""

from __future__ import annotations

import contextlib
import random
import reprlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from envpool_mgr._env.digests import digest_of
from envpool_mgr._env.episode import snapshot
from envpool_mgr._env.faults import Faulted, Raised, Step, Symptom, spaces_changed
from envpool_mgr._env.guard import Guard
from envpool_mgr._env.recording import Call, Start
from envpool_mgr._env.resume import Resumer
from envpool_mgr._env.standby import Setting, Standbys
from envpool_mgr._env.tenure import KILL_SECONDS
from envpool_mgr._errors import ConfigError, InstanceLost, PoisonInput, PoolUnavailable
from envpool_mgr._waiting import Signal

if TYPE_CHECKING:
    from envpool_mgr._env.host import Host
    from envpool_mgr._env.spec.plan import EnvPlan
    from envpool_mgr._env.spec.recipe import Description

T = TypeVar("T")

# So many failures of an env that has never worked are a bug, and not bad luck.
_HOPELESS_TRIES = 3
_POISON_INSTANCES = 3
# Servers that die at their first use may be in an outage, so they get this long as well.
_HOPELESS_SECONDS = 10.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 2.0
_MOST_EARLY_CALLS = 1000
# The user's own generator may be seeded, and a fault must not draw from it.
_jitter = random.Random()


class Failover:
    """Keeps a guard supplied with an env. After any exception, call `guard.settle`.

    Attributes:
        description: What the wrapper shows. It is replaced if it proves to be out of date.
        built: What the first env said about itself.
        attributes: What has been set on the env, to be set on each replacement.
    """

    def __init__(self, plan: EnvPlan, host: Host) -> None:
        self._plan, self._host, self.guard = plan, host, Guard(plan, host)
        self._resumer = Resumer(plan, host, self.guard)
        self.description = plan.known and plan.overlay(plan.known)
        self.built: Description | None = None
        self.attributes: dict[str, Any] = {}
        # What a pool remembers is trusted only until an env has been built.
        self._is_hearsay = False
        # Methods called before the first episode, which it must see even if their env is gone.
        self._early_calls: list[Call] = []
        # The attributes as the first of those calls found them. Later ones are among the calls.
        self._early_attributes: dict[str, Any] = {}
        self._standbys: Standbys | None = None
        self._uses_standbys = False

    def join(self, standbys: Standbys) -> None:
        self._standbys = standbys
        self.guard.share_numbers(standbys.numbers, is_first=True)

    def inherit(self, parents: Failover) -> None:
        """In a forked child, takes over what the wrapper has been told."""
        self.description, self._is_hearsay = parents.description, parents._is_hearsay
        self.attributes, self._early_calls = parents.attributes, parents._early_calls
        self._early_attributes = parents._early_attributes
        self.guard.inherit(parents.guard)

    async def describe(self) -> None:
        """Finds the description. It builds an env only if nobody knows it."""
        if self.description is None and not await self._recall():
            await self._retry("build", None)
            await self._let_go_of_lease()

    async def reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        guard, episode, began = self.guard, self.guard.episode, self._host.stopwatch()
        ticket, own_seed, standbys = None, None, self._standbys
        if standbys is not None and seed is not None:  # before any wait, so in the callers' order
            standbys.reseed(seed)
        elif standbys is not None and not options:
            ticket, own_seed = standbys.draw()
        guard.withdraw_offer()
        worked = episode.end()
        step_seconds = await self._step_seconds()
        if guard.state == "ready" and not await guard.tenure.may_go_on(worked, step_seconds):
            await guard.close_env("recycled")
        episode.check_budgets(self._plan.name, earlier := guard.last_fault)
        episode.seeds.next_reset(seed)
        episode.next_start = Start(dict(self._first_attributes), list(self._early_calls), None)
        reset = _Reset(guard, seed, options, own_seed, resumes=self._plan.resume)
        try:
            step = None if ticket is None else await self._trade(ticket)
            step = step or await self._retry(reset, reset.attempt)
        finally:
            took = self._host.stopwatch() - began
            self._host.reporter.tally.counts.calls["reset"].observe(took)
        if standbys is not None:
            standbys.users += not self._uses_standbys
            self._uses_standbys = True
            standbys.refill(self._setting(), took, self.description)
        guard.tenure.episode_began(episode.seeds)
        if self._plan.digester is not None:
            recording, carried = episode.recording, guard.tenure.worker.news.get("carried before")
            recording.start = recording.start._replace(carried=carried)
            recording.first = self._plan.digester.of(step)
        episode.begin(after_fault=guard.last_fault is not earlier)
        self._early_calls.clear()
        if path := guard.news.get("overwritten"):
            self._host.reporter.overwritten(path)
        self._host.keep_warm()  # only now, so that no recovery competes with it
        return step

    async def reset_ahead(self, seed: int, setting: Setting) -> Step:
        """A standby's reset, whose episode another wrapper will run."""
        guard = self.guard

        async def attempt() -> Step:
            if setting.carried is not None:
                await guard.call("take_over", (setting.carried,))
            return await guard.reset(seed, None)

        self.attributes = dict(setting.attributes)
        guard.episode.next_start = Start(self.attributes, [], None)
        guard.expect_carried(setting.carried)
        return await self._retry("reset", attempt)

    async def _step_seconds(self) -> float | None:
        """Of the last episode, timed beside the env, so that waiting for a sibling is no part."""
        claim = self.guard.tenure.claim if self.guard.state == "ready" else None
        if claim is not None and claim.info.times_steps and claim.lost is None:
            with contextlib.suppress(Faulted):
                seconds: float | None = await self.guard.call("step_seconds", ())
                return seconds
        return None

    async def _trade(self, ticket: int) -> Step | None:
        """The first step of a standby's episode, if its env has become ours."""
        guard, standbys = self.guard, self._standbys
        assert standbys is not None
        if not guard.episode.number or (guard.has_env and guard.tenure.is_unique):
            if guard.episode.number:
                self._host.reporter.keeps_its_env()
            standbys.skip(ticket)
            return None
        if guard.has_env and "carried" in guard.news:
            with contextlib.suppress(Faulted):
                await guard.call("hand_over", ())
        setting = self._setting()
        if (standby := await standbys.take(ticket, setting, has_env=guard.has_env)) is None:
            return None
        guard.trade_with(standby.failover.guard)
        step, standby.step = standby.step, None
        if setting.carried is not None:
            try:
                await guard.call("take_over", (setting.carried._replace(shaping=None),))
            except Faulted:
                guard.expect_carried(setting.carried)
                return None
            guard.tenure.worker.news["carried before"] = setting.carried
        return step

    def _setting(self) -> Setting:
        attributes = dict(self.attributes)
        return Setting(attributes, digest_of(attributes), self.guard.news.get("carried"))

    async def finish_step(self, borrow: bool) -> Step:
        """Follows `Guard.begin_step`, if `take_step` has given None. Never raises for a fault."""
        guard = self.guard
        if guard.state == "stepping":
            try:
                return await guard.finish_step(borrow)
            except Faulted as caught:
                faulted = caught
            if self._plan.resume:
                redo = Call("step", (snapshot(guard.episode.actions[-1]),))
                if step := await self._resumer.resume(faulted, redo, self._space, borrow):
                    return guard.accept_step(step, borrow)
        return guard.invent_step()

    async def call(self, operation: str, *args: Any, repeatable: bool = True) -> Any:
        """A repeatable call gets one more try, on a replacement. Raises `InstanceLost`."""
        guard = self.guard

        async def attempt() -> list[Any]:
            may_resume = self._plan.resume and guard.episode.is_running
            try:
                # A caller who asks a replacement something thinks that it has had a reset.
                is_new = guard.episode.number and not guard.tenure.has_had_reset
                if is_new and operation != "set_attr":
                    await guard.try_reset(guard.episode.seeds.derive(0))
                return [await guard.call(operation, args)]
            except Faulted as caught:
                faulted = caught
            redo = Call(operation, args)
            return list(
                (may_resume and await self._resumer.resume(faulted, redo, self._space)) or ()
            )

        guard.withdraw_offer()
        is_change = operation == "call_method" or (operation == "set_attr" and self._early_calls)
        early = [Call(operation, snapshot(args))] if is_change and not guard.episode.number else []
        is_recorded = operation in ("call_method", "set_attr") and guard.episode.is_running
        recorded = Call(operation, snapshot(args)) if is_recorded else None
        if early and not self._early_calls:
            self._early_attributes = dict(self.attributes)
        try:
            results = await self._retry(operation, attempt)
            if not results and repeatable:
                results = await self._retry(operation, attempt)
        except Exception:
            await self._let_go_of_lease()
            raise
        if recorded is not None and guard.episode.is_running:
            guard.episode.recording.add_call(recorded, guard.tenure.worker.news)
        if results and len(self._early_calls) <= _MOST_EARLY_CALLS:
            self._early_calls += early
        await self._let_go_of_lease()
        if not results:
            raise InstanceLost(f"The env was lost: {guard.last_fault}.")
        return results[0]

    async def set_attribute(self, name: str, value: Any, force: bool) -> bool:
        # Early calls and what is carried come after the attributes, and would undo this one.
        is_last = not self._early_calls and "carried" not in self.guard.news
        can_wait = force and is_last and self.guard.state in ("empty", "retiring")
        if not can_wait and not await self.call("set_attr", name, value, force):
            return False
        self.attributes.pop(name, None)  # the order of setting may matter
        self.attributes[name] = value
        return True

    async def close(self) -> None:
        self.guard.episode.is_running, self.guard.episode.cut_by = False, None
        warm, bug = self._host.leave_warm(), None
        try:
            if (standbys := self._leave_standbys()) is not None:
                await standbys.close()
            await self.guard.close_env()
        except Raised as raised:
            bug = raised
        for gone in warm:
            await gone.within(KILL_SECONDS, self._host.now)
        await self._host.reporter.flush()
        if bug is not None:
            raise bug

    def drop(self) -> None:
        """As `close`, with no clean-up and no waiting."""
        self._host.leave_warm()
        if (standbys := self._leave_standbys()) is not None:
            standbys.drop()
        self.guard.end_watches()
        self.guard.drop()

    def _leave_standbys(self) -> Standbys | None:
        """Returns them if nobody else uses them."""
        if self._standbys is None or not self._uses_standbys:
            return None
        self._uses_standbys = False
        self._standbys.users -= 1
        return None if self._standbys.users else self._standbys

    @property
    def _space(self) -> Any:
        """What a new env's observations are checked against, if not its own space."""
        is_trusted = self.description is not None and not self._is_hearsay
        return ((is_trusted and self.description) or self._plan).observation_space

    @property
    def _first_attributes(self) -> dict[str, Any]:
        return self._early_attributes if self._early_calls else self.attributes

    async def _retry(self, what: object, attempt: Callable[[], Awaitable[T]] | None) -> T:
        """Makes the attempt on one env after another, for up to `acquire_timeout`."""
        guard, now, limit = self.guard, self._host.now, self._plan.acquire_timeout
        deadline, earlier, hopeless, backoff = now() + limit, guard.last_fault, 0, 0.0
        refusal, deaths, began = "", 0, now()
        while True:
            may_repeat = True
            try:
                if guard.state != "ready":
                    await self._open(deadline)
                may_repeat = isinstance(what, _Reset)
                return await attempt() if attempt else None  # type: ignore[return-value]
            except Raised:
                # A late env that is being watched may hold a port that this one needs.
                if not (may_repeat and guard.end_watches()):
                    raise
                guard.dismiss("worked")
            except Faulted as faulted:
                guard.end_watches()
                hopeless += await self._is_suspicious(faulted)
                is_misfit = faulted.symptom.is_misfit and not guard.episode.number
                if is_misfit or hopeless >= _HOPELESS_TRIES:
                    await guard.close_env()
                    raise _cannot_work(faulted.symptom) from None
                if isinstance(what, _Reset):
                    what.check()
                deaths = deaths + 1 if self._has_died_at_first_use(faulted) else 0
                if deaths >= _HOPELESS_TRIES and now() - began >= _HOPELESS_SECONDS:
                    await self._give_up_if_never_used(deaths)
            except PoolUnavailable as error:
                if guard.last_fault is earlier or now() < deadline:
                    raise
                refusal = f"\nOn the last attempt: {error}"
            if (left := deadline - now()) <= 0:
                raise PoolUnavailable(
                    f"No env of {self._plan.name!r} got through {what} within "
                    f"acquire_timeout={limit:g} s. Last fault: {guard.last_fault}.{refusal}"
                )
            await Signal[None]().within(min(_jitter.uniform(0, backoff), left / 2), now)
            backoff = min(2 * backoff or _FIRST_BACKOFF, _LONGEST_BACKOFF)

    async def _open(self, deadline: float) -> None:
        guard = self.guard
        await guard.load(self._space)
        await guard.lease(deadline)
        if self.description is None and await self._recall():
            return  # another wrapper found out while we waited
        if (built := await guard.build(self._first_attributes, self.built is None)) is not None:
            self._meet(built)
        try:
            for operation, args in self._early_calls:
                await guard.call(operation, args)
        except BaseException:
            guard.drop()  # it is not the env that the caller has prepared
            raise

    def _meet(self, built: Description) -> None:
        """Takes in what the first env says about itself."""
        self.built, shown, true = built, self.description, self._plan.overlay(built)
        self._host.remember(built)
        if shown is None:
            self.description = true
        elif self._is_hearsay and shown[:2] != true[:2]:
            self.description = true
            self._host.reporter.warn(
                f"has the spaces {true[0]} and {true[1]}, but its pool remembered {shown[0]} and "
                f"{shown[1]} from other code. Build again what you have made from those"
            )
        self._is_hearsay = False

    async def _recall(self) -> bool:
        if (known := await self._host.recall()) is not None:
            self.description, self._is_hearsay = self._plan.overlay(known), True
        return known is not None

    async def _is_suspicious(self, faulted: Faulted) -> bool:
        """Whether the fault suggests that this env can never work."""
        if self.built is not None:
            is_simulators = faulted.symptom.exit is not None and faulted.symptom.exit.cause
            is_telling = faulted.symptom.kind == "bad_data" or bool(is_simulators)
            return is_telling and not self.guard.episode.number
        is_own_crash = faulted.symptom.exit is not None and not faulted.fails_probe
        return is_own_crash and await self._host.recall() is None

    def _has_died_at_first_use(self, faulted: Faulted) -> bool:
        claim, symptom = self.guard.tenure.claim, faulted.symptom
        if claim is None or self.guard.episode.number or symptom.is_elsewhere:
            return False
        # A single-use server is ended as soon as it hangs up, often before its exit is seen.
        return claim.exit_code is not None or (
            claim.info.single_use and symptom.kind == "disconnect"
        )

    async def _give_up_if_never_used(self, deaths: int) -> None:
        assert self.guard.tenure.claim is not None
        if (output := await self._host.output_if_never_used(self.guard.tenure.claim)) is not None:
            await self.guard.close_env()
            raise PoolUnavailable(
                f"{deaths} servers of {self._plan.name!r} in a row have died at their first use, "
                f"and none has ever worked. Last fault: {self.guard.last_fault}.\n{output}"
            ) from None

    async def _let_go_of_lease(self) -> None:
        """Before its first episode a wrapper is in nobody's way: most are built long before use."""
        self.guard.settle()
        if self._plan.pool is None or self.guard.episode.number:
            return
        if not self._early_calls or self.guard.state != "ready":
            await self.guard.close_env()
        elif len(self._early_calls) <= _MOST_EARLY_CALLS:  # or they could not be made again
            self.guard.offer_lease()


def _cannot_work(symptom: Symptom) -> ConfigError:
    if symptom.kind == "bad_data":
        return ConfigError(f"The env's first observation is not fit for use: {symptom.detail}.")
    return ConfigError(f"factory cannot build an env: {_HOPELESS_TRIES} times, {symptom.detail}.")


class _Reset:
    """One call of `reset` across its attempts, which tells a poisonous input from an outage.

    An input is blamed only if it breaks an instance on which another input has just worked.
    """

    def __init__(
        self,
        guard: Guard,
        seed: int | None,
        options: dict[str, Any] | None,
        own_seed: int | None,
        *,
        resumes: bool,
    ) -> None:
        self._guard, self._seed, self._options = guard, seed, options
        self._own_seed, self._seeds_all = own_seed, resumes or own_seed is not None
        self._failures = 0
        self._broken: set[object] = set()
        self._proof: Symptom | None = None
        self._misfits = 0

    def __str__(self) -> str:
        shorten = reprlib.Repr()
        shorten.maxdict = shorten.maxlist = 20
        shorten.maxstring = shorten.maxother = 200
        return f"reset(seed={self._seed}, options={shorten.repr(self._options)})"

    async def attempt(self) -> Step:
        guard, tenure, episode = self._guard, self._guard.tenure, self._guard.episode
        instance = tenure if tenure.claim is None else tenure.claim.instance
        has_input = self._seed is not None or bool(self._options)
        has_broken_enough = has_input and len(self._broken | {instance}) >= _POISON_INSTANCES
        if deciding := has_broken_enough or (self._misfits == 1 and bool(self._options)):
            await self._try_harmless_input()
        seed = self._seed
        if seed is None and (self._seeds_all or deciding or not tenure.episodes):
            # A seed of our own making must never end a run, so failures bring another. With
            # `resume` they must first show it to be the cause, or an outage would change the run.
            tries_each = _POISON_INSTANCES if self._seeds_all else 1
            round_number = self._failures // tries_each
            is_tickets = self._own_seed is not None and not round_number
            seed = self._own_seed if is_tickets else episode.seeds.derive(round_number)
        if seed is not None:
            episode.seed = seed
        earlier = guard.last_fault
        try:
            return await guard.reset(seed, self._options, has_input=has_input)
        except Faulted as faulted:
            symptom = faulted.symptom
            if guard.last_fault is earlier:  # its server has merely left
                raise
            self._failures += 1
            if not (symptom.is_elsewhere or symptom.is_hasty):
                self._broken.add(instance)
                self._misfits += symptom.is_misfit
                is_proof = has_broken_enough or (deciding and symptom.is_misfit)
                self._proof = symptom if is_proof else None
            raise

    def check(self) -> None:
        """Raises if the last attempt has proved the input to be at fault."""
        if self._proof is not None and self._proof.is_misfit and self._options:
            raise spaces_changed(f"after {self}, {self._proof.detail}") from None
        if self._proof is not None:
            raise PoisonInput(
                f"{self} broke {len(self._broken)} instances, although the last had just been "
                f"reset with other input. Last fault: {self._proof.kind}: {self._proof.detail}."
            ) from None

    async def _try_harmless_input(self) -> None:
        try:
            await self._guard.try_reset(self._guard.episode.seeds.derive(2**31 + self._failures))
            self._guard.tenure.had_bad_data = False
        except Faulted:
            self._broken.clear()  # so it is an outage, and the earlier failures prove nothing
            raise
