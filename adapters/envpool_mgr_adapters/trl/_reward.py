"""Reward functions that score each row on a pool."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from envpool_mgr import Pool
from envpool_mgr_adapters._rollouts import Lost, Service, as_service, background
from envpool_mgr_adapters._rollouts.functions import score, wanted_by
from envpool_mgr_adapters.trl._losses import note_loss

_SINGULAR = {"prompts": "prompt", "completions": "completion", "environments": "environment"}


def pooled_reward(service: Service | Pool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a reward function for TRL of one that scores a single row.

    That may take `server`, `prompt`, `completion`, `completion_ids`, `environment`, and the
    dataset's columns. The rows are scored side by side, and their requests fail over.
    """
    pooled = as_service(service)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        async def score_row(row: int, batch: dict[str, Any]) -> Any:
            available = {
                _SINGULAR.get(name, name): value[row] if isinstance(value, list) else value
                for name, value in batch.items()
            }
            try:
                return await score(
                    pooled, function, wanted_by(function, available), None, may_abstain=True
                )
            except Lost as lost:
                return lost

        async def score_all(batch: dict[str, Any]) -> list[Any]:
            rows = range(len(batch["completions"]))
            return await asyncio.gather(*(score_row(row, batch) for row in rows))

        def reward(**batch: Any) -> list[float | None]:
            scores = background.run(score_all(batch))
            for row, result in enumerate(scores):
                if isinstance(result, Lost):
                    note_loss(row, f"{function.__name__}: {result}")
                    scores[row] = None
            return scores

        reward.__name__ = reward.__qualname__ = function.__name__
        return reward

    return decorate
