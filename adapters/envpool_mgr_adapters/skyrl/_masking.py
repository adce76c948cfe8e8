"""Keeps the episodes that were lost out of what SkyRL learns."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from envpool_mgr import ConfigError
from envpool_mgr_adapters._rollouts import LOST_METRIC, Losses


def mask_lost(output: dict[str, Any], input_batch: Mapping[str, Any]) -> dict[str, Any]:
    """Changes a `GeneratorOutput`, and returns it.

    A lost episode gets a loss mask of zeros, and the mean reward of the rest of its group. So its
    advantage is 0, and the group's baseline is that of the others. A group that is lost whole gets
    the mean of the batch, so that the logged average holds.
    """
    metrics, ids = output.get("env_metrics"), output.get("trajectory_ids")
    if metrics is None or not (ids := ids or input_batch.get("trajectory_ids")):
        raise ConfigError(
            "Lost episodes can be masked only if the generator gives env_metrics and gets "
            "trajectory_ids. Set generator.batched=false."
        )
    # With step-wise training an episode has a row for each step, and the last is scored.
    rows = defaultdict[tuple[str, int], list[int]](list)
    for row, each in enumerate(ids):
        rows[each.instance_id, each.repetition_id].append(row)
    lost = {key for key, own in rows.items() if metrics[own[-1]].get(LOST_METRIC)}
    rewards, earned = output["rewards"], defaultdict[str, list[float]](list)
    for key in rows.keys() - lost:
        reward = rewards[rows[key][-1]]
        earned[key[0]].append(sum(reward) if isinstance(reward, list) else reward)
    overall = [reward for group in earned.values() for reward in group] or [0.0]
    for key in lost:
        for row in rows[key]:
            output["loss_masks"][row] = [0] * len(output["loss_masks"][row])
            mean = statistics.fmean(earned[key[0]] or overall) if row == rows[key][-1] else 0.0
            is_by_token = isinstance(rewards[row], list)
            rewards[row] = [*[0.0] * (len(rewards[row]) - 1), mean] if is_by_token else mean
    return output


class MaskLost:
    """A mixin: `class Generator(MaskLost, SkyRLGymGenerator)` applies `mask_lost` to each batch."""

    async def generate(self, input_batch: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        began, losses = time.monotonic(), vars(self).setdefault("_envpool_losses", Losses())
        output = await super().generate(input_batch, *args, **kwargs)  # type: ignore[misc]
        rows = mask_lost(output, input_batch)["env_metrics"]
        lost = sum(bool(metrics.get(LOST_METRIC)) for metrics in rows)
        losses.ended(began, scored=len(rows) - lost, lost=lost, why="see the warnings above.")
        return output
