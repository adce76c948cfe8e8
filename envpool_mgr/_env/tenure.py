"""One env on one lease, from the start of its worker until both are given back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from envpool_mgr._waiting import Signal

if TYPE_CHECKING:
    from envpool_mgr._core.events import Outcome
    from envpool_mgr._env.episode import Seeds
    from envpool_mgr._env.host import Host
    from envpool_mgr._env.process.worker import Worker
    from envpool_mgr._env.spec.plan import EnvPlan
    from envpool_mgr._pool.client import Claim

_MEMORY_CHECK_SECONDS = 1.0
# The time that a process gets to vanish after SIGKILL. One that is stuck in the kernel never does.
KILL_SECONDS = 10.0


class Tenure:
    """A guard has one at a time.

    Attributes:
        revoked: Set, with the reason, when the lease is lost.
        over: Set once the worker is freed and the lease is handed back.
    """

    def __init__(self, plan: EnvPlan, host: Host, worker: Worker) -> None:
        self._plan, self._host, self.worker = plan, host, worker
        self.claim: Claim | None = None
        self.revoked, self.over = Signal[str](), Signal[None]()
        # Whether the factory has been called, so that anything may have connected to the server.
        self.is_used = self.is_built = self.has_had_reset = self.had_bad_data = False
        # A method of the env has been called, so it may have state that no other has.
        self.is_unique = False
        self.episodes = 0
        # The wrapper's count of steps when it was built.
        self.steps_before = 0
        self._limits, self._born, self._measure_at = plan.recycle, host.now(), 0.0
        # Whichever thread pops this decides what becomes of a lease that is on offer.
        self._offer: list[None] = []

    def attach(self, claim: Claim) -> None:
        self.claim, self.revoked = claim, claim.revoked

    def episode_began(self, seeds: Seeds) -> None:
        if self._limits and not self.episodes:
            self._limits = self._limits.staggered(seeds.rng())
        self.episodes += 1

    async def may_go_on(self, worked: bool, step_seconds: float | None) -> bool:
        """Between episodes: tells the pool how the last one went, and asks whether to go on."""
        self.had_bad_data &= not worked
        if self.episodes and self._limits and self._has_reached_limit():
            return False
        claim = self.claim
        if self.episodes and claim is not None and not await claim.renew(worked, step_seconds):
            return False
        return not self.revoked.is_set

    def offer(self) -> None:
        """Until `withdraw_offer`, the env ends in the background if the pool wants its lease."""
        assert self.claim is not None
        self._offer.append(None)
        self.claim.reclaimed.listeners.add(self._give_way)
        self.claim.offer(True)
        if self.claim.reclaimed.is_set:
            self._give_way()

    def withdraw_offer(self) -> bool:
        """Returns whether the env is still there."""
        assert self.claim is not None
        if is_kept := self._take_offer():
            self.claim.offer(False)
        return is_kept

    async def stop_worker(self, how: Literal["kill", "dump", "close"]) -> None:
        self.worker.end(how, grace := self._plan.close_timeout)
        kill_seconds = KILL_SECONDS if self.worker.is_isolated else 0.0
        await self.worker.gone.within(grace + kill_seconds, self._host.now)

    async def end(
        self,
        how: Literal["kill", "dump", "close"],
        outcome: Outcome | None = None,
        detail: str = "",
        journal: Callable[[str], None] | None = None,
    ) -> None:
        """The lease goes back last: the next holder must not share the server with our client."""
        try:
            await self.stop_worker(how)
            if journal is not None:
                journal(self.worker.stack())
        finally:
            self.release(outcome, detail)

    def release(self, outcome: Outcome | None = None, detail: str = "") -> None:
        """As `end`, with no clean-up and no waiting."""
        if outcome is None and not self.worker.is_idle:
            outcome, detail = "suspect", "its holder left in the middle of a call"
        self.worker.free()
        if self.claim is not None:
            self.claim.hand_back(outcome or ("worked" if self.is_used else "unused"), detail)
        self.over.set()

    def _take_offer(self) -> bool:
        try:
            self._offer.pop()
        except IndexError:
            return False
        return True

    def _give_way(self) -> None:
        if self._take_offer():
            self._host.in_background(self.end("kill" if self.revoked.is_set else "close", "worked"))

    def _has_reached_limit(self) -> bool:
        now, memory = self._host.now(), 0
        if self._limits.memory and now >= self._measure_at:
            memory = self._host.memory_of(self.worker.pid)
            # At most a tenth of the time goes into this, however short the episodes are.
            self._measure_at = now + min(10 * (self._host.now() - now), _MEMORY_CHECK_SECONDS)
        return self._limits.reached(self.episodes, now - self._born, memory) is not None
