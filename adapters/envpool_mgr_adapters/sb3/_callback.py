"""Callbacks that log counts. No run needs them."""

from __future__ import annotations

from stable_baselines3.common import callbacks

from envpool_mgr import FAULT_KEY
from envpool_mgr_adapters.sb3._logging import seconds_lost


class FaultCallback(callbacks.BaseCallback):
    """Logs `envpool/faults`, and `envpool/seconds_lost` even while that is 0.

    Attributes:
        faults: How many steps have met a fault.
    """

    faults = 0

    def _on_step(self) -> bool:
        self.faults += sum(FAULT_KEY in info for info in self.locals["infos"])
        return True

    def _on_rollout_end(self) -> None:
        self.logger.record("envpool/faults", self.faults)
        self.logger.record("envpool/seconds_lost", seconds_lost(self.model))


class EvalCallback(callbacks.EvalCallback):
    """As Stable-Baselines3's, which has these counts and logs them only from its first cut on.

    Attributes:
        cut_episodes: How many episodes faults have cut, in all evaluations.
        failed_episodes: How many of those the same actions have cut again, on a fresh env.
    """

    cut_episodes = failed_episodes = 0
