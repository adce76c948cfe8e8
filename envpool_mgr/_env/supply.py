"""Keeps a wrapper supplied with a working env: builds one, and replaces it when it fails."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity

from envpool_mgr._core.commands import Reason
from envpool_mgr._env.episodes import Seeds
from envpool_mgr._env.faults import Fault, Faulted
from envpool_mgr._env.options import EnvPlan
from envpool_mgr._env.recipe import Description
from envpool_mgr._env.reports import incident_of
from envpool_mgr._env.session import Session
from envpool_mgr._env.sources import PoolSource, SoloSource, Source
from envpool_mgr._env.spares import Spares, spares_for
from envpool_mgr._env.workers import InlineWorker, ProcessWorker
from envpool_mgr._errors import ConfigError, PoolUnavailable
from envpool_mgr._observe.counts import FaultKind
from envpool_mgr._pickling import dumps, loads

T = TypeVar("T")

logger = logging.getLogger("envpool_mgr.env")

_RECENT_ACTIONS = 10
# So many failures of an env that has never worked are a bug, and not bad luck.
_HOPELESS_TRIES = 3
_BURIAL_SECONDS = 15.0
_BACKOFF = tenacity.wait_chain(
    tenacity.wait_none(), tenacity.wait_random_exponential(multiplier=0.025, max=2.0)
)
_REASONS: dict[FaultKind, Reason] = {"crash": "exited", "timeout": "unresponsive"}


class Supply:
    """Holds the session, and the place in the run that a fault is reported with."""

    def __init__(self, plan: EnvPlan) -> None:
        self.plan = plan
        self.source: Source = SoloSource(plan) if plan.pool is None else PoolSource(plan.pool)
        self.session: Session | None = None
        self.seeds = Seeds()
        # What has been set on the env, to be set on each replacement.
        self.attributes: dict[str, Any] = {}
        self.description = plan.known and plan.overlay(plan.known)
        # What the first env said about itself.
        self.built: Description | None = None
        self.last_fault: Fault | None = None
        self.is_cancelled = False
        self.episode = 0
        self.step = 0
        self.actions: deque[Any] = deque(maxlen=_RECENT_ACTIONS)
        self._burial: threading.Thread | None = None
        self._spares: Spares | None = None
        weak = weakref.ref(self)
        self.source.tally.in_flight = lambda: _is_in_a_call(weak())

    def describe(self) -> Description:
        """The spaces and metadata. It builds an env only if nobody knows them."""
        if self.description is None:
            self.description = self._recall()
        if self.description is None:
            self.with_failover("build", lambda session: None, describing=True)
            self.let_go_of_lease()
        assert self.description is not None
        return self.description

    def with_failover(
        self,
        operation: str,
        attempt: Callable[[Session], T],
        *,
        after_fault: Callable[[], None] = lambda: None,
        describing: bool = False,
        what: object = None,
    ) -> T:
        """Runs `attempt` on one env after another until it works, for up to `acquire_timeout`."""
        limit = self.plan.acquire_timeout
        deadline = time.monotonic() + limit
        hopeless, earlier = 0, self.last_fault

        def once() -> T:
            nonlocal hopeless
            doing = "build"
            try:
                if self.is_cancelled:
                    raise Faulted("crash", "it was cancelled")
                session = self.session or self._open(deadline, describing)
                doing = operation
                return attempt(session)
            except Faulted as faulted:
                if self.is_cancelled:
                    raise PoolUnavailable(f"The env of {self.plan.name!r} was closed.") from None
                hopeless += self._is_suspicious(faulted, doing)
                fault = self.report(faulted, doing)
                first_look = faulted.misfit and not self.episode
                if first_look or hopeless >= _HOPELESS_TRIES:
                    self.end_session()
                    raise _cannot_work(fault, faulted) from None
                after_fault()
                raise
            finally:
                self.forget_if_interrupted()

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Faulted),
            stop=tenacity.stop_before_delay(limit),
            wait=lambda state: min(_BACKOFF(state), max(0, deadline - time.monotonic()) / 2),
            reraise=True,
        )
        try:
            return retrying(once)
        except (Faulted, PoolUnavailable) as error:
            refused = isinstance(error, PoolUnavailable)
            if refused and (self.last_fault is earlier or time.monotonic() < deadline):
                raise
            pool = f"\nOn the last attempt: {error}" if refused else ""
            raise PoolUnavailable(
                f"No env of {self.plan.name!r} got through {what or operation} within "
                f"acquire_timeout={limit:g} s. Last fault: {self.last_fault}.{pool}"
            ) from None

    def report(self, faulted: Faulted, operation: str) -> Fault:
        """Counts, logs and journals a fault, and gives up the session unless it is still good."""
        session = self.session
        assert session is not None
        lease = session.lease
        fault = self.last_fault = Fault(
            kind=faulted.kind,
            detail=faulted.detail,
            operation=operation,
            time=time.time(),
            episode=self.episode,
            step=self.step,
            seed=session.seed,
            recent_actions=tuple(self.actions),
            slot=lease.slot if lease else None,
            generation=lease.generation if lease else None,
            endpoint=lease.endpoint if lease else None,
        )
        self.source.tally.counts.faults[fault.kind] += 1
        self.source.send_counts()
        logger.warning("Fault in %r, episode %d: %s.", self.plan.name, self.episode, fault)

        def journal(stack: str) -> None:
            holder = lease.holder if lease else None
            name = self.plan.name
            self.source.record(incident_of(fault, faulted, pool=name, holder=holder, stack=stack))

        def bury() -> None:
            try:
                journal(session.worker.stop(want_stack=not session.worker.idle))
            finally:
                session.worker.discard()
                # Only now: the next holder must not share the server with our client.
                if lease is not None and faulted.elsewhere:
                    lease.release()
                elif lease is not None:
                    lease.fail(str(fault), restart=faulted.condemn or fault.kind == "bad_data")

        session.bad_data += fault.kind == "bad_data"
        self._await_burial()
        still_good = faulted.elsewhere or (fault.kind == "bad_data" and session.bad_data == 1)
        if still_good and operation != "build":
            journal("")
            return fault
        self.session = None
        self.source.env_ended(_REASONS.get(fault.kind, "faulted"))
        # In the background, so that the step returns at its deadline.
        self._burial = threading.Thread(target=bury, name="envpool-burial")
        self._burial.start()
        return fault

    def keep_spares(self) -> None:
        """To be called once an episode has begun, so that no recovery waits for this."""
        if self._spares is None and self.plan.warm_spares and self.plan.isolation == "process":
            shared = self.plan.spare_plan or self.plan
            self._spares = spares_for(shared, self.source.backend_rule, user=id(self))
        if self._spares is not None:
            self._spares.refill()

    def forget_if_interrupted(self) -> None:
        """Drops an env that still owes an answer, as after Ctrl-C. It would come out of turn."""
        if self.session is not None and not self.session.worker.idle:
            self._drop_session()

    def let_go_of_lease(self) -> None:
        """Before its first episode a wrapper keeps no lease: most are built long before use."""
        if self.plan.pool is not None and not self.episode:
            self.end_session()

    def end_session(self, reason: Reason | None = None) -> None:
        session, self.session = self.session, None
        if session is not None:
            self.source.env_ended(reason)
            session.close()

    def close(self) -> None:
        try:
            self.end_session()
        finally:
            self.is_cancelled = False
            self._await_burial()
            self.leave_spares(wait=True)
            self.source.close()

    def leave_spares(self, *, wait: bool) -> None:
        spares, self._spares = self._spares, None
        if spares is not None:
            spares.leave(id(self), wait=wait)

    def drop(self) -> None:
        """Ends the session with no clean-up. It never blocks, so the collector may call it."""
        self.leave_spares(wait=False)
        self._drop_session()

    def _drop_session(self) -> None:
        session, self.session = self.session, None
        if session is not None:
            self.source.env_ended(None)
            self.source.send_counts()
            session.drop()

    def _open(self, deadline: float, describing: bool) -> Session:
        plan = self.plan
        spare = self._spares.take() if self._spares else None
        is_inline = plan.isolation == "none"
        worker = spare or (InlineWorker() if is_inline else ProcessWorker(plan.recipe.path))
        session = self.session = Session(plan, worker)
        try:
            # Before the lease, which slow imports should not hold, and while the old env ends.
            if spare is None or plan.spare_plan:
                rule = self.source.backend_rule
                session.call("load", plan.recipe, rule, timeout=plan.import_timeout)
            space = (self.description or plan).observation_space
            if space is not None:
                session.call("expect", space, timeout=plan.import_timeout)
            self._await_burial()
            lease = self.source.lease(max(0.0, deadline - time.monotonic()))
            if lease is not None:
                session.attach(lease)
            if describing and (known := self._recall()) is not None:
                self.description = known  # another wrapper found out while we waited
                return session
            session.used = True
            self._build(session, describing)
        except Faulted:
            raise
        except BaseException:
            self._drop_session()
            raise
        return session

    def _build(self, session: Session, describing: bool) -> None:
        plan = self.plan
        endpoint = session.lease.endpoint if session.lease else None
        is_first = self.built is None
        built: Description | None = session.call(
            "build", endpoint, plan.deadlines, self.attributes, is_first, timeout=plan.reset_timeout
        )
        if built is not None:
            if not self.attributes and plan.pool is not None and plan.recipe.key is not None:
                self.source.remember(plan.recipe.key, dumps(built))
            self.built = built
            if describing:
                self.description = plan.overlay(built)
        self.source.env_built(session.worker.pid)

    def _recall(self) -> Description | None:
        key = self.plan.pool and self.plan.recipe.key
        known = self.source.recall(key) if key else None
        return self.plan.overlay(loads(known)) if known else None

    def _is_suspicious(self, faulted: Faulted, operation: str) -> bool:
        if operation != "build":
            return faulted.kind == "bad_data" and not self.episode
        if self.built is not None or faulted.exit is None or self._recall() is not None:
            return False
        # Native clients abort in an outage too.
        lease = self.session.lease if self.session else None
        return lease is None or lease.check()

    def _await_burial(self) -> None:
        if self._burial is not None:
            self._burial.join(_BURIAL_SECONDS)
            self._burial = None


def _is_in_a_call(supply: Supply | None) -> bool:
    session = supply.session if supply else None
    return session is not None and not session.worker.idle


def _cannot_work(fault: Fault, cause: Faulted) -> ConfigError:
    if cause.kind == "bad_data":
        return ConfigError(f"The env's first observation is not fit for use: {fault.detail}.")
    return ConfigError(f"factory cannot build an env: {_HOPELESS_TRIES} times, {fault.detail}.")
