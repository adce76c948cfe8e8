"""The trainer that leaves lost rows out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from envpool_mgr._for_adapters import needs_extra
from envpool_mgr_adapters._rollouts import LOST_METRIC
from envpool_mgr_adapters.trl._environment import PooledEnvironment
from envpool_mgr_adapters.trl._losses import Streak, lost_rows, note_loss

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
        self._streak = Streak()
        super().__init__(*args, **kwargs)

    def _calculate_rewards(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL leaves a row out only if every reward function has given it nothing."""
        environments, token = self.environments or (), lost_rows.set(rows := set[int]())
        pooled = {
            n: env for n, env in enumerate(environments) if isinstance(env, PooledEnvironment)
        }
        try:
            rewards = super()._calculate_rewards(inputs, *args, **kwargs)
            for row, env in pooled.items():
                if env._loss is not None:
                    note_loss(row, env._loss)
        finally:
            lost_rows.reset(token)
            for env in pooled.values():
                env._end()
        own = torch.tensor(
            [float(row in rows) for row in range(len(inputs))], device=rewards.device
        )
        is_lost = self.accelerator.gather(own).bool()  # as the rewards were, from all processes
        rewards[is_lost] = torch.nan
        self._log_metric(LOST_METRIC, is_lost.float().mean().item())
        self._streak.note(has_lost_all=bool(is_lost.all()))
        return rewards
