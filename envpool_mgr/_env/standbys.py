"""Envs that are kept built and reset, to be traded for one whose episode has ended.

Each reset with no input of its own draws a ticket, which has a seed. So it makes no difference to
a run whether a standby was ready for that ticket, or the env had to reset itself.
"""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from envpool_mgr._env.bring_up import bring_up
from envpool_mgr._env.deadlines import Timing
from envpool_mgr._env.episode import derived_seed
from envpool_mgr._env.faults import Faulted, Raised, Step, Symptom
from envpool_mgr._env.host import Host
from envpool_mgr._env.leased_env import Journal, LeasedEnv
from envpool_mgr._env.process.worker import KILL_SECONDS
from envpool_mgr._env.setup import Setup
from envpool_mgr._env.spec.building import BuildOptions
from envpool_mgr._errors import PoolUnavailable, describe_error
from envpool_mgr._observe.counts import Counts
from envpool_mgr._waiting import Signal, unless

# Standbys are given up after so many in a row were reset in vain.
_MOST_MISSES = 20
_LEAST_WAIT_SECONDS = 1.0


class Ticket(NamedTuple):
    number: int
    seed: int


class Standby:
    """A place for one parked env. It is the background's from `prepare` until `done` is set."""

    def __init__(self, host: Host, owner: Standbys) -> None:
        self._host, self._owner = host, owner
        self.env: LeasedEnv | None = None
        self.done, self._stop = Signal[None](), Signal[None]()
        self.done.set()
        self.setup = Setup()
        self.step: Step | None = None
        self.failure: str | None = None
        # It has an env that needs no more than a reset.
        self.is_quick = False

    def prepare(self, seed: int, setup: Setup, options: Callable[[], BuildOptions]) -> None:
        env, stop = self.env, Signal[None]()
        self.is_quick = bool(env and env.withdraw_offer() and setup.since(env.changes) is not None)
        self.done, self._stop, self.setup, self.step, self.failure = (
            Signal(),
            stop,
            setup,
            None,
            None,
        )
        work = self._prepare(seed, options)
        self._host.in_background(unless(lambda: stop.is_set or self._host.is_exiting(), work))

    def trade(self, take: Callable[[LeasedEnv], LeasedEnv | None]) -> tuple[LeasedEnv, Step]:
        """Gives away its env and its first step, for the env that `take` returns."""
        env, step = self.env, self.step
        assert env is not None and step is not None  # noqa: PT018
        self.env, self.step = take(env), None
        if self.env is not None:
            self.env.hand_to(self._owner)
        return env, step

    def stop(self) -> None:
        self._stop.set()

    def drop(self) -> None:
        if self.env is not None:
            self.env.drop()

    async def _prepare(self, seed: int, options: Callable[[], BuildOptions]) -> None:
        try:
            if self.env is not None and not self.is_quick:
                await self.env.close()
            if self.env is None or self.env.is_over:
                if not await self._host.has_room():
                    return
                self.env = await LeasedEnv.start(self._host, self._owner)
            for _, error in await bring_up(self.env, self.setup, options):
                raise Raised(error)
            self.step = await self.env.reset(seed, None, self.setup)
        except PoolUnavailable:  # there is no server to spare
            pass
        except Faulted as faulted:
            self.failure = f"their resets fail: {faulted.symptom.detail}"
        except Exception as error:  # if it is the user's bug, their own env will meet it too
            cause = error.error if isinstance(error, Raised) else error
            self.failure = f"their resets raise {describe_error(cause)}"
        finally:
            if (env := self.env) is not None:
                env.settle()
                if env.state == "ready":
                    env.offer() if self.step else env.dismiss("worked")
            self.done.set()


class Standbys:
    """Those of one wrapper, or of all envs of a vector env that have one factory.

    They report to the wrapper whose `host` they have, and end with it.
    """

    def __init__(self, host: Host) -> None:
        self._host, self.counts = host, Counts()
        self.timing = Timing(host.plan.paces, self.counts)
        self.places = [Standby(host, self) for _ in range(host.plan.standby)]
        self._by_ticket: dict[int, Standby] = {}
        self._root, self._drawn = random.SystemRandom().getrandbits(63), 0
        self._misses, self._reset_seconds = 0, 0.0
        # For `replacement_number`, so that no two envs have the same.
        self.numbers = itertools.count(1)

    @property
    def position(self) -> tuple[int, int]:
        """Which tickets are to come."""
        return self._root, self._drawn

    def go_to(self, position: tuple[int, int]) -> None:
        self._root, self._drawn = position
        self._by_ticket.clear()

    def ticket_for(self, seed: int | None, options: dict[str, Any] | None) -> Ticket | None:
        if seed is not None:
            self._root, self._drawn = seed, 0
            self._by_ticket.clear()
        if seed is not None or options:
            return None
        self._drawn += 1
        return Ticket(self._drawn - 1, derived_seed(self._root, (self._drawn - 1,)))

    async def take(self, ticket: Ticket, setup: Setup, *, has_env: bool) -> Standby | None:
        """The standby that is ready for this ticket, if it would have reset as the caller's env."""
        if (standby := self._by_ticket.get(ticket.number)) is None:
            return None
        try:
            if standby.is_quick or not has_env:  # it is ahead of any reset that began now
                patience = max(_LEAST_WAIT_SECONDS, 2 * self._reset_seconds)
                await standby.done.within(patience, self._host.now)
        finally:
            self.skip(ticket)
        if not standby.done.is_set or standby.step is None or (env := standby.env) is None:
            return None
        if not setup.gives_same_reset(standby.setup):
            self._miss(
                "what is set on the env or carried differs from one reset to the next. Put "
                "NormalizeObservation outside the wrapper"
            )
            return None
        self._misses = 0
        return standby if env.withdraw_offer() and not (env.claim and env.claim.lost) else None

    def skip(self, ticket: Ticket) -> None:
        self._by_ticket.pop(ticket.number, None)

    def refill(self, setup: Setup, space: Any, reset_seconds: float) -> None:
        """Has each standby that is idle prepare for one of the next tickets."""

        def options() -> BuildOptions:
            return self._host.build_options(next(self.numbers), space, True, describes=False)

        self._reset_seconds = max(reset_seconds, 0.9 * self._reset_seconds)
        busy = self._by_ticket.values()
        idle = [each for each in self.places if each.done.is_set and each not in busy]
        tickets = (each for each in itertools.count(self._drawn) if each not in self._by_ticket)
        # Those that have an env come first, since they will be ready first.
        for standby in sorted(idle, key=lambda each: each.env is None or each.env.is_over):
            if standby.failure is not None:
                self._miss(standby.failure)
            if self._misses < _MOST_MISSES:
                self._by_ticket[ticket := next(tickets)] = standby
                standby.prepare(derived_seed(self._root, (ticket,)), setup, options)
            else:
                standby.drop()

    async def close(self, host: Host) -> None:
        self._by_ticket.clear()
        places = self.places if host is self._host else []
        for standby in places:  # a reset that is nearly over saves its env a clean end
            if standby.is_quick:
                await standby.done.within(_LEAST_WAIT_SECONDS, host.now)
            standby.stop()
        for standby in places:
            if await standby.done.within(KILL_SECONDS, host.now) and standby.env is not None:
                with contextlib.suppress(Raised):  # the wrapper's own env will raise it too
                    await standby.env.close()

    def drop(self, host: Host) -> None:
        """As `close`, with no clean-up and no waiting."""
        for standby in self.places if host is self._host else []:
            standby.stop()
            standby.done.listeners.add(standby.drop)
            if standby.done.is_set:
                standby.drop()

    def report(
        self, env: LeasedEnv, symptom: Symptom, operation: str, *, is_kept: bool
    ) -> tuple[str, Journal]:
        recording = env.recording if operation == "reset" else None
        fault, journal = self._host.reporter.fault(
            symptom, operation, env.claim, recording, seed=env.seed
        )
        return str(fault), journal

    def _miss(self, why: str) -> None:
        self._misses += 1
        if self._misses == _MOST_MISSES:
            self._host.reporter.warn(f"uses its standbys no more: {why}")
