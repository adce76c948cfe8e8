"""The Gymnasium wrapper."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NoReturn, SupportsFloat, TypeVar

import gymnasium as gym

from envpool_mgr._env.calls import Calls, run_all
from envpool_mgr._env.driver import inherited
from envpool_mgr._env.faults import Fault, Step
from envpool_mgr._env.guard import Guard
from envpool_mgr._env.host import Host
from envpool_mgr._env.launcher import Launcher
from envpool_mgr._env.setup import Call
from envpool_mgr._env.spec.plan import EnvOptions, EnvPlan
from envpool_mgr._env.spec.recipe import Description, Factory
from envpool_mgr._env.standbys import Standbys
from envpool_mgr._errors import ConfigError, InstanceLost
from envpool_mgr._forks import after_fork
from envpool_mgr._waiting import Work

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from envpool_mgr._observe.server import MetricsServer

T = TypeVar("T")

# Asked for by name, these are the wrapper's. Every other name is the inner env's.
_DESCRIBED = Description._fields
_OWN_METHODS = ("close", "render", "reset", "serve_metrics", "step", "take_charge_of_faults")
_OWN_ATTRIBUTES = {*_DESCRIBED, *_OWN_METHODS, "last_fault"}


class ResilientEnv(gym.Env[Any, Any]):
    """Runs an env so that its failure, or its server's, costs one episode.

    On a fault, `step` returns the last good observation, reward 0.0, `truncated=True` and the kind
    of fault in `info["envpool_fault"]`, and the next `reset` moves to a healthy instance. Bugs in
    the env raise as usual. One thread may use it at a time. Durations are seconds.

    Args:
        factory: Builds the env: a Gymnasium id, or a callable. With a pool it gets an `Endpoint`.
        pool: Where to lease a server, from the first `reset` until `close`.
        step_timeout: Time for one step. Default 30. `"auto"` learns it from the steps so far.
        max_step_timeout: With `"auto"`, the most that a step gets. Default 30.
        reset_timeout: Time for one reset, and for building the env. Default 180. It is learned too,
            up to that, if it is `"auto"`, or if it is not given and `step_timeout` is learned.
        acquire_timeout: How long `reset` goes on trying. Default 600.
        observation_space: With `action_space`, it saves building an env to find them out.
        action_space: See `observation_space`.
        fault_on: Further exceptions that are faults: types, or a function of the exception.
        tick: An info key, or a function of the info, for a counter that every step must advance.
        check: A function of a step's observation, reward and info. False is a `bad_data` fault.
        carry: Attributes that the env changes by itself, and that move to a replacement, such as
            `"level"` or `"task.threshold"`. The statistics of Gymnasium's wrappers do so anyway.
        resume: After a fault, replay the episode on a fresh env, verify it, and go on. It repeats
            your calls, and gives every reset a seed.
        resume_key: A function of the observation and the info, which picks what a replay must
            match. By default that is the observation and the reward.
        resume_timeout: The episode is truncated if it has not resumed by then. Default 120.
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
        standby: How many further envs are kept built and reset, to be swapped in when an episode
            ends or faults. Every reset then gets a seed.
        name: Without a pool, the name in messages and metrics. Default `"env"`.
        log_dir: Without a pool, where to keep an incident journal.

    Raises:
        ConfigError: An option is wrong, or the factory cannot work.
        PoolUnavailable: The spaces are not known, and no instance could be had to ask.
    """

    _frame: Any

    def __init__(self, factory: Factory | EnvPlan, **options: Unpack[EnvOptions]) -> None:
        if isinstance(factory, EnvPlan) and options:
            raise ConfigError("An EnvPlan already holds its options.")
        plan = factory if isinstance(factory, EnvPlan) else EnvPlan(factory, options)
        self._set_up(plan, Launcher(plan), False)
        try:
            self._run(self._describe())
        except BaseException:
            self._guard.drop()
            raise

    @property
    def last_fault(self) -> Fault | None:
        """The details of the most recent fault, in any call."""
        return self._guard.last_fault

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begins an episode, on another instance if need be, trying for `acquire_timeout`.

        Raises `PoolUnavailable`, `FaultBudgetExceeded`, `PoisonInput`, or the env's own bug.
        """
        step = self._run(self._reset(seed, options))
        return step[0], step[4]

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Takes one step, within `step_timeout` and any `resume_timeout`. Never raises for a fault.

        Raises the env's own bug, or `gymnasium.error.ResetNeeded` if no episode is running.
        """
        try:
            if (env := self._guard.running) is not None:
                env.begin_step(action)
                if (step := env.take_step(self._patience, False)) is not None:
                    return step
        except BaseException as error:
            Calls([self._guard]).abandon(error)
            raise
        return self._run(self._guard.finish_step(False))

    def render(self) -> Any:
        """The inner env's frame. After a fault, the last one that it gave."""
        return self._run(self._render())

    def has_wrapper_attr(self, name: str) -> bool:
        return name in _OWN_ATTRIBUTES or self._run(self._guard.ask(Call("has_attr", (name,))))

    def get_wrapper_attr(self, name: str) -> Any:
        """A copy of the inner env's attribute. For a function, one that calls it there.

        That one raises `InstanceLost` on a fault, since the call may or may not have run.
        """
        return self._run(self._get(name))

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Sets the inner env's attribute, and sets it again on every replacement."""
        return self._run(self._set(name, value, force))

    def serve_metrics(
        self, port: int = 0, *, host: str = "127.0.0.1", token: str | None = None
    ) -> str:
        """Serves this env's Prometheus page, or its pool's, until `close`. Returns the URL."""
        from envpool_mgr._observe.server import MetricsServer

        status = self._reporter.status
        self._servers.append(MetricsServer(status, port=port, host=host, token=token))
        return self._servers[-1].url

    def take_charge_of_faults(self, is_in_charge: bool = True) -> None:
        """For code that leaves out invented steps. The first fault's warning then has no advice."""
        self._reporter.has_adapter = is_in_charge

    def close(self) -> None:
        """Closes the inner env, ends its process and hands back the lease. It may be repeated."""
        self._run(self._close())

    def __reduce__(self) -> NoReturn:
        raise TypeError("A ResilientEnv cannot be copied. Pass on a function that builds one.")

    # A group builds on the rest, and drives the coroutines of all its envs at once.

    def _set_up(
        self,
        plan: EnvPlan,
        launcher: Launcher,
        has_siblings: bool,
        standbys: Standbys | None = None,
        parents: Guard | None = None,
    ) -> None:
        self._plan, self._launcher, self._has_siblings = plan, launcher, has_siblings
        host = Host(plan, launcher, has_siblings=has_siblings)
        self._guard = Guard(host, standbys or (Standbys(host) if plan.standby else None), parents)
        self._reporter, self._patience, guard = (
            host.reporter,
            plan.patience,
            weakref.ref(self._guard),
        )
        self._reporter.tally.in_flight = lambda: getattr(guard(), "is_in_call", False)
        self._finalizer = weakref.finalize(self, self._guard.drop)
        self._servers: list[MetricsServer] = []
        self._frame = None
        self._met: Description | None = None
        after_fork(self, ResilientEnv._leave_to_parent)

    async def _describe(self) -> None:
        await self._guard.describe()
        self._shown = shown = self._guard.envs.spaces.shown
        assert shown is not None
        self.observation_space, self.action_space, self.metadata, self.render_mode = shown

    async def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        super().reset(seed=seed)
        step = await self._guard.reset(seed, options)
        if self._met is None:
            self._catch_up()
        return step

    async def _render(self) -> Any:
        if self._guard.running is not None or not self._guard.episodes.number:
            try:
                self._frame = await self._guard.ask(Call("render"), repeatable=False)
            except InstanceLost:
                return [] if isinstance(self._frame, list) else self._frame
        return self._frame

    async def _get(self, name: str) -> Any:
        if name in _OWN_ATTRIBUTES:
            return getattr(self, name)
        is_function, value = await self._guard.ask(Call("get_attr", (name,)))
        if is_function:
            return lambda *args, **kwargs: self._run(self._call(name, args, kwargs))
        return value

    async def _set(self, name: str, value: Any, force: bool) -> bool:
        if (is_set := await self._guard.set_attribute(name, value, force)) and name in _DESCRIBED:
            setattr(self, name, value)
        return is_set

    async def _call(self, name: str, args: Any, kwargs: Any, *, or_get: bool = False) -> Any:
        if name == "render" and not (args or kwargs):
            return await self._render()
        if name not in _OWN_ATTRIBUTES:
            return await self._guard.call_method(name, args, kwargs, or_get=or_get)
        own = getattr(self, name)
        return own if or_get and not callable(own) else own(*args, **kwargs)

    async def _close(self) -> None:
        while self._servers:
            self._servers.pop().close()
        try:
            await self._guard.close()
        finally:
            self._guard.drop()

    def _catch_up(self) -> None:
        """If the spaces were known without an env, the first one may have news."""
        envs = self._guard.envs
        self._met, shown = envs.spaces.built, envs.spaces.shown
        assert self._met is not None and shown is not None  # noqa: PT018
        news = {
            "metadata": self.metadata | self._met.metadata,
            "render_mode": self._met.render_mode,
        }
        if shown is not self._shown:
            news = shown._asdict()
        for name in news.keys() - {change.key for change in envs.setup.changes}:
            setattr(self, name, news[name])

    def _run(self, work: Work[T]) -> T:
        return run_all([self._guard], [work])[0]

    def _leave_to_parent(self) -> None:
        """A forked copy gets an env of its own at its next `reset`."""
        self._finalizer.detach()
        inherited.append(self._guard)
        self._set_up(self._plan, self._launcher, self._has_siblings, parents=self._guard)
