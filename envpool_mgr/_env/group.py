"""Several guarded envs that step side by side."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium as gym

from envpool_mgr._env.calls import Calls, run_all
from envpool_mgr._env.env import ResilientEnv, copy_all
from envpool_mgr._env.faults import Step
from envpool_mgr._env.launcher import Launcher
from envpool_mgr._env.process.batches import Batcher, batcher_for
from envpool_mgr._env.reporter import merged
from envpool_mgr._env.spec.plan import EnvOptions, EnvPlan
from envpool_mgr._env.spec.recipe import Factory
from envpool_mgr._errors import ConfigError, EnvPoolError
from envpool_mgr._observe.status import PoolStatus
from envpool_mgr._options import count
from envpool_mgr._waiting import Work

# The seed and the options of each env that is to be reset, by its index.
Resets = Mapping[int, tuple[int | None, dict[str, Any] | None]]
T = TypeVar("T")

_MAX_ENVS = 4096
_NO_RESETS: Resets = {}


class EnvGroup:
    """What a vector env is built on, whatever its trainer's conventions for batches and resets.

    Attributes:
        envs: The `ResilientEnv`s.
        batcher: Makes batches, which the caller owns, of one observation of each env.
    """

    batcher: Batcher

    def __init__(
        self, factory: Factory | Sequence[Factory], num_envs: int | None, options: EnvOptions
    ) -> None:
        plans = _plans(factory, num_envs, options)
        self._plan = plans[0]
        self._is_in_step = True
        self.envs = [ResilientEnv.__new__(ResilientEnv) for _ in plans]
        launcher, first = Launcher(self._plan), self.envs[0]
        for env, plan in zip(self.envs, plans, strict=True):
            is_alike = env is not first and plan is self._plan
            env._set_up(plan, launcher, len(plans) > 1, first._guard.standbys if is_alike else None)
        self._space: gym.Space[Any] | None = None
        try:
            # The first goes alone: a pool then knows the spaces, and a wrong factory fails once.
            for some in (self.envs[:1], self.envs[1:]):
                self._run(env._describe() for env in some)
            self._check_spaces()
        except BaseException:
            self.close()
            raise

    def step(self, actions: Sequence[Any], resetting: Sequence[int] = ()) -> tuple[Any, list[Step]]:
        """Steps every env, other than those at `resetting`, which are reset meanwhile.

        Returns a draft for `batcher.end`, and the steps. Their own observations may be read only
        until that env's next call.
        """
        envs, batcher = self.envs, self.batcher
        if len(actions) != len(envs):
            raise ConfigError(f"There are {len(envs)} envs, but {len(actions)} actions.")
        resets = dict.fromkeys(resetting, (None, None)) if resetting else _NO_RESETS
        if batcher.frames is None:
            return (draft := batcher.begin()), self._step(actions, resets, True, batcher.put, draft)
        running = {n: env._guard.running for n, env in enumerate(envs) if n not in resets}
        with batcher.frames.written_by({n: env.worker for n, env in running.items() if env}):
            return (draft := batcher.begin()), self._step(actions, resets, True, batcher.put, draft)

    def reset(self, arguments: Resets) -> list[tuple[Any, dict[str, Any]]]:
        """Resets the envs at those indices, each with its seed and options."""
        stays_in_step = self._is_in_step or len(arguments) == len(self.envs)
        self._is_in_step = False
        steps = self._run(self.envs[index]._reset(*given) for index, given in arguments.items())
        self._catch_up()
        self._is_in_step = stays_in_step
        return [(step[0], step[4]) for step in steps]

    def get(self, name: str, indices: Iterable[int] | None = None) -> list[Any]:
        """`get_wrapper_attr` of the envs at those indices, by default all."""
        return self._each(lambda index: self.envs[index]._get(name), indices)

    def set(self, name: str, values: Sequence[Any], indices: Iterable[int] | None = None) -> None:
        """`values` has one for each env of the group."""
        self._each(lambda index: self.envs[index]._set(name, values[index], True), indices)

    def call(
        self,
        name: str,
        args: Any,
        kwargs: Any,
        indices: Iterable[int] | None = None,
        *,
        or_get: bool = False,
    ) -> list[Any]:
        """Calls the attribute inside each env. With `or_get`, one that cannot be called is read."""
        return self._each(lambda n: self.envs[n]._call(name, args, kwargs, or_get=or_get), indices)

    def are_wrapped(self, kind: type, indices: Iterable[int] | None = None) -> list[bool]:
        """Whether each has a wrapper of that class inside its factory."""
        return self._each(lambda index: self.envs[index]._is_wrapped(kind), indices)

    def status(self, *, history: bool = False) -> PoolStatus:
        """The pool's; or, without one, that of a pool whose slots are the envs' processes."""
        if self._plan.pool is not None:
            return self._plan.pool.status(history=history)
        return merged([env._reporter.status(history=history) for env in self.envs])

    def close(self) -> None:
        if self._space is not None and self.batcher.frames is not None:
            self.batcher.frames.close()
        self._run(env._close() for env in self.envs)

    def __deepcopy__(self, memo: dict[int, Any]) -> EnvGroup:
        self._check_at_rest()
        twin = copy.copy(self)
        twin.envs = copy_all(self.envs, memo)
        twin._check_spaces()
        return twin

    def _check_at_rest(self) -> None:
        if not self._is_in_step:
            raise EnvPoolError("Envs cannot be saved in the middle of a call, or after it raised.")

    def _go_on(self) -> None:
        """Once every env has been restored."""
        self._catch_up()
        self._is_in_step = True

    def _run(self, works: Iterable[Work[T]]) -> list[T]:
        return run_all([env._guard for env in self.envs], works)

    def _step(
        self,
        actions: Sequence[Any],
        resets: Resets,
        borrow: bool,
        put: Any = None,
        draft: Any = None,
    ) -> list[Step]:
        if not self._is_in_step:
            raise gym.error.ResetNeeded("The last call has raised: reset every env before step().")
        self._is_in_step = False
        steps = _step_all(self.envs, actions, resets, borrow, put, draft)
        self._is_in_step = True
        return steps

    def _each(self, work: Callable[[int], Work[T]], indices: Iterable[int] | None) -> list[T]:
        chosen = list(range(len(self.envs)) if indices is None else indices)
        try:
            if len({self.envs[index] for index in chosen}) < len(chosen):  # one call at a time
                return [self._run([work(index)])[0] for index in chosen]
            return self._run(map(work, chosen))
        except KeyboardInterrupt:
            self._is_in_step = False
            raise

    def _catch_up(self) -> None:
        if self.envs[0].observation_space is not self._space:
            self._check_spaces()  # what a pool remembered was out of date

    def _check_spaces(self) -> None:
        for name in ("observation_space", "action_space"):
            first, *others = (getattr(env, name) for env in self.envs)
            for index, space in enumerate(others, 1):
                if space != first:
                    raise ConfigError(f"Env {index} has the {name} {space}, but env 0 {first}.")
        self._space = self.envs[0].observation_space
        is_isolated = self._plan.isolation == "process"
        self.batcher = batcher_for(self._space, len(self.envs), shares_frames=is_isolated)


def _step_all(
    envs: Sequence[ResilientEnv],
    actions: Sequence[Any],
    resets: Resets,
    borrow: bool = False,
    put: Callable[[Any, int, Any], None] | None = None,
    draft: Any = None,
) -> list[Step]:
    """Steps every env other than those in `resets`. Only what is not ready at once is submitted.

    With `borrow`, an observation may be read only until that env's next call. With `put`, each
    goes into the draft as it comes.
    """
    calls: Calls[Step] | None = None
    steps: list[Any] = [None] * len(envs)
    stepping = [n for n in range(len(envs)) if n not in resets] if resets else range(len(envs))
    patience = envs[0]._patience
    try:
        for index in stepping:
            if (wrapper := envs[index])._copies.are_out:
                wrapper._run(wrapper._copies.send_edits())
            if (env := wrapper._guard.running) is not None:
                env.begin_step(actions[index])
        for index, arguments in resets.items():
            (calls := calls or _calls(envs)).submit(index, envs[index]._reset(*arguments))
        for index in stepping:
            env = envs[index]._guard.running
            if env is None or (step := env.take_step(patience, borrow)) is None:
                (calls := calls or _calls(envs)).submit(
                    index, envs[index]._guard.finish_step(borrow)
                )
                patience = 0.0
                continue
            steps[index] = step
            if put is not None:
                put(draft, index, step[0])  # while the later ones still run
        for index, step in calls.collect().items() if calls else ():
            steps[index] = step
            if put is not None:
                put(draft, index, step[0])
    except BaseException as error:
        (calls or _calls(envs)).abandon(error)
        raise
    return steps


def _calls(envs: Sequence[ResilientEnv]) -> Calls[Step]:
    return Calls([env._guard for env in envs])


@contextlib.contextmanager
def run_ahead(
    envs: Sequence[ResilientEnv], actions: Sequence[Any], resets: Resets
) -> Iterator[None]:
    """For a trainer that calls its envs in turn: makes its calls beforehand, side by side.

    Inside the block, make each of those calls once. It then gives its result at once.

    Args:
        envs: The envs.
        actions: One for each env. That of an env which is reset is ignored.
        resets: The seed and the options for each env that is to be reset, by its index.
    """
    steps = _step_all(envs, actions, resets)
    names = ["reset" if index in resets else "step" for index in range(len(envs))]
    try:
        for env, name, step in zip(envs, names, steps, strict=True):
            result = (step[0], step[4]) if name == "reset" else step
            vars(env)[name] = lambda *args, _result=result, **kwargs: _result
        yield
    finally:
        for env, name in zip(envs, names, strict=True):
            vars(env).pop(name, None)


def _plans(
    factory: Factory | Sequence[Factory], num_envs: int | None, options: EnvOptions
) -> list[EnvPlan]:
    if isinstance(factory, list | tuple):
        if num_envs not in (None, len(factory)) or not factory:
            raise ConfigError(f"num_envs is {num_envs}, but there are {len(factory)} factories.")
        plans = [EnvPlan(each, options) for each in factory]
    else:
        number = count("num_envs", num_envs, most=_MAX_ENVS)
        plans = [EnvPlan(factory, options)] * number  # type: ignore[arg-type]
    pool = plans[0].pool
    if pool is not None and pool.max_size * pool.capacity < len(plans):
        raise ConfigError(
            f"Pool {pool.name!r} has room for {pool.max_size * pool.capacity} envs, but num_envs "
            f"is {len(plans)}. Give it that many slots, and a spare."
        )
    return plans
