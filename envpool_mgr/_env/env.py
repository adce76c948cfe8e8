"""The Gymnasium wrapper."""

from __future__ import annotations

import atexit
import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsFloat, TypeVar

import gymnasium as gym
import numpy as np

from envpool_mgr._env.calls import Calls, run_all
from envpool_mgr._env.copies import Copies
from envpool_mgr._env.driver import inherited
from envpool_mgr._env.faults import Fault, Step
from envpool_mgr._env.guard import Guard
from envpool_mgr._env.host import Host
from envpool_mgr._env.inner_object import InnerObject
from envpool_mgr._env.launcher import Launcher
from envpool_mgr._env.messages import Found
from envpool_mgr._env.outside import adapt_what_is_imported
from envpool_mgr._env.progress import Progress, as_stored
from envpool_mgr._env.requests import Requests
from envpool_mgr._env.restoring import advice_to_carry, bring_to, check_can_be_saved, progress_for
from envpool_mgr._env.setup import Call
from envpool_mgr._env.spec.plan import EnvOptions, EnvPlan
from envpool_mgr._env.spec.recipe import Description, Factory
from envpool_mgr._env.standbys import Standbys
from envpool_mgr._errors import ConfigError, InstanceLost
from envpool_mgr._forks import after_fork
from envpool_mgr._pickling import loads, pickled
from envpool_mgr._waiting import Work

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from envpool_mgr._observe.server import MetricsServer

T = TypeVar("T")

# Asked for by name, these are the wrapper's. Every other name is the inner env's.
_DESCRIBED = Description._fields[:5]
_OWN_METHODS = ("close", "render", "reset", "serve_metrics", "step", "take_charge_of_faults")
_OWN_ATTRIBUTES = {*_DESCRIBED, *_OWN_METHODS, "_lost_periods", "last_fault", "unwrapped"}


class ResilientEnv(gym.Env[Any, Any]):
    """Runs an env so that its failure, or its server's, costs one episode.

    On a fault, `step` returns the last good observation, reward 0.0, `truncated=True` and the kind
    of fault in `info["envpool_fault"]`, and the next `reset` moves to a healthy instance. Bugs in
    the env raise as usual. One thread may use it at a time. Durations are seconds.

    Args:
        factory: Builds the env: a Gymnasium id, or a callable. With a pool it gets an `Endpoint`.
        pool: Where to lease a server, from the first `reset` until `close`.
        step_timeout: Time for one step. By default 30, and once a call has hung it is learned from
            the steps so far. `"auto"` learns it from the start.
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
        fault_budget: The share of the last `fault_window` episodes that may be cut. Default 0.95;
            None for no limit.
        fault_window: See `fault_budget`. Default 50, or 20 if you give a budget.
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

    # It shares our `__dict__`, so there it would make a cycle, and keep a dropped env running.
    __slots__ = ("_view",)
    _PREFIX = ""

    # Assignments to these stay here, and all others reach the inner env.
    _copies: Copies
    _finalizer: Any
    _frame: Any
    _guard: Guard
    _has_siblings: bool
    _kind: type[ResilientEnv]
    _launcher: Launcher
    _met: Description | None
    _np_random_seed: int | None
    _patience: float
    _pid: int
    _plan: EnvPlan
    _reporter: Any
    _requests: Requests
    _servers: list[MetricsServer]
    _shown: Description
    _view: _Unwrapped
    _was_warned: bool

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

    @property
    def unwrapped(self) -> gym.Env[Any, Any]:
        """Its attributes and methods are those of the env inside the factory's wrappers."""
        spaces = self._guard.envs.spaces
        if (known := spaces.built or self._shown).core is None and known.names is not None:
            return self
        if not hasattr(self, "_view"):  # it lasts, since trainers tell envs apart by its `id`
            self._view = _Unwrapped(self)
        return self._view

    @property
    def np_random(self) -> np.random.Generator:
        """In an episode, a wrapper around this one draws from the inner env's own generator."""
        self._run(self._copies.lend_generator())
        return self._copies.generator

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        self.set_wrapper_attr("np_random", generator)

    def __getattr__(self, name: str) -> Any:
        if name in OWN_FIELDS or name.startswith("__") or "_shown" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        guard, names = self._guard, self._shown.names
        is_new = not (guard.envs.env or guard.episodes.number or guard.envs.setup.changes)
        if is_new and names is not None and name not in names:  # not worth a server
            raise AttributeError(f"The env has no attribute {name!r}")
        return self._run(self._get(self._PREFIX + name))

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in OWN_FIELDS or type(self) not in (ResilientEnv, _Unwrapped)
        if is_own or name == "np_random":
            super().__setattr__(name, value)
        else:
            self._run(self._set(self._PREFIX + name, value, True))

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
        if self._copies.are_out:
            self._run(self._copies.send_edits())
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
        return name in _OWN_ATTRIBUTES or self._run(self._requests.ask(Call("has_attr", (name,))))

    def get_wrapper_attr(self, name: str) -> Any:
        """The inner env's attribute. An edit of it, or a call, takes effect in the env.

        Raises `InstanceLost` if it meets a fault, and another on the replacement.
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
        raise TypeError(
            "A ResilientEnv cannot be pickled. Pass on a function that builds one, and for its "
            "state use envpool_mgr.save or copy.deepcopy."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> ResilientEnv:
        """The same state, on an instance of its own. It needs `resume=True`."""
        return memo.get(id(self._requests)) or copy_all([self], memo)[0]

    def _lost_periods(self, after: float) -> list[tuple[float, float]]:
        """For a trainer's log, which may ask from another process."""
        return self._launcher.caller.unix_periods(after)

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
        self._reporter.stalls.overdue_seconds = lambda: getattr(guard(), "overdue_seconds", 0.0)
        self._servers = []
        self._frame = self._met = None
        self._was_warned = False
        self._requests = Requests(host, self._guard)
        # The env lives for as long as either face does, this one or `unwrapped`.
        self._finalizer = weakref.finalize(self._requests, self._guard.drop)
        self._copies, self._pid = Copies(self._guard, self._requests), os.getpid()
        vars(self).setdefault("_kind", type(self))
        adapt_what_is_imported()
        _open_guards().add(self._guard)
        after_fork(self, ResilientEnv._leave_to_parent)

    async def _describe(self) -> None:
        await self._guard.describe()
        shown = self._guard.envs.spaces.shown
        assert shown is not None
        self._shown = shown
        self.observation_space, self.action_space, self.metadata, self.render_mode, self.spec = (
            shown[:5]
        )

    async def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        if self._copies.are_out:
            await self._copies.send_edits(of_all=True)
        if seed is not None:
            gym.utils.seeding.np_random(seed)  # which raises as the env would
            self._np_random_seed = seed
            self._copies.reseed(seed)
        step = await self._guard.reset(seed, options)
        if self._met is None:
            adapt_what_is_imported()
            self._catch_up()
        return step

    async def _render(self) -> Any:
        await self._copies.send_edits()
        if self._guard.running is not None or not self._guard.episodes.number:
            try:
                self._frame = await self._requests.ask(Call("render"), repeatable=False)
            except InstanceLost:
                return [] if isinstance(self._frame, list) else self._frame
        return self._frame

    async def _get(self, name: str) -> Any:
        if name in _OWN_ATTRIBUTES:
            return getattr(self, name)
        await self._copies.send_edits()
        return self._hand_out(await self._requests.ask(Call("get_attr", (name,))))

    def _hand_out(self, found: Found) -> Any:
        if found.kind == "function":
            return lambda *args, **kwargs: self._run(self._call(found.name, args, kwargs))
        if found.origin is not None:
            return self._copies.hand_out(found.name, found.value, found.origin)
        return InnerObject(self, found.name) if found.kind == "object" else found.value

    async def _set(self, name: str, value: Any, force: bool) -> bool:
        await self._copies.send_edits()
        if (
            is_set := await self._requests.set_attribute(name, value, force)
        ) and name in _DESCRIBED:
            vars(self)[name] = value
        return is_set

    async def _call(self, name: str, args: Any, kwargs: Any, *, or_get: bool = False) -> Any:
        if name == "render" and not (args or kwargs):
            return await self._render()
        if name not in _OWN_ATTRIBUTES:
            await self._copies.send_edits()
            result = await self._requests.call_method(name, args, kwargs, or_get=or_get)
            return self._hand_out(result) if type(result) is Found else result
        own = getattr(self, name)
        return own if or_get and not callable(own) else own(*args, **kwargs)

    async def _is_wrapped(self, kind: type) -> bool:
        """By name, since to unpickle the class could import a whole trainer there."""
        return bool(
            await self._requests.ask(Call("is_wrapped", (kind.__module__, kind.__qualname__)))
        )

    async def _close(self) -> None:
        while self._servers:
            self._servers.pop().close()
        try:
            await self._guard.close()
        finally:
            self._guard.drop()

    def _save(self) -> bytes:
        """It asks the env nothing, so it works in an outage too."""
        check_can_be_saved(guard := self._guard)
        if self._copies.are_out:
            self._run(self._copies.send_edits(of_all=True))
        uncarried = env.worker.news.get("uncarried", []) if (env := guard.envs.env) else []
        if uncarried and not self._was_warned:
            self._was_warned = True
            self._reporter.warn(f"is saved without {advice_to_carry(self._plan, uncarried)}")
        stored = as_stored(guard.progress()) | {
            "uncarried": uncarried,
            "generator": self._copies.generator.bit_generator.state,
            "seed": self._np_random_seed,
        }
        return pickled("An action, an option or a setting", stored)

    async def _restore(self, progress: Progress, stored: dict[str, Any]) -> Step:
        generator = self._copies.generator
        self._copies, self._frame = Copies(self._guard, self._requests), None
        self._copies.generator, generator.bit_generator.state = generator, stored["generator"]
        self._np_random_seed = stored["seed"]
        step = await bring_to(self._guard, progress, stored["uncarried"])
        if self._met is None and progress.recording is not None:
            self._catch_up()
        return step

    def _catch_up(self) -> None:
        """If the spaces were known without an env, the first one may have news."""
        envs = self._guard.envs
        self._met, shown = envs.spaces.built, envs.spaces.shown
        assert self._met is not None and shown is not None  # noqa: PT018
        news: dict[str, Any] = {
            "metadata": self.metadata | self._met.metadata,
            "render_mode": self._met.render_mode,
        }
        if shown is not self._shown:
            news = dict(zip(_DESCRIBED, shown, strict=False))
        news["spec"] = self.spec or self._met.spec
        for name in news.keys() - {change.key for change in envs.setup.changes}:
            vars(self)[name] = news[name]

    def _run(self, work: Work[T]) -> T:
        return run_all([self._guard], [work])[0]

    def _leave_to_parent(self) -> None:
        """A forked copy gets an env of its own at its next `reset`."""
        if self._pid == os.getpid():  # the other face has seen to it
            return
        self._finalizer.detach()
        inherited.append(self._guard)
        _open_guards().discard(self._guard)
        self._set_up(self._plan, self._launcher, self._has_siblings, parents=self._guard)


OWN_FIELDS = {*ResilientEnv.__annotations__, *_DESCRIBED, *_OWN_METHODS}


def restore_all(envs: Sequence[ResilientEnv], stored: Sequence[dict[str, Any]]) -> list[Step]:
    """Side by side. If one fails, each is left with its earlier settings and no episode."""
    guards = [env._guard for env in envs]
    wanted = list(map(progress_for, guards, stored))
    earlier = [guard.progress()._replace(steps=0, recording=None, cut=None) for guard in guards]
    try:
        return run_all(guards, map(ResilientEnv._restore, envs, wanted, stored))
    except BaseException:
        for guard, progress in zip(guards, earlier, strict=True):
            guard.go_on_from(progress)
        raise


def copy_all(envs: Sequence[ResilientEnv], memo: dict[int, Any]) -> list[ResilientEnv]:
    """As `deepcopy`, side by side. Envs that share their standbys have copies that do."""
    stored, pool = [loads(env._save()) for env in envs], envs[0]._plan.pool
    needed = 2 * sum(each["recording"] is not None for each in stored)
    if pool is not None and (room := pool.max_size * pool.capacity) < needed:
        raise ConfigError(
            f"A copy needs an instance of its own, but pool {pool.name!r} has room for {room} "
            f"envs, not {needed}. Give it more slots, or go back and forth with save and restore."
        )
    twins = [object.__new__(env._kind) for env in envs]
    standbys: dict[Standbys | None, Standbys | None] = {}
    for env, twin in zip(envs, twins, strict=True):
        memo[id(env._requests)], theirs = twin, env._guard.standbys  # for both of its faces
        twin._set_up(env._plan, env._launcher, env._has_siblings, standbys.get(theirs))
        standbys[theirs] = twin._guard.standbys
        twin._guard.envs.spaces, twin._shown = copy.copy(env._guard.envs.spaces), env._shown
        twin._met, twin._was_warned = env._met, True
        names = [name for name in vars(env) if name in _DESCRIBED or name not in OWN_FIELDS]
        vars(twin).update({name: copy.deepcopy(vars(env)[name], memo) for name in names})
    restore_all(twins, stored)
    return twins


class _Unwrapped(ResilientEnv):
    """Another face of the same wrapper, for which names are those of the innermost env."""

    _PREFIX = "unwrapped."

    def __init__(self, wrapper: ResilientEnv) -> None:
        object.__setattr__(self, "__dict__", vars(wrapper))
        after_fork(self, ResilientEnv._leave_to_parent)

    @property
    def unwrapped(self) -> gym.Env[Any, Any]:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return super().__deepcopy__(memo).unwrapped

    def __getattribute__(self, name: str) -> Any:
        if name in ("observation_space", "action_space", "reset", "step"):
            core = (self._guard.envs.spaces.built or self._shown).core
            if core is not None and name.endswith("_space"):
                return getattr(core, name)
            if core is not None and core.wrappers:
                return functools.partial(_refuse_to_pass_by, name, core.wrappers)
        if name == "_np_random":  # `gymnasium.Env` has one of its own
            return self._run(self._get(f"unwrapped.{name}"))
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("metadata", "render_mode"):
            self._run(self._set(f"unwrapped.{name}", value, True))
        if name in ("observation_space", "action_space"):
            raise ConfigError(
                f"The env's {name} cannot be changed from here. Set it in the factory."
            )
        super().__setattr__(name, value)


def _refuse_to_pass_by(name: str, wrappers: list[str], *args: Any, **kwargs: Any) -> NoReturn:
    raise ConfigError(
        f"env.unwrapped.{name}() would pass by {', '.join(wrappers)}, but only the whole env is "
        "guarded. Call it on the wrapper, or have the factory return the unwrapped env."
    )


@functools.cache
def _open_guards() -> weakref.WeakSet[Guard]:
    """At exit their envs finish their files and run their hooks, as a bare env would."""
    guards = weakref.WeakSet[Guard]()

    def leave() -> None:
        envs = [(guard, guard.envs.env) for guard in guards]
        idle = [
            guard for guard, env in envs if env and env.state == "ready" and env.worker.is_isolated
        ]
        with contextlib.suppress(Exception):
            run_all(idle, (guard.close(is_asked=False) for guard in idle))

    atexit.register(leave)
    return guards
