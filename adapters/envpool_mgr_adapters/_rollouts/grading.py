"""Runs a reward function, and makes a score, a penalty or a loss of what it meets."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from envpool_mgr import ConfigError, Pool, PoolUnavailable
from envpool_mgr._for_adapters import describe_error, info_of
from envpool_mgr_adapters._rollouts.hold import Grading, Hold
from envpool_mgr_adapters._rollouts.losses import RolloutLost
from envpool_mgr_adapters._rollouts.reruns import Reruns
from envpool_mgr_adapters._rollouts.service import Service, as_service

_RERUNS = 2
_NO_NUMBER = re.compile(rb"\b(null|NaN|Infinity)\b")

Function = Callable[..., Any]


class Grader:
    """What `pooled_reward` is given.

    Args:
        penalty: The reward of an answer that is proved to break its grader.
        may_abstain: A function may return None, unless that is what its server has said.
    """

    def __init__(
        self, service: Service | Pool, penalty: float = 0.0, *, may_abstain: bool = False
    ) -> None:
        if not (isinstance(penalty, int | float) and math.isfinite(penalty)):
            raise ConfigError(f"penalty must be a finite number; got {penalty!r}.")
        self.service, self.penalty = as_service(service), float(penalty)
        self._may_abstain = may_abstain

    async def uses_pool_of(self, hold: Hold | None) -> bool:
        """Whether the rollout has an instance of the grader's pool, and so is graded there."""
        if hold is None or hold.pool is None or not hold.has_instance:
            return False
        with contextlib.suppress(PoolUnavailable):
            ours, theirs = info_of(await self.service.opened()), info_of(hold.pool)
            by_name = ours.name == theirs.name and (ours.follows_name or theirs.follows_name)
            return by_name or ours.address == theirs.address
        return False

    async def score(
        self, function: Function, arguments: Mapping[str, Any], rollout: Hold | None = None
    ) -> Any:
        """Raises `RolloutLost`, or the function's own error."""
        if rollout is not None and await self.uses_pool_of(rollout):
            return await self.score_on(rollout, function, arguments)

        async def attempt(hold: Hold) -> Any:
            try:
                return await self.score_on(hold, function, arguments)
            except Exception as error:  # to leave the hold may yet show that an outage caused it
                return error

        reruns = Reruns(_RERUNS)
        result = await reruns.run(lambda: Hold(self.service, for_grading=True), attempt)
        if reruns.loss is not None:
            raise RolloutLost(f"{function.__name__}: {reruns.loss}", reruns.loss.cause)
        if isinstance(result, Exception):
            raise result
        return result

    async def score_on(
        self,
        hold: Hold,
        function: Function,
        arguments: Mapping[str, Any],
        timeout: float | None = None,
    ) -> Any:
        async with hold.turn_to_grade:  # or one function's evidence would count against another
            hold.grading = grading = Grading(self.service)
            try:
                result = await hold.call(function, arguments, timeout)
            except RolloutLost:
                raise
            except Exception as error:
                await hold.drain()  # its own client may have given up before the proof
                if not grading.is_broken_by_answer:
                    await hold.check()
                    if isinstance(error, TypeError) and _NO_NUMBER.search(grading.last_body):
                        hold.lose(f"its server gave no score: {describe_error(error)}", "no_score")
                        await hold.check(error)
                    raise
            finally:
                hold.grading = None
        if grading.is_broken_by_answer:
            return self.penalty
        abstains = result is None and self._may_abstain and not _NO_NUMBER.search(grading.last_body)
        if not (abstains or _is_score(result)):
            hold.lose(f"it returned {result!r:.200}, which is not a score.", "no_score")
            await hold.check()
        return result


def _is_score(result: Any) -> bool:
    """Several count too."""
    scores = result.values() if isinstance(result, Mapping) else result
    with contextlib.suppress(TypeError):
        return all(map(math.isfinite, scores if isinstance(scores, Iterable) else [scores]))
    return False
