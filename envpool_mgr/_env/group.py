"""Several guarded envs that step side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium as gym

from envpool_mgr._env.driver import drive, in_threads
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import Step
from envpool_mgr._env.process.batches import Batcher, batcher_for
from envpool_mgr._env.reporter import merged
from envpool_mgr._env.spec.plan import EnvOptions, EnvPlan
from envpool_mgr._env.spec.recipe import Factory
from envpool_mgr._env.together import advance, recover
from envpool_mgr._errors import ConfigError
from envpool_mgr._observe.status import PoolStatus
from envpool_mgr._options import count
from envpool_mgr._waiting import Work

T = TypeVar("T")

_MAX_ENVS = 4096
_NO_RESETS: Mapping[int, Any] = {}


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
        for env, plan in zip(self.envs, plans, strict=True):
            is_alike = env is not self.envs[0] and plan is self._plan
            env._set_up(plan, len(plans) > 1, self.envs[0]._standbys if is_alike else None)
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
        if not self._is_in_step:
            raise gym.error.ResetNeeded("The last call has raised: reset every env before step().")
        envs, draft = self.envs, self.batcher.begin()
        if len(actions) != len(envs):
            raise ConfigError(f"There are {len(envs)} envs, but {len(actions)} actions.")
        self._is_in_step = False
        resets = dict.fromkeys(resetting, (None, None)) if resetting else _NO_RESETS
        steps = advance(envs, actions, resets, self.batcher.put, draft)
        self._is_in_step = True
        return draft, steps

    def reset(
        self, arguments: Mapping[int, tuple[int | None, dict[str, Any] | None]]
    ) -> list[tuple[Any, dict[str, Any]]]:
        """Resets the envs at those indices, each with its seed and options."""
        stays_in_step = self._is_in_step or len(arguments) == len(self.envs)
        self._is_in_step = False
        steps = self._run(self.envs[index]._reset(*given) for index, given in arguments.items())
        self._catch_up()
        self._is_in_step = stays_in_step
        return [(step[0], step[4]) for step in steps]

    def each(self, work: Callable[[int], T], indices: Iterable[int] | None = None) -> list[T]:
        """Calls `work` with each env's index, side by side, in threads."""
        try:
            return in_threads(work, list(range(len(self.envs)) if indices is None else indices))
        except KeyboardInterrupt:
            self._is_in_step = False
            raise

    def status(self, *, history: bool = False) -> PoolStatus:
        """The pool's; or, without one, that of a pool whose slots are the envs' processes."""
        if self._plan.pool is not None:
            return self._plan.pool.status(history=history)
        return merged([env._reporter.status(history=history) for env in self.envs])

    def close(self) -> None:
        self._run(env._close() for env in self.envs)

    def _run(self, works: Iterable[Work[T]]) -> list[T]:
        try:
            return drive(works)
        except BaseException as error:
            recover(self.envs, error, None)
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
        self.batcher = batcher_for(self._space, len(self.envs))


def _plans(
    factory: Factory | Sequence[Factory], num_envs: int | None, options: EnvOptions
) -> list[EnvPlan]:
    if isinstance(factory, list | tuple):
        if num_envs not in (None, len(factory)) or not factory:
            raise ConfigError(f"num_envs is {num_envs}, but there are {len(factory)} factories.")
        plans = [EnvPlan(each, options) for each in factory]
        for plan in plans[1:]:
            plan.spare_plan = plans[0]
    else:
        number = count("num_envs", num_envs, most=_MAX_ENVS)
        plans = [EnvPlan(factory, options)] * number  # type: ignore[arg-type]
    pool = plans[0].pool
    if pool is not None and pool.size * pool.capacity < len(plans):
        raise ConfigError(
            f"Pool {pool.name!r} has room for {pool.size * pool.capacity} envs, but num_envs is "
            f"{len(plans)}. Give it that many slots, and a spare."
        )
    return plans
