"""The `VecMonitor`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env

from envpool_mgr import FAULT_KEY
from envpool_mgr_adapters.sb3._vec_env import is_invented


class VecMonitor(vec_env.VecMonitor):
    """As Stable-Baselines3's, but an episode that a fault has cut is in no info and no file."""

    def step_wait(self) -> Any:
        venv = self.venv
        observations, rewards, dones, infos = venv.step_wait()
        cut = np.array([is_invented(info) for info in infos])
        for info in infos:
            if FAULT_KEY in info:  # the step that a penalty makes has none of the env's keys
                info |= {key: info.get(key) for key in self.info_keywords}
        whole = observations, rewards, dones & ~cut, infos
        self.venv = SimpleNamespace(step_wait=lambda: whole)  # type: ignore[assignment]
        try:
            infos = super().step_wait()[3]
        finally:
            self.venv = venv
        self.episode_returns[cut], self.episode_lengths[cut] = 0, 0
        return observations, rewards, dones, infos
