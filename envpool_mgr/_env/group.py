"""Several guarded envs that step side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium as gym

from envpool_mgr._env.batches import compile_stack
from envpool_mgr._env.env import (
    ResilientEnv,
    begin_step,
    finish_step,
    forget_if_interrupted,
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
        stack: Makes a batch, which the caller owns, of one observation of each env.
    """

    def __init__(
        self, factory: Factory | Sequence[Factory], num_envs: int | None, options: EnvOptions
    ) -> None:
        plans = _plans(factory, num_envs, options)
        self._plan = plans[0]
        self._helpers = Helpers()
        self._is_inline = self._plan.isolation == "none"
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
            self.envs = list(built.values())
            self.close()
            raise
        self.stack = compile_stack(self.envs[0].observation_space)

    def step(self, actions: Iterable[Any], resetting: Sequence[int] = ()) -> list[Step]:
        """Steps every env, other than those at `resetting`, which are reset meanwhile.

        The observations may be read only until that env's next call: `stack` or copy them.
        """
        if not self._is_in_step:
            raise gym.error.ResetNeeded("The last call has raised: reset every env before step().")
        envs, actions = self.envs, list(actions)
        if len(actions) != len(envs):
            raise ConfigError(f"There are {len(envs)} envs, but {len(actions)} actions.")
        self._is_in_step = False
        if self._is_inline:
            steps = self._helpers.run(
                lambda i: self._restart(i) if i in resetting else envs[i].step(actions[i]),
                range(len(envs)),
            )
        else:
            steps = self._step_together(actions, resetting)
        self._is_in_step = True
        return steps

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
        return self._helpers.run(work, list(range(len(self.envs)) if indices is None else indices))

    def status(self) -> PoolStatus:
        """The pool's; or, without one, that of a pool whose slots are the envs' processes."""
        if self._plan.pool is not None:
            return self._plan.pool.status()
        parts, counts, recoveries = list(map(status_of, self.envs)), Counts(), Histogram()
        for part in parts:
            counts.add(part.counts)
            recoveries.add(part.recovery_durations)
        slots = tuple(dataclasses.replace(p.slots[0], slot=i) for i, p in enumerate(parts))
        return dataclasses.replace(
            parts[0], slots=slots, counts=counts, recovery_durations=recoveries
        )

    def close(self) -> None:
        try:
            self.each(lambda index: self.envs[index].close())
        finally:
            self._helpers.close()

    def _step_together(self, actions: list[Any], resetting: Sequence[int]) -> list[Step]:
        envs = self.envs
        stepping = [i for i in range(len(envs)) if i not in resetting] if resetting else None
        begun: list[ResilientEnv] = []
        steps: list[Step] = []
        try:
            for index in range(len(envs)) if stepping is None else stepping:
                begin_step(envs[index], actions[index])
                begun.append(envs[index])
            restarts = self._helpers.run(self._restart, resetting) if resetting else ()
            while begun:
                steps.append(finish_step(begun.pop(0), True))
        except Exception:
            for env in begun:  # so that their envs, which are well, need not be replaced
                _finish_quietly(env)
            raise
        finally:
            if len(steps) + len(resetting) < len(envs):
                for index in range(len(envs)) if stepping is None else stepping:
                    forget_if_interrupted(envs[index])
        for index, restart in zip(resetting, restarts, strict=True) if resetting else ():
            steps.insert(index, restart)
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


def _finish_quietly(env: ResilientEnv) -> None:
    try:
        finish_step(env, True)
    except Exception:
        return  # the first error is the one to raise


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
    if pool is not None and pool.size * pool.capacity < len(plans):
        raise ConfigError(
            f"Pool {pool.name!r} has room for {pool.size * pool.capacity} envs, but num_envs is "
            f"{len(plans)}. Give it that many slots, and a spare."
        )
    return plans
