"""The trainer that leaves lost rows out."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from envpool_mgr._for_adapters import needs_extra
from envpool_mgr_adapters._rollouts import LOST_METRIC, Losses, RolloutLost
from envpool_mgr_adapters._rollouts.losses import CAUSES, task_of
from envpool_mgr_adapters.trl._environment import PooledEnvironment
from envpool_mgr_adapters.trl._reward import lost_rows

if TYPE_CHECKING:
    GRPOTrainer = Any
with needs_extra("trl"):
    import torch

    if not TYPE_CHECKING:
        from trl import GRPOTrainer

if not hasattr(GRPOTrainer, "_calculate_rewards"):
    raise ImportError("This TRL scores its rows in a way that envpool-mgr does not know.")


class PooledGRPOTrainer(GRPOTrainer):  # type: ignore[misc]
    """A `GRPOTrainer` in which a lost row has advantage 0, and is out of its group's baseline."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._losses = Losses()
        super().__init__(*args, **kwargs)

    def _calculate_rewards(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL leaves a row out only if every reward function has given it nothing."""
        lost: dict[int, RolloutLost] = {}
        began, token = time.monotonic(), lost_rows.set(lost)
        try:
            rewards = super()._calculate_rewards(inputs, *args, **kwargs)
        finally:
            lost_rows.reset(token)
            for row, env in enumerate(self.environments or ()):
                if isinstance(env, PooledEnvironment):
                    env._end()
                    if env._hold is not None and env._hold.loss is not None:
                        lost[row] = env._hold.loss
        own = torch.zeros(len(inputs), len(CAUSES), device=rewards.device)
        for row, loss in lost.items():
            own[row, CAUSES.index(loss.cause)] = 1
            self._losses.note(task_of(inputs[row].get("prompt")), loss, "is left out")
        by_cause = self.accelerator.gather(own)  # as the rewards were, from all processes
        rewards[is_lost := by_cause.any(dim=1)] = torch.nan
        self._log_metric(LOST_METRIC, is_lost.float().mean().item())
        for cause, share in zip(CAUSES, by_cause.mean(dim=0).tolist(), strict=True):
            self._log_metric(f"{LOST_METRIC}/{cause}", share)
        number, why = int(is_lost.sum()), next(iter(lost.values()), "in another process")
        self._losses.ended(began, scored=len(is_lost) - number, lost=number, why=why)
        return rewards
