"""One env on one lease: from its construction until a fault, recycling or `close`."""

from __future__ import annotations

import logging
from time import monotonic
from typing import Any

from envpool_mgr._backends.process import tree_memory
from envpool_mgr._env.episodes import Seeds
from envpool_mgr._env.faults import Faulted, Raised
from envpool_mgr._env.options import EnvPlan
from envpool_mgr._env.workers import Worker
from envpool_mgr._errors import describe_error
from envpool_mgr._pool.lease import Lease, hand_back
from envpool_mgr._pool.pool import info_of

logger = logging.getLogger("envpool_mgr.env")

# A client sees its connection break a moment before the pool sees the server exit.
_EXIT_NOTICE_SECONDS = 0.05
# The least time that a server gets to answer a probe while our client is still connected.
_LEAST_CHECK_SECONDS = 0.5
_MEMORY_CHECK_SECONDS = 1.0


class Session:
    """Its calls raise `Faulted`, or else the user's own exception."""

    def __init__(self, plan: EnvPlan, worker: Worker) -> None:
        self._plan = plan
        self.worker = worker
        self.lease: Lease | None = None
        # Whether anything may have connected to the leased server.
        self.used = False
        self.episodes = 0
        self._is_primed = False
        self.seed: int | None = None
        # Faults of kind bad_data since the last episode that worked.
        self.bad_data = 0
        self._limits = plan.recycle
        self._born = monotonic()
        self._measure_at = 0.0

    def attach(self, lease: Lease) -> None:
        self.lease = lease
        lease.on_lost(self.worker.interrupt)

    def call(self, operation: str, *args: Any, timeout: float) -> Any:
        started = monotonic()
        try:
            return self.worker.call(operation, args, timeout)
        except (Faulted, Raised) as caught:
            problem = caught
        raise self.explain(problem, started + timeout)

    def prime(self, seeds: Seeds) -> None:
        """Resets a replacement once: a caller who asks it something thinks it has had a reset."""
        if not (self.episodes or self._is_primed):
            self._is_primed = True
            try:
                self.call("reset", seeds.derive(0), None, timeout=self._plan.reset_timeout)
            except Faulted:
                raise
            except Exception:
                return  # it cannot do without its options

    def episode_began(self, seeds: Seeds) -> None:
        if self._limits and not self.episodes:
            self._limits = self._limits.staggered(seeds.rng())
        self.episodes += 1

    def is_due(self) -> bool:
        """Whether the env's own process has reached a recycling limit."""
        if not (self._limits and self.episodes):
            return False
        now, memory = monotonic(), 0
        if self._limits.memory and now >= self._measure_at:
            memory = tree_memory(self.worker.pid)
            # At most a tenth of the time goes into this, however short the episodes are.
            self._measure_at = now + min(10 * (monotonic() - now), _MEMORY_CHECK_SECONDS)
        return self._limits.reached(self.episodes, now - self._born, memory) is not None

    def may_keep_lease(self, worked: bool) -> bool:
        """Between episodes: tells the pool how the last one went, and asks whether to go on."""
        lease = self.lease
        if lease is None:
            return True
        return (not self.episodes or lease.renew(worked=worked)) and lease.lost is None

    def close(self) -> None:
        """Lets the env clean up if it still can, ends it, and hands back the lease.

        Raises what the env's own `close` raises, unless that is a fault.
        """
        healthy = self.worker.idle and not (self.lease and self.lease.lost)
        try:
            if healthy:
                timeout = min(max(self._plan.step_timeout, 2.0), 10.0)
                self.worker.call("close", (), timeout)
        except Faulted as fault:
            if fault.kind == "timeout":
                name = self._plan.name
                logger.warning("An env of %r was killed in its close(): %s.", name, fault.detail)
        except Raised as raised:
            if not (self.lease and self.lease.wait_lost(_EXIT_NOTICE_SECONDS)):
                raise raised.error from raised.error.__cause__
        finally:
            self.worker.stop()
            self.drop()

    def drop(self) -> None:
        """As `close`, with no clean-up and no waiting."""
        self.worker.discard()
        if self.lease is None:
            return
        if not self.worker.idle:
            self.lease.fail("its holder left in the middle of a call")
        hand_back(self.lease, "worked" if self.used else "unused")

    def explain(self, problem: Faulted | Raised, deadline: float) -> BaseException:
        """What to raise for a worker's problem, now that the server is taken into account."""
        lease = self.lease
        if isinstance(problem, Raised):
            if lease is None or self._server_answers(lease, deadline):
                return problem.error
            detail = f"the server fails its probe after {describe_error(problem.error)}"
            problem = Faulted("disconnect", detail, problem.stack)
        if lease is None or problem.elsewhere:
            return problem
        assert self._plan.pool is not None
        if problem.kind == "disconnect" and not info_of(self._plan.pool).attached:
            lease.wait_lost(_EXIT_NOTICE_SECONDS)
        return problem if lease.lost is None else Faulted("crash", lease.lost, problem.stack)

    def _server_answers(self, lease: Lease, deadline: float) -> bool:
        if lease.check(max((deadline - monotonic()) / 2, _LEAST_CHECK_SECONDS)):
            return True
        if lease.lost is not None:
            return False
        # A server with room for one client cannot answer the probe until ours has gone.
        self.worker.stop()
        self.worker.idle = False
        # The whole probe_timeout, even past the deadline: a late step is better than a hidden bug.
        return lease.check()
