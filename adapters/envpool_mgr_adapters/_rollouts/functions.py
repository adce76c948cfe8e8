"""Calls the user's tools and reward functions."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from envpool_mgr_adapters._rollouts.hold import Hold, Lost
from envpool_mgr_adapters._rollouts.service import Service

_SCORING_ATTEMPTS = 3


def without_arguments(function: Callable[..., Any], hidden: Collection[str]) -> str:
    """Its docstring, less what that says about those arguments."""
    entry = rf"^([ \t]*)(?::param )?(?:{'|'.join(hidden)})(?: \(.*\))? ?:.*\n?(?:\1[ \t]+.*\n?)*"
    return re.sub(entry, "", inspect.getdoc(function) or "", flags=re.M).strip()


def wanted_by(function: Callable[..., Any], available: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in available.items() if takes_all or name in parameters}


async def score(
    service: Service,
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    limit: float | None,
    *,
    may_abstain: bool = False,
) -> Any:
    """Runs a reward function, again after an outage. Raises `Lost`, or the function's error."""
    attempts = 0
    while True:
        attempts += 1
        try:
            async with Hold(service, for_scoring=True) as hold:
                hold.finish_within(limit)
                result = await hold.call(function, arguments)
                return None if result is None and may_abstain else finite(function, result)
        except Lost:
            if not await hold.is_worth_a_rerun() or attempts == _SCORING_ATTEMPTS:
                raise


def finite(function: Callable[..., Any], result: Any) -> Any:
    """`result`, if it is a score or several."""
    scores = result.values() if isinstance(result, Mapping) else result
    if not all(map(math.isfinite, scores if isinstance(scores, Iterable) else [scores])):
        raise ValueError(f"{function.__name__} returned {result!r}, which is not a score.")
    return result
