"""The wrapper's options, checked."""

from __future__ import annotations

import copy
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import gymnasium as gym

from envpool_mgr._backends.base import FaultRule
from envpool_mgr._backends.fault_rules import as_predicate
from envpool_mgr._backends.probes import accepts
from envpool_mgr._env.deadlines import Learning, Pace
from envpool_mgr._env.digests import Digester, ResumeKey
from envpool_mgr._env.faults import Fault
from envpool_mgr._env.spec.building import Deadlines
from envpool_mgr._env.spec.old_gym import as_metadata, as_space
from envpool_mgr._env.spec.recipe import Check, Description, Factory, Recipe, Tick, checked_factory
from envpool_mgr._errors import ConfigError
from envpool_mgr._observe.log_dir import checked_path
from envpool_mgr._options import DEFAULT_TIMEOUTS, RecycleLimits, count, pool_name, seconds
from envpool_mgr._pool.pool import Pool, info_of

_KEY = "a function of the observation and the info"
_RESUME_SECONDS = 120.0
_CHECK = "a function of the observation, the reward and the info"


class EnvOptions(TypedDict, total=False):
    """The keyword arguments of `ResilientEnv`, which describes them."""

    pool: Pool | None
    step_timeout: float | Literal["auto"] | None
    max_step_timeout: float | None
    reset_timeout: float | Literal["auto"] | None
    acquire_timeout: float | None
    observation_space: gym.Space[Any] | None
    action_space: gym.Space[Any] | None
    fault_on: FaultRule | None
    tick: Tick | None
    check: Check | None
    carry: Sequence[str]
    resume: bool
    resume_key: ResumeKey | None
    resume_timeout: float | None
    penalty: Callable[[Fault], float | None] | None
    isolation: Literal["process", "none"]
    fault_budget: float | None
    fault_window: int
    recycle_episodes: int | None
    recycle_age: float | None
    recycle_memory: int | None
    warm_spares: int
    standby: int
    name: str | None
    log_dir: str | os.PathLike[str] | None


class EnvPlan:
    """A factory and the wrapper's options, checked once. It starts nothing, and can be pickled.

    Pass it to `ResilientEnv` in place of the factory, or with `multi_agent` to `GuardedAgents`.
    Raises `ConfigError` for a wrong option.
    """

    def __init__(self, factory: Factory, options: EnvOptions, *, multi_agent: bool = False) -> None:
        self.multi_agent = multi_agent
        for option in options:
            if option not in EnvOptions.__annotations__:
                raise _unknown(option)
        self.pool = pool = options.get("pool")
        if not isinstance(pool, Pool | None):
            raise ConfigError(f"pool must be a Pool; got {pool!r}.")
        for option in ("name", "log_dir"):
            if pool is not None and options.get(option) is not None:
                raise ConfigError(f"With a pool, set {option} on the pool.")
        self.name = pool.name if pool else pool_name(options.get("name") or "env")
        self.log_dir = checked_path(options.get("log_dir"))

        self.isolation = options.get("isolation", "process")
        if self.isolation not in ("process", "none"):
            raise ConfigError(f"isolation must be 'process' or 'none'; got {self.isolation!r}.")
        self._set_timeouts(options)
        self.import_timeout = max(self.reset_timeout, DEFAULT_TIMEOUTS["startup_timeout"])
        self.close_timeout = min(max(self.step_timeout, 2.0), 10.0)
        # How long a step is waited for on the spot, before the driver takes over.
        self.patience = min(self.step_timeout, 0.01)
        self.deadlines = Deadlines(self.step_timeout, self.reset_timeout)

        self.resume = options.get("resume", False)
        if not isinstance(self.resume, bool):
            raise ConfigError(f"resume must be True or False; got {self.resume!r}.")
        key = _function_of("resume_key", options.get("resume_key"), _KEY, arguments=2)
        self.digester = Digester(key, is_multi_agent=multi_agent) if self.resume else None
        self.penalty = _function_of("penalty", options.get("penalty"), "a function of the Fault")
        self.fault_budget = _share("fault_budget", options.get("fault_budget", 0.95))
        # An episode that is cut after so many steps counts as whole, since some tasks never end.
        self.enough_steps = math.inf if "fault_budget" in options else 1000
        window = options.get("fault_window", 20 if "fault_budget" in options else 50)
        self.fault_window = count("fault_window", window, most=10**6)
        self.recycle = RecycleLimits.checked(
            options.get("recycle_episodes"),
            options.get("recycle_age"),
            options.get("recycle_memory"),
        )
        self.warm_spares = count("warm_spares", options.get("warm_spares", 1), least=0, most=64)
        self.standby = count("standby", options.get("standby", 0), least=0, most=256)
        if self.recycle.memory and self.isolation == "none":
            raise ConfigError("recycle_memory needs isolation='process'.")

        self._spaces = {
            option: _space(option, options.get(option))
            for option in ("observation_space", "action_space")
        }
        self.known = self._describe_given(gym.Env if multi_agent else factory)
        self.carry = _names("carry", options.get("carry", ()))
        tick = options.get("tick")
        self.tick_key = tick if isinstance(tick, str) else None
        if not isinstance(tick, str):
            _function_of("tick", tick, "an info key, or a function of the info")
        as_predicate(options.get("fault_on"))
        self.recipe = Recipe.make(
            is_pickled=self.isolation == "process",
            factory=checked_factory(factory, pooled=pool is not None),
            fault_on=options.get("fault_on"),
            tick=tick,
            check=_function_of("check", options.get("check"), _CHECK, arguments=3),
            carry=self.carry,
            multi_agent=multi_agent,
            resume=self.resume,
        )

    def with_keywords(self, keywords: dict[str, Any]) -> EnvPlan:
        """A copy whose factory is called with these too."""
        plan = copy.copy(self)
        plan.recipe = self.recipe.with_keywords(keywords)
        return plan

    @property
    def observation_space(self) -> gym.Space[Any] | None:
        """The space that the user gave, if any."""
        return self._spaces["observation_space"]

    def overlay(self, description: Description) -> Description:
        """A copy of `description` for one wrapper to own, with the spaces that the user gave."""
        given: dict[str, Any] = {k: v for k, v in self._spaces.items() if v is not None}
        return copy.deepcopy(description._replace(**given))

    def _set_timeouts(self, options: Mapping[str, Any]) -> None:
        """Where a deadline is learned, its attribute is the most that it can be."""
        given = {option: value for option, value in options.items() if value is not None}
        learns_steps = _is_auto(given.get("step_timeout"))
        learns_resets = _is_auto(given.get("reset_timeout", "auto" * learns_steps))
        if "max_step_timeout" in given and not learns_steps:
            raise ConfigError('max_step_timeout needs step_timeout="auto".')
        defaults = {**(info_of(self.pool).timeouts if self.pool else DEFAULT_TIMEOUTS)}
        defaults |= {
            "max_step_timeout": defaults["step_timeout"],
            "resume_timeout": _RESUME_SECONDS,
        }
        if learns_resets:
            given.pop("reset_timeout", None)
        of_steps = "max_step_timeout" if learns_steps else "step_timeout"
        self.step_timeout, self.reset_timeout, self.acquire_timeout, self.resume_timeout = (
            seconds(option, given.get(option, defaults[option]))
            for option in (of_steps, "reset_timeout", "acquire_timeout", "resume_timeout")
        )
        is_fixed = "step_timeout" in given
        steps: Learning = "always" if learns_steps else "never" if is_fixed else "after a hang"
        resets: Learning = (
            "always" if learns_resets else "never" if "reset_timeout" in given else steps
        )
        if self.isolation == "none":
            steps = resets = "never"
        kinds = ("build", "first reset", "reset")
        self.paces = {kind: Pace(kind, self.reset_timeout, resets) for kind in kinds}
        self.paces["step"] = Pace("step", self.step_timeout, steps)

    def _describe_given(self, factory: Factory) -> Description | None:
        """A class's own spaces are not believed, since its constructor may set others."""
        owner, (seen, acted) = (
            factory if isinstance(factory, type) else gym.Env,
            self._spaces.values(),
        )
        if seen is None or acted is None:
            return None
        metadata, mode = getattr(owner, "metadata", None), getattr(owner, "render_mode", None)
        return Description(
            seen, acted, as_metadata(metadata), mode if isinstance(mode, str) else None
        )


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _unknown(option: str) -> TypeError:
    import difflib

    near = difflib.get_close_matches(option, EnvOptions.__annotations__, n=1)
    hint = f"Did you mean {near[0]}?" if near else "Give the env's own arguments in its factory."
    return TypeError(f"There is no option {option!r}. {hint}")


def _space(option: str, value: object) -> gym.Space[Any] | None:
    space = as_space(value)
    if space is None and value is not None:
        raise ConfigError(f"{option} must be a gymnasium.Space; got {value!r}.")
    return space


def _function_of(
    option: str, value: Any, wanted: str, *, arguments: int = 1
) -> Callable[..., Any] | None:
    if value is not None and not (callable(value) and accepts(value, arguments)):
        raise ConfigError(f"{option} must be {wanted}; got {value!r}.")
    checked: Callable[..., Any] | None = value
    return checked


def _names(option: str, value: object) -> list[str]:
    if not (isinstance(value, list | tuple | set) and all(isinstance(n, str) for n in value)):
        raise ConfigError(f"{option} must be a list of attribute names; got {value!r}.")
    return list(value)


def _share(option: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) <= 1:
        return float(value)
    raise ConfigError(f"{option} must be a share from 0 to 1, or None; got {value!r}.")
