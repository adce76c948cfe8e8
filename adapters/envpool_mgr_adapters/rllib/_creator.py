"""Builds a guarded env from RLlib's `EnvContext`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from envpool_mgr import ConfigError, ResilientEnv
from envpool_mgr._for_adapters import EnvOptions, Factory
from envpool_mgr.extend import EnvPlan
from envpool_mgr_adapters._env_context import build
from envpool_mgr_adapters.rllib._multi_agent import GuardedMultiAgentEnv

_USUAL_NAMES = ("env_config", "config")


class Creator:
    """The factory gets the context as RLlib would pass it, after the `Endpoint` of any pool."""

    def __init__(self, factory: Factory, options: EnvOptions, *, multi_agent: bool) -> None:
        self._is_id = isinstance(factory, str)
        has_pool = options.get("pool") is not None
        free = _free_parameters(factory, skip=has_pool)
        taker = _taker_among(free)
        self._takes_context = taker is not None
        is_alone = len(free) == 1 and not has_pool
        self._takes_empty = taker is not None and _takes_empty(taker, is_alone=is_alone)
        if taker is not None and callable(factory):
            is_by_place = taker.kind in (taker.POSITIONAL_ONLY, taker.VAR_POSITIONAL)
            factory = functools.partial(build, factory, None if is_by_place else taker.name)
        self.plan = EnvPlan(factory, options, multi_agent=multi_agent)

    def __call__(self, context: Mapping[str, Any]) -> gym.Env[Any, Any]:
        plan, items = self.plan, dict(context)
        if self._is_id:
            plan = plan.with_keywords(items)
        elif self._takes_context and (items or self._takes_empty):
            plan = plan.with_keywords({"context": (items, getattr(context, "__dict__", {}))})
        elif items:
            raise ConfigError(
                f"env_config has {', '.join(map(str, items))}, but the factory has no parameter "
                "to take it. Give it one, as in `lambda env_config: YourEnv(**env_config)`; with a "
                "pool, after the Endpoint."
            )
        return GuardedMultiAgentEnv(plan) if plan.multi_agent else ResilientEnv(plan)


def _free_parameters(factory: Any, skip: bool) -> list[inspect.Parameter]:
    try:
        parameters = list(inspect.signature(factory).parameters.values())[skip:]
    except (TypeError, ValueError):
        return []
    bound = getattr(factory, "keywords", None) or {}
    return [p for p in parameters if p.name not in bound and p.kind != p.VAR_KEYWORD]


def _taker_among(free: list[inspect.Parameter]) -> inspect.Parameter | None:
    """None too if the factory needs more than the context, so that `EnvPlan` refuses it."""
    needed = list(filter(_is_needed, free))
    named = [p for p in free if p.name in _USUAL_NAMES]
    candidates = needed or named or [p for p in free if p.kind != p.KEYWORD_ONLY]
    return candidates[0] if candidates and len(needed) < 2 else None


def _is_needed(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL


def _takes_empty(taker: inspect.Parameter, *, is_alone: bool) -> bool:
    """An empty context still has `worker_index`, but must not replace a default that has a use."""
    is_blank = taker.default is None or (isinstance(taker.default, dict) and not taker.default)
    is_for_config = taker.name in _USUAL_NAMES or (is_alone and taker.name != "render_mode")
    return _is_needed(taker) or (is_blank and is_for_config)
