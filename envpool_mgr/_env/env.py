"""The Gymnasium wrapper."""

from __future__ import annotations

import contextlib
import math
import numbers
import weakref
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn, SupportsFloat

import gymnasium as gym
import numpy as np

from envpool_mgr._env.episodes import FaultBudget
from envpool_mgr._env.faults import FAULT_KEY, Fault, Faulted, Raised
from envpool_mgr._env.inner import Step
from envpool_mgr._env.options import EnvOptions, EnvPlan
from envpool_mgr._env.recipe import Factory
from envpool_mgr._env.resets import Reset
from envpool_mgr._env.session import Session
from envpool_mgr._env.supply import Supply
from envpool_mgr._errors import ConfigError, InstanceLost
from envpool_mgr._forks import after_fork
from envpool_mgr._pickling import pickled

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from envpool_mgr._observe.server import MetricsServer
    from envpool_mgr._observe.status import PoolStatus

# Asked for by name, these are the wrapper's. Every other name is the inner env's.
_DESCRIBED = ("observation_space", "action_space", "metadata", "render_mode")
_OWN_ATTRIBUTES = {*_DESCRIBED, "close", "last_fault", "render", "reset", "serve_metrics", "step"}


class ResilientEnv(gym.Env[Any, Any]):
    """Runs an env so that its failure, or its server's, costs one episode.

    On a fault, `step` returns the last good observation, reward 0.0, `truncated=True` and the kind
    of fault in `info["envpool_fault"]`, and the next `reset` moves to a healthy instance. Bugs in
    the env raise as usual. One thread may use it at a time. Durations are seconds.

    Args:
        factory: Builds the env: a Gymnasium id, or a callable. With a pool it gets an `Endpoint`.
        pool: Where to lease a server, from the first `reset` until `close`.
        step_timeout: Time for one step. Default 30.
        reset_timeout: Time for one reset, and for building the env. Default 180.
        acquire_timeout: How long `reset` goes on trying. Default 600.
        observation_space: With `action_space`, it saves building an env to find them out.
        action_space: See `observation_space`.
        fault_on: Further exceptions that are faults: types, or a function of the exception.
        tick: An info key, or a function of the info, for a counter that every step must advance.
        penalty: A function from the `Fault` to a reward, which makes the step a real, terminated
            one, or to None, which leaves it truncated.
        isolation: `"process"` runs the env in a process of its own. `"none"` runs it here, where
            only a client's own time-outs can end a call.
        fault_budget: The share of the last `fault_window` episodes that may fault. Default 0.5;
            None for no limit.
        fault_window: See `fault_budget`. Default 20.
        recycle_episodes: Replace the env's process, between episodes, after about so many.
        recycle_age: Likewise, after about this long.
        recycle_memory: Likewise, once its process tree holds so many bytes.
        warm_spares: How many processes stand by, with their imports done, to replace the env's.
            Default 1. A process's wrappers with the same factory share them.
        name: Without a pool, the name in messages and metrics. Default `"env"`.
        log_dir: Without a pool, where to keep an incident journal.

    Raises:
        ConfigError: An option is wrong, or the factory cannot work.
        PoolUnavailable: The spaces are not known, and no instance could be had to ask.
    """

    # The session of the episode that is running, unless a fault has cut it.
    _running: Session | None
    # A fault that came between two steps, and the observation for the next step to report it with.
    _owed: tuple[Fault, Any] | None
    _frame: Any

    def __init__(self, factory: Factory | EnvPlan, **options: Unpack[EnvOptions]) -> None:
        if isinstance(factory, EnvPlan) and options:
            raise ConfigError("An EnvPlan already holds its options.")
        self._plan = factory if isinstance(factory, EnvPlan) else EnvPlan(factory, options)
        self._budget, self._reset_budget = (
            FaultBudget(things, self._plan.fault_budget, self._plan.fault_window)
            for things in ("episodes", "resets")
        )
        self._has_met_env = False
        self._begin(Supply(self._plan))
        after_fork(self, ResilientEnv._leave_to_parent)
        try:
            description = self._supply.describe()
        except BaseException:
            self._supply.drop()
            raise
        self.observation_space, self.action_space, self.metadata, self.render_mode = description

    @property
    def last_fault(self) -> Fault | None:
        """The details of the most recent fault, in any call."""
        return self._supply.last_fault

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begins an episode, on another instance if need be, trying for `acquire_timeout`.

        Raises `PoolUnavailable`, `FaultBudgetExceeded`, `PoisonInput`, or the env's own bug.
        """
        super().reset(seed=seed)
        supply, started = self._supply, monotonic()
        self._end_episode()
        earlier = supply.last_fault
        for budget in (self._budget, self._reset_budget):
            budget.check(self._plan.name, earlier)
        supply.seeds.next_reset(seed)
        reset = Reset(seed, options, supply.seeds, self._plan.reset_timeout)
        try:
            step = supply.with_failover("reset", reset.attempt, after_fault=reset.check, what=reset)
        finally:
            self._counts.calls["reset"].observe(monotonic() - started)
        assert supply.session is not None
        self._running = supply.session
        self._running.episode_began(supply.seeds)
        self._reset_budget.record(faulted=supply.last_fault is not earlier)
        supply.episode += 1
        supply.keep_spares()
        if not self._has_met_env and supply.built is not None:
            # If the spaces were known without an env, this is the first that we hear of these.
            self._has_met_env = True
            self.metadata = {**self.metadata, **supply.built.metadata}
            self.render_mode = supply.built.render_mode
        return step[0], step[4]

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Takes one step, within `step_timeout`. Never raises for a fault.

        Raises the env's own bug, or `gymnasium.error.ResetNeeded` if no episode is running.
        """
        try:
            self._begin_step(action)
            return self._finish_step(False)
        except BaseException:
            self._forget_if_interrupted()
            raise

    def render(self) -> Any:
        """The inner env's frame. After a fault, the last one that it gave."""
        if self._running is not None or not self._supply.episode:
            try:
                self._frame = self._call("render", repeatable=False)
            except InstanceLost:
                return [] if isinstance(self._frame, list) else self._frame
        return self._frame

    def has_wrapper_attr(self, name: str) -> bool:
        return name in _OWN_ATTRIBUTES or bool(self._call("has_attr", name))

    def get_wrapper_attr(self, name: str) -> Any:
        """A copy of the inner env's attribute. For a method, a function that calls it there.

        That function raises `InstanceLost` on a fault, since the call may or may not have run.
        """
        if name in _OWN_ATTRIBUTES:
            return getattr(self, name)
        is_method, value = self._call("get_attr", name)
        if not is_method:
            return value
        return lambda *args, **kwargs: self._call(
            "call_method", name, args, kwargs, repeatable=False
        )

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Sets the inner env's attribute, and sets it again on every replacement."""
        supply = self._supply
        if self._plan.isolation == "process":
            pickled(f"The value for {name!r}", value)
        can_wait = force and supply.session is None
        if not can_wait and not self._call("set_attr", name, value, force):
            return False
        supply.attributes.pop(name, None)  # the order of setting may matter
        supply.attributes[name] = value
        if name in _DESCRIBED:
            setattr(self, name, value)
        return True

    def serve_metrics(
        self, port: int = 0, *, host: str = "127.0.0.1", token: str | None = None
    ) -> str:
        """Serves this env's Prometheus page, or its pool's, until `close`. Returns the URL."""
        from envpool_mgr._observe.server import MetricsServer

        status = self._supply.source.status
        self._servers.append(MetricsServer(status, port=port, host=host, token=token))
        return self._servers[-1].url

    def close(self) -> None:
        """Closes the inner env, ends its process and hands back the lease. It may be repeated."""
        self._running = self._owed = None
        while self._servers:
            self._servers.pop().close()
        self._supply.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A ResilientEnv cannot be copied. Pass on a function that builds one.")

    def _begin_step(self, action: Any) -> None:
        if (session := self._running) is not None:
            self._supply.actions.append(action.copy() if type(action) is np.ndarray else action)
            self._step_began = now = monotonic()
            session.worker.begin_step(action, now, self._plan.step_timeout)

    def _finish_step(self, borrow: bool) -> Step:
        if (session := self._running) is None:
            return self._step_without_env()
        try:
            step: Step = session.worker.finish(borrow)
        except (Faulted, Raised) as caught:
            problem = caught
        else:
            self._step_durations.observe(monotonic() - self._step_began)
            self._counts.steps += 1
            self._supply.step += 1
            if step[2] or step[3]:
                self._counts.episodes["terminated" if step[2] else "truncated"] += 1
            return step
        verdict = session.explain(problem, self._step_began + self._plan.step_timeout)
        if not isinstance(verdict, Faulted):
            raise verdict
        self._step_durations.observe(monotonic() - self._step_began)
        return self._invent_step(*self._cut(session, verdict, "step"))

    def _begin(self, supply: Supply) -> None:
        self._supply = supply
        self._finalizer = weakref.finalize(self, supply.drop)
        self._counts = supply.source.tally.counts
        self._step_durations = self._counts.calls["step"]
        self._running = self._owed = self._frame = None
        self._servers: list[MetricsServer] = []

    def _leave_to_parent(self) -> None:
        """A forked copy gets an env of its own at its next `reset`."""
        self._finalizer.detach()
        inherited, supply = self._supply, Supply(self._plan)
        _inherited.append(inherited)  # freeing an env here would run its destructors
        supply.description, supply.attributes = inherited.description, inherited.attributes
        self._begin(supply)

    def _end_episode(self) -> None:
        supply = self._supply
        worked = self._running is not None and supply.step > 0
        if worked:
            self._budget.record(faulted=False)
        self._running = self._owed = None
        supply.step = 0
        supply.actions.clear()
        if (session := supply.session) is None:
            return
        if worked:
            session.bad_data = 0
        if session.is_due() or not session.may_keep_lease(worked):
            supply.end_session("recycled")

    def _call(self, operation: str, *args: Any, repeatable: bool = True) -> Any:
        supply = self._supply
        timeout = (
            self._plan.reset_timeout if operation == "call_method" else self._plan.step_timeout
        )

        def attempt(session: Session) -> Any:
            try:
                if supply.episode and operation != "set_attr":
                    session.prime(supply.seeds)
                return session.call(operation, *args, timeout=timeout)
            except Faulted as faulted:
                if session is self._running:
                    self._owed = self._cut(session, faulted, operation)
                else:
                    supply.report(faulted, operation)
            return _LOST

        try:
            # A repeatable call gets one more try, on a replacement.
            for _ in range(1 + repeatable):
                if (result := supply.with_failover(operation, attempt)) is not _LOST:
                    return result
            raise InstanceLost(f"The env was lost: {supply.last_fault}.")
        finally:
            self._forget_if_interrupted()
            supply.let_go_of_lease()

    def _cut(self, session: Session, faulted: Faulted, operation: str) -> tuple[Fault, Any]:
        observation = session.worker.last_observation()
        self._running = None
        self._budget.record(faulted=True)
        self._counts.episodes["fault"] += 1
        return self._supply.report(faulted, operation), observation

    def _invent_step(self, fault: Fault, observation: Any) -> Step:
        info = {FAULT_KEY: fault.kind}
        reward = None if self._plan.penalty is None else self._plan.penalty(fault)
        if reward is None:
            return observation, 0.0, False, True, info
        if isinstance(reward, bool) or not (
            isinstance(reward, numbers.Real) and math.isfinite(reward)
        ):
            raise ConfigError(f"penalty must return a finite reward or None; got {reward!r}.")
        return observation, float(reward), True, False, info

    def _step_without_env(self) -> Step:
        owed, self._owed = self._owed, None
        if owed is None:
            raise gym.error.ResetNeeded("No episode is running: call reset() before step().")
        return self._invent_step(*owed)

    def _forget_if_interrupted(self) -> None:
        self._supply.forget_if_interrupted()
        if self._running is not self._supply.session:
            self._running = None


# For a group of envs, whose steps all begin before any is waited for.
begin_step = ResilientEnv._begin_step
finish_step = ResilientEnv._finish_step


def abandon_step(env: ResilientEnv, *, waits: bool) -> None:
    """After a sibling's error: takes any answer that is due, or else drops the env."""
    try:
        if waits and env._running is not None and not env._running.worker.idle:
            with contextlib.suppress(Exception):  # the sibling's is the one to raise
                env._finish_step(True)
    finally:
        env._forget_if_interrupted()


def cancel(env: ResilientEnv) -> None:
    """From another thread: makes the running call give up. Only `close` may follow."""
    env._supply.is_cancelled = True
    if (session := env._supply.session) is not None:
        session.worker.interrupt()


def status_of(env: ResilientEnv, history: bool) -> PoolStatus:
    return env._supply.source.status(history=history)


_LOST = object()
_inherited: list[Supply] = []
