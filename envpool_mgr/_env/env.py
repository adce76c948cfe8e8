"""The Gymnasium wrapper."""

from __future__ import annotations

import errno
import resource
import weakref
from typing import TYPE_CHECKING, Any, NoReturn, SupportsFloat, TypeVar

import gymnasium as gym

from envpool_mgr._env.driver import drive
from envpool_mgr._env.failover import Failover
from envpool_mgr._env.faults import Fault, Step
from envpool_mgr._env.host import Host
from envpool_mgr._env.process.worker import FILES_PER_PROCESS
from envpool_mgr._env.spec.plan import EnvOptions, EnvPlan
from envpool_mgr._env.spec.recipe import Description, Factory
from envpool_mgr._env.standby import Standby, Standbys
from envpool_mgr._errors import ConfigError, InstanceLost
from envpool_mgr._forks import after_fork
from envpool_mgr._pickling import pickled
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
        carry: Names of attributes that move to a replacement, such as a curriculum. The statistics
            of Gymnasium's own wrappers do so anyway.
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
        self._set_up(factory if isinstance(factory, EnvPlan) else EnvPlan(factory, options), False)
        try:
            self._run(self._describe())
        except BaseException:
            self._failover.drop()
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
        guard = self._guard
        try:
            guard.begin_step(action)
            return guard.take_step(self._plan.patience, False) or self._run(
                self._failover.finish_step(False)
            )
        except BaseException as error:
            guard.settle()
            check_open_files(error, self._plan, 1)
            raise

    def render(self) -> Any:
        """The inner env's frame. After a fault, the last one that it gave."""
        if self._guard.episode.is_running or not self._guard.episode.number:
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
        if self._plan.isolation == "process":
            pickled(f"The value for {name!r}", value)
        if not self._run(self._failover.set_attribute(name, value, force)):
            return False
        if name in _DESCRIBED:
            setattr(self, name, value)
        return True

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

    def _set_up(self, plan: EnvPlan, has_siblings: bool, standbys: Standbys | None = None) -> None:
        self._plan, self._has_siblings = plan, has_siblings
        host = Host(plan, has_siblings=has_siblings)
        self._failover, self._reporter = Failover(plan, host), host.reporter
        self._standbys = standbys or (_standbys_of(plan, host) if plan.standby else None)
        if self._standbys is not None:
            self._failover.join(self._standbys)
        self._guard, guard = self._failover.guard, weakref.ref(self._failover.guard)
        self._reporter.tally.in_flight = lambda: getattr(guard(), "is_in_call", False)
        self._finalizer = weakref.finalize(self, self._failover.drop)
        self._servers: list[MetricsServer] = []
        self._frame = None
        self._met: Description | None = None
        after_fork(self, ResilientEnv._leave_to_parent)

    async def _describe(self) -> None:
        await self._failover.describe()
        self._shown = shown = self._failover.description
        assert shown is not None
        self.observation_space, self.action_space, self.metadata, self.render_mode = shown

    async def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        super().reset(seed=seed)
        step = await self._failover.reset(seed, options)
        self._catch_up()
        return step

    async def _close(self) -> None:
        while self._servers:
            self._servers.pop().close()
        try:
            await self._failover.close()
        finally:
            self._guard.drop()

    def _catch_up(self) -> None:
        """If the spaces were known without an env, the first one may have news."""
        built, description = self._failover.built, self._failover.description
        if built is not self._met and built is not None and description is not None:
            self._met = built
            news = {"metadata": self.metadata | built.metadata, "render_mode": built.render_mode}
            if description is not self._shown:
                news = description._asdict()
            for name in news.keys() - self._failover.attributes.keys():
                setattr(self, name, news[name])

    def _call(self, operation: str, *args: Any, repeatable: bool = True) -> Any:
        return self._run(self._failover.call(operation, *args, repeatable=repeatable))

    def _run(self, work: Work[T]) -> T:
        try:
            return drive([work])[0]
        except BaseException as error:
            self._guard.settle()
            check_open_files(error, self._plan, 1)
            raise

    def _leave_to_parent(self) -> None:
        """A forked copy gets an env of its own at its next `reset`."""
        self._finalizer.detach()
        _inherited.append(parents := self._failover)  # freeing it would run the env's destructors
        self._set_up(self._plan, self._has_siblings)
        self._failover.inherit(parents)


def _standbys_of(plan: EnvPlan, owner: Host) -> Standbys:
    def make() -> Standby:
        host = Host(own := plan.for_standby(), has_siblings=True)
        if plan.pool is None:  # or its faults would be on no page
            host.reporter.tally.counts.faults = owner.reporter.tally.counts.faults
        return Standby(Failover(own, host), host)

    return Standbys(plan.standby, make)


def check_open_files(error: BaseException, plan: EnvPlan, num_envs: int) -> None:
    """Raises a clearer error if this one says that we have run out of file descriptors."""
    is_ours = plan.isolation == "process" and error.__cause__ is None  # and not the env's own
    if is_ours and isinstance(error, OSError) and error.errno == errno.EMFILE:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = FILES_PER_PROCESS * (num_envs + plan.standby + plan.warm_spares + 1)
        raise ConfigError(
            f"This process may have {limit} open files, and {num_envs} envs need about {needed} "
            f"beside its others. Raise the limit, as with `ulimit -n {limit + needed}`."
        ) from error


_inherited: list[Failover] = []
