"""Envs that are kept built and reset, to be traded for one whose episode has ended.

Each reset with no input of its own draws a ticket, which has a seed. So it makes no difference to
a run whether a standby was ready for that ticket, or the env had to reset itself.
"""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from envpool_mgr._env.episode import derived_seed
from envpool_mgr._env.faults import Raised, Step
from envpool_mgr._env.tenure import KILL_SECONDS
from envpool_mgr._errors import PoolUnavailable, describe_error
from envpool_mgr._waiting import Signal

if TYPE_CHECKING:
    from envpool_mgr._env.child.carried import Saved
    from envpool_mgr._env.failover import Failover
    from envpool_mgr._env.host import Host
    from envpool_mgr._env.spec.recipe import Description

# Standbys are given up after so many in a row were reset in vain.
_MOST_MISSES = 20
_LEAST_WAIT_SECONDS = 1.0


class Setting(NamedTuple):
    """All that an env is told before its reset, apart from the seed."""

    attributes: dict[str, Any]
    # Of the attributes, to compare them by.
    digest: Any
    carried: Saved | None

    def gives_same_reset(self, other: Setting) -> bool:
        shaping = [each.carried and each.carried.shaping for each in (self, other)]
        return self.digest == other.digest and shaping[0] == shaping[1]


class Standby:
    """Nobody else touches its failover from `prepare` until `done` is set."""

    def __init__(self, failover: Failover, host: Host) -> None:
        self.failover, self.host = failover, host
        self.done, self.stop = Signal[None](), Signal[None]()
        self.done.set()
        self.setting = Setting({}, None, None)
        self.step: Step | None = None
        self.error: str | None = None
        self.is_quick = False

    def prepare(self, seed: int, setting: Setting) -> None:
        guard = self.failover.guard
        guard.withdraw_offer()
        is_kept = guard.state == "ready" and self.setting.digest == setting.digest
        self.done, self.stop, self.step, self.error = Signal(), Signal(), None, None
        self.setting, self.is_quick = setting, is_kept
        self.host.beside(self._prepare(seed, is_kept), self.stop)

    async def _prepare(self, seed: int, is_kept: bool) -> None:
        failover, guard = self.failover, self.failover.guard
        try:
            if not is_kept:
                await guard.close_env()
            if is_kept or await self.host.has_room():
                self.step = await failover.reset_ahead(seed, self.setting)
                if guard.tenure.claim is not None:
                    guard.offer_lease()
        except PoolUnavailable:  # a fault, or no server to spare
            pass
        except Exception as error:  # if it is the user's bug, their own env will meet it too
            self.error = describe_error(error.error if isinstance(error, Raised) else error)
        finally:
            guard.settle()
            self.done.set()


class Standbys:
    """Those of one wrapper, or of all envs of a vector env that have one factory."""

    def __init__(self, number: int, make: Callable[[], Standby]) -> None:
        self._all = [make() for _ in range(number)]
        self._by_ticket: dict[int, Standby] = {}
        self._root, self._drawn = random.SystemRandom().getrandbits(63), 0
        self._misses, self._reset_seconds = 0, 0.0
        self.users = 0
        # For `replacement_number`, so that no two envs have the same.
        self.numbers = itertools.count(1)
        for standby in self._all:
            standby.failover.guard.share_numbers(self.numbers, is_first=False)

    def reseed(self, seed: int) -> None:
        self._root, self._drawn = seed, 0
        self._by_ticket.clear()

    def draw(self) -> tuple[int, int]:
        """The next ticket, and its seed."""
        self._drawn += 1
        return self._drawn - 1, self._seed(self._drawn - 1)

    async def take(self, ticket: int, setting: Setting, *, has_env: bool) -> Standby | None:
        """The standby that is ready for this ticket, if it would have reset as the caller's env."""
        if (standby := self._by_ticket.get(ticket)) is None:
            return None
        try:
            if standby.is_quick or not has_env:  # it is ahead of any reset that began now
                patience = max(_LEAST_WAIT_SECONDS, 2 * self._reset_seconds)
                await standby.done.within(patience, standby.host.now)
        finally:
            self._by_ticket.pop(ticket, None)
        if not standby.done.is_set or (standby.step is None and standby.error is None):
            return None
        if standby.error is not None or not standby.setting.gives_same_reset(setting):
            self._miss(standby)
            return None
        guard, self._misses = standby.failover.guard, 0
        guard.withdraw_offer()
        return standby if guard.state == "ready" and not guard.tenure.revoked.is_set else None

    def skip(self, ticket: int) -> None:
        self._by_ticket.pop(ticket, None)

    def refill(
        self, setting: Setting, reset_seconds: float, description: Description | None
    ) -> None:
        """Has each standby that is idle prepare for one of the next tickets."""
        self._reset_seconds = max(reset_seconds, 0.9 * self._reset_seconds)
        busy = self._by_ticket.values()
        idle = [each for each in self._all if each.done.is_set and each not in busy]
        tickets = (each for each in itertools.count(self._drawn) if each not in self._by_ticket)
        # Those that have an env come first, since they will be ready first.
        for standby in sorted(idle, key=lambda each: not each.failover.guard.has_env):
            if self._misses < _MOST_MISSES:
                self._by_ticket[ticket := next(tickets)] = standby
                standby.failover.description = description
                standby.prepare(self._seed(ticket), setting)

    async def close(self) -> None:
        self._by_ticket.clear()
        for standby in self._all:  # a reset that is nearly over saves its env a clean end
            if standby.is_quick:
                await standby.done.within(_LEAST_WAIT_SECONDS, standby.host.now)
            standby.stop.set()
        for standby in self._all:
            if await standby.done.within(KILL_SECONDS, standby.host.now):
                with contextlib.suppress(Raised):  # the wrapper's own env will raise it too
                    await standby.failover.close()

    def drop(self) -> None:
        """As `close`, with no clean-up and no waiting."""
        for standby in self._all:
            standby.stop.set()
            standby.done.listeners.add(standby.failover.drop)
            if standby.done.is_set:
                standby.failover.drop()

    def _seed(self, ticket: int) -> int:
        return derived_seed(self._root, (ticket,))

    def _miss(self, standby: Standby) -> None:
        self._misses += 1
        if self._misses == _MOST_MISSES:
            why = (
                f"their resets raise {standby.error}"
                if standby.error
                else "what is set on the env or carried differs from one reset to the next. Put "
                "NormalizeObservation outside the wrapper"
            )
            standby.host.reporter.warn(f"uses its standbys no more: {why}")
