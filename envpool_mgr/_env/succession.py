"""A wrapper's envs, one after the other, and the `Setup` that passes from each to the next."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator

from envpool_mgr._core.commands import Reason
from envpool_mgr._core.events import Outcome
from envpool_mgr._env.bring_up import bring_up
from envpool_mgr._env.faults import Raised
from envpool_mgr._env.host import Host
from envpool_mgr._env.leased_env import LeasedEnv, Owner
from envpool_mgr._env.recording import Recording
from envpool_mgr._env.setup import Change, Setup
from envpool_mgr._env.spaces import Spaces
from envpool_mgr._env.spec.building import BuildOptions

_MOST_WATCHED = 3


class Succession:
    """Like a `LeasedEnv`, it does no I/O.

    Attributes:
        env: The present one, if there is any.
    """

    def __init__(
        self, host: Host, owner: Owner, numbers: Iterator[int] | None, parents: Succession | None
    ) -> None:
        """`numbers` are shared with standbys. In a forked child, `parents` is the wrapper's own."""
        self._host, self._owner, self._numbers = host, owner, numbers
        self.env: LeasedEnv | None = None
        # One that has raised, while a fresh one shows whether that was its own failure.
        self._suspect: LeasedEnv | None = None
        self._earlier: list[LeasedEnv] = []
        self.spaces: Spaces = parents.spaces if parents else Spaces(host.plan)
        self._setup: Setup = parents.setup if parents else Setup()
        # How many of the earlier envs were reset.
        self._count: int = parents._count + bool(parents.env) if parents else 0
        self._uncarried: list[str] = []

    @property
    def setup(self) -> Setup:
        env = self.env  # what a replay has gathered counts only once that has succeeded
        carried = env and env.give_up_at == math.inf and env.worker.news.get("carried")
        return self._setup._replace(carried=carried) if carried else self._setup

    def add(self, changes: Iterable[Change], *, made_in: LeasedEnv | None) -> None:
        self._setup = self._setup.then(changes)
        if made_in is not None:
            made_in.has_had(self._setup.changes)

    def go_back_to(self, setup: Setup) -> None:
        """What the last env has carried since is no part of the run."""
        self._setup = setup

    def ready(self) -> LeasedEnv | None:
        """The present env, unless it has ended. No call may be under way."""
        if self.env is not None and not self.env.withdraw_offer():
            self.retire()
        return self.env

    async def find_spaces(self, until: float) -> None:
        env = self.env = await LeasedEnv.start(self._host, self._owner)
        if self._host.plan.pool is None:  # or it might keep the next waiting for a server
            env.queue_up()
        await env.lease(self._in_the_way(), until)
        if not await self.spaces.recall(self._host):  # another wrapper may have been quicker
            await self.open(until, has_run=False)

    async def open(
        self, until: float, *, has_run: bool, along: Recording | None = None
    ) -> LeasedEnv:
        """The present env or else a new one, as the user has set it up; or at that episode's end.

        `has_run` says that an earlier env has had episodes, which a new one must not repeat.
        """
        host, env = self._host, self.env
        if env is not None and env.state == "ready" and env.changes is self._setup.changes:
            return env
        if is_new := env is None or env.state == "leasing":
            host.reporter.env_began(None)
        if env is None:
            env = self.env = await LeasedEnv.start(host, self._owner, until if along else math.inf)
        setup = along.setup if along else self.setup
        options = functools.partial(self._build_options, has_run and not along)
        refused = await bring_up(
            env, setup, options, earlier=self._in_the_way(), until=until, along=along
        )
        env.has_had(self._setup.changes)
        if is_new:
            host.reporter.env_began(env.worker.pid)
            host.reporter.forgot(self._uncarried, setup.incomplete)
        if env.description is not None and self.spaces.built is None:
            self.spaces.confirm(env.description, host)
        for change, error in refused:
            if change.call.operation == "set_attr":  # it is the user's to hear of, and only once
                rest = tuple(each for each in self._setup.changes if each is not change)
                self._setup = self._setup._replace(changes=rest)
                env.has_had(rest)
                raise Raised(error)
            if change.method is not None:
                host.reporter.refused(change.method, error)
        return env

    def take(self, env: LeasedEnv) -> LeasedEnv | None:
        """Makes a standby's env the present one. Returns the one that was, still whole."""
        ours, self._setup, self.env = self.env, self.setup, env
        env.hand_to(self._owner)
        env.has_had(self._setup.changes)
        if ours is None:
            self._host.reporter.env_began(env.worker.pid)
        self._host.reporter.forgot(
            ours.worker.news.get("uncarried", []) if ours else self._uncarried
        )
        return ours

    def retire(self, reason: Reason | None = None) -> None:
        """For the present env, which has been told to end, or is about to be."""
        env, self._setup, self.env = self.env, self.setup, None
        assert env is not None
        self._earlier = [each for each in (*self._earlier, env) if not each.gone.is_set]
        for oldest in [each for each in self._earlier if each.is_watched][: 1 - _MOST_WATCHED]:
            oldest.stop_watching()
        self._count += env.has_had_reset
        self._uncarried = env.worker.news.get("uncarried", self._uncarried)
        self._host.reporter.env_ended(reason)

    def set_aside(self) -> None:
        """Makes room for a fresh env. The present one stays whole, unless it is in the way."""
        self.settle()
        if (env := self.env) is not None:
            self._setup, self._suspect, self.env = self.setup, env, None
            self._count += 1
            env.offer()

    def put_back(self, setup: Setup) -> bool:
        """Goes on with the env that was set aside, and with that setup, if it is still there."""
        suspect, self._suspect = self._suspect, None
        if suspect is None or not suspect.withdraw_offer():
            return False
        self.dismiss("worked", reason=None)
        self._setup, self.env = setup, suspect
        self._host.reporter.env_began(suspect.worker.pid)
        return True

    def end_suspect(self) -> bool:
        suspect, self._suspect = self._suspect, None
        if suspect is not None:
            suspect.dismiss("suspect", "its env has raised")
            self._earlier.append(suspect)
        return suspect is not None

    def end_watches(self) -> bool:
        """Has all envs that are only kept to be looked at end. Returns whether there were any."""
        watched = [each for each in self._earlier if each.is_watched]
        for env in watched:
            env.stop_watching()
        return self.end_suspect() or bool(watched)

    async def close(
        self, reason: Reason | None = None, *, is_asked: bool = True, outcome: Outcome | None = None
    ) -> None:
        """Ends the present env, and waits for all. Raises what the env's own `close` raises."""
        self.end_watches()
        try:
            if self.env is not None:
                await self.env.close(is_asked, outcome)
            for env in self._earlier:
                await env.wait_until_gone()
        finally:
            self.drop(reason)

    def dismiss(
        self, outcome: Outcome, detail: str = "", reason: Reason | None = "faulted"
    ) -> None:
        """Has the present env close in the background."""
        self.settle()
        if (env := self.env) is not None:
            self.retire(reason)
            env.dismiss(outcome, detail)

    def drop(self, reason: Reason | None = None) -> None:
        """As `close`, with no clean-up and no waiting."""
        self.end_watches()
        if self.env is not None:
            self.env.drop()
            self.retire(reason)

    def settle(self) -> None:
        """After any exception."""
        if self.env is not None:
            self.env.settle()
            if self.env.is_over:
                self.retire()

    def _in_the_way(self) -> list[LeasedEnv]:
        return [env for env in self._earlier if not env.is_watched]

    def _build_options(self, needs_new_chance: bool) -> BuildOptions:
        number = next(self._numbers) if self._numbers and self._count else self._count
        return self._host.build_options(
            number, self.spaces.to_check, needs_new_chance, describes=self.spaces.built is None
        )
