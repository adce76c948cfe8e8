"""Several guarded envs that step side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium as gym

from envpool_mgr._env.batches import batcher_for
from envpool_mgr._env.env import (
    ResilientEnv,
    abandon_step,
    begin_step,
    cancel,
    finish_step,
    status_of,
)
from envpool_mgr._env.helpers import Helpers
from envpool_mgr._env.inner import Step
from envpool_mgr._env.options import EnvOptions, EnvPlan
from envpool_mgr._env.recipe import Factory
from envpool_mgr._errors import ConfigError
from envpool_mgr._observe.counts import Counts, Histogram
from envpool_mgr._observe.status import PoolStatus
from envpool_mgr._options import count

T = TypeVar("T")

_MAX_ENVS = 4096


class EnvGroup:
    """What a vector env is built on, whatever its trainer's conventions for batches and resets.

    Attributes:
        envs: The `ResilientEnv`s.
        batcher: Makes batches, which the caller owns, of one observation of each env.
    """

    def __init__(
        self, factory: Factory | Sequence[Factory], num_envs: int | None, options: EnvOptions
    ) -> None:
        plans = _plans(factory, num_envs, options)
        self._plan = plans[0]
        self._is_inline = self._plan.isolation == "none"
        # An env in this process may have something that belongs to one thread.
        self._helpers = Helpers(is_pinned=self._is_inline)
        self._is_in_step = True
        built: dict[int, ResilientEnv] = {}

        def build(index: int) -> None:
            built[index] = ResilientEnv(plans[index])

        try:
            build(0)  # alone: a pool then knows the spaces, and a wrong factory fails once
            self._helpers.run(build, range(1, len(plans)))
            self.envs = [built[index] for index in range(len(plans))]
            self._check_spaces()
        except BaseException:
            self.envs = list(built.copy().values())
            self.close()
            raise
        self.batcher = batcher_for(self.envs[0].observation_space, len(self.envs))
        self._numbered = list(enumerate(self.envs))

    def step(self, actions: Sequence[Any], resetting: Sequence[int] = ()) -> tuple[Any, list[Step]]:
        """Steps every env, other than those at `resetting`, which are reset meanwhile.

        Returns a draft for `batcher.end`, and the steps. Their own observations may be read only
        until that env's next call.
        """
        if not self._is_in_step:
            raise gym.error.ResetNeeded("The last call has raised: reset every env before step().")
        envs = self.envs
        if len(actions) != len(envs):
            raise ConfigError(f"There are {len(envs)} envs, but {len(actions)} actions.")
        self._is_in_step = False
        draft = self.batcher.begin()
        if self._is_inline:
            steps = self.each(
                lambda i: self._restart(i) if i in resetting else envs[i].step(actions[i])
            )
            for index, step in enumerate(steps):
                self.batcher.put(draft, index, step[0])
        else:
            steps = self._step_together(actions, resetting, draft)
        self._is_in_step = True
        return draft, steps

    def reset(
        self, arguments: Mapping[int, tuple[int | None, dict[str, Any] | None]]
    ) -> list[tuple[Any, dict[str, Any]]]:
        """Resets the envs at those indices, each with its seed and options."""
        stays_in_step = self._is_in_step or len(arguments) == len(self.envs)
        self._is_in_step = False
        results = self._helpers.run(
            lambda i: self.envs[i].reset(seed=arguments[i][0], options=arguments[i][1]),
            list(arguments),
        )
        self._is_in_step = stays_in_step
        return results

    def each(self, work: Callable[[int], T], indices: Iterable[int] | None = None) -> list[T]:
        """Calls `work` with each env's index, side by side."""
        chosen = list(range(len(self.envs)) if indices is None else indices)
        try:
            return self._helpers.run(work, chosen)
        except BaseException:
            self._is_in_step &= not any(map(self._helpers.is_busy, chosen))  # as after Ctrl-C
            raise

    def status(self, *, history: bool = False) -> PoolStatus:
        """The pool's; or, without one, that of a pool whose slots are the envs' processes."""
        if self._plan.pool is not None:
            return self._plan.pool.status(history=history)
        parts = [status_of(env, history) for env in self.envs]
        counts, recoveries = Counts(), Histogram()
        for part in parts:
            counts.add(part.counts)
            recoveries.add(part.recovery_durations)
        slots = tuple(dataclasses.replace(p.slots[0], slot=i) for i, p in enumerate(parts))
        return dataclasses.replace(
            parts[0],
            slots=slots,
            counts=counts,
            recovery_durations=recoveries,
            calls_in_flight=sum(part.calls_in_flight for part in parts),
            incidents=tuple(sorted((i for p in parts for i in p.incidents), key=lambda i: i.time)),
        )

    def close(self) -> None:
        def close_one(index: int) -> None:
            self.envs[index].close()

        busy = [index for index in range(len(self.envs)) if self._helpers.is_busy(index)]
        for index in busy:  # after Ctrl-C, which must not wait for a reset
            cancel(self.envs[index])
            self._helpers.submit(close_one, index)
        try:
            self.each(close_one, (index for index in range(len(self.envs)) if index not in busy))
        finally:
            self._helpers.close()

    def _step_together(
        self, actions: Sequence[Any], resetting: Sequence[int], draft: Any
    ) -> list[Step]:
        put, stepping = self.batcher.put, self._numbered
        steps: list[Any] = [None] * len(stepping)
        if resetting:
            stepping = [pair for pair in stepping if pair[0] not in resetting]
        try:
            for index, env in stepping:
                begin_step(env, actions[index])
            if resetting:
                for index, step in zip(resetting, self.each(self._restart, resetting), strict=True):
                    steps[index] = step
                    put(draft, index, step[0])
            for index, env in stepping:
                steps[index] = step = finish_step(env, True)
                put(draft, index, step[0])  # while the later ones still run
        except BaseException as error:
            for _, env in stepping:
                abandon_step(env, waits=isinstance(error, Exception))
            raise
        return steps

    def _restart(self, index: int) -> Step:
        observation, info = self.envs[index].reset()
        return observation, 0.0, False, False, info

    def _check_spaces(self) -> None:
        for name in ("observation_space", "action_space"):
            first, *others = (getattr(env, name) for env in self.envs)
            for index, space in enumerate(others, 1):
                if space != first:
                    raise ConfigError(f"Env {index} has the {name} {space}, but env 0 {first}.")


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
