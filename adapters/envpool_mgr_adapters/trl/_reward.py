"""Reward functions that score each row on a pool."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from envpool_mgr import Pool
from envpool_mgr_adapters._rollouts import Grader, RolloutLost, Service, loops
from envpool_mgr_adapters._rollouts.functions import wanted_by
from envpool_mgr_adapters._rollouts.losses import check_run, logger

_SINGULAR = {"prompts": "prompt", "completions": "completion", "environments": "environment"}
# While `PooledGRPOTrainer` scores a batch: the rows that its reward functions have lost.
lost_rows: ContextVar[dict[int, RolloutLost]] = ContextVar("lost_rows")


def pooled_reward(
    service: Service | Pool, *, penalty: float = 0.0
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a reward function for TRL of one that scores a single row.

    That may take `server`, `prompt`, `completion`, `completion_ids`, `environment`, and the
    dataset's columns. The rows are scored side by side. On the pool of the tools, each is graded on
    its own instance. An answer that is proved to break its grader gets `penalty`.
    """
    grader = Grader(service, penalty, may_abstain=True)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        has_scored = False

        async def score_row(row: int, batch: dict[str, Any]) -> Any:
            available = {
                _SINGULAR.get(name, name): value[row] if isinstance(value, list) else value
                for name, value in batch.items()
            }
            hold = getattr(available.get("environment"), "_hold", None)
            try:
                if hold is not None:
                    await hold.check()
                return await grader.score(function, wanted_by(function, available), hold)
            except RolloutLost as lost:
                return lost

        async def score_all(batch: dict[str, Any]) -> list[Any]:
            rows = range(len(batch["completions"]))
            return await asyncio.gather(*(score_row(row, batch) for row in rows))

        def reward(**batch: Any) -> list[float | None]:
            nonlocal has_scored
            scores = loops.functions.run(score_all(batch))
            lost = {row: each for row, each in enumerate(scores) if isinstance(each, RolloutLost)}
            has_scored = has_scored or len(lost) < len(scores)
            if not has_scored and all(loss.cause == "refused" for loss in lost.values()):
                check_run(len(scores), len(lost), len(lost), scores[-1])
            if (rows := lost_rows.get(None)) is not None:
                rows.update(lost | rows)
            elif lost:
                logger.warning(
                    "%d rows were lost: %s Use PooledGRPOTrainer: beside another reward function, "
                    "TRL counts a missing reward as 0.",
                    *(len(lost), scores[min(lost)]),
                )
            return [None if row in lost else each for row, each in enumerate(scores)]

        reward.__name__ = reward.__qualname__ = function.__name__
        return reward

    return decorate
