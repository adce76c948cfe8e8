"""Stable-Baselines3's evaluation, over episodes that no fault has cut."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, is_vecenv_wrapped

from envpool_mgr import FaultBudgetExceeded
from envpool_mgr_adapters.sb3._vec_env import in_charge_of, is_invented

logger = logging.getLogger("envpool_mgr.evaluation")

# For an env that has no fault budget of its own.
_MOST_CUTS_IN_A_ROW = 50


def evaluate_policy(model: Any, env: gym.Env[Any, Any] | VecEnv, *args: Any, **kwargs: Any) -> Any:
    """As Stable-Baselines3's, but another episode is run for each that a fault cuts.

    It logs how many those were.
    """
    envs, cuts = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env]), list[None]()
    with _whole_episodes(envs, lambda: cuts.append(None)):
        result = evaluation.evaluate_policy(model, envs, *args, **kwargs)
    if cuts:
        logger.warning("Faults cut %d episodes of the evaluation. None was scored.", len(cuts))
    return result


class EvalCallback(callbacks.EvalCallback):
    """As Stable-Baselines3's, but another episode is run for each that a fault cuts.

    Attributes:
        cut_episodes: How many those were, in all evaluations. It is logged as `eval/cut_episodes`.
    """

    cut_episodes = 0

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return super()._on_step()

        def count(more: int = 1) -> None:
            self.cut_episodes += more
            self.logger.record("eval/cut_episodes", self.cut_episodes)

        count(0)
        with _whole_episodes(self.eval_env, count):
            return super()._on_step()


@contextlib.contextmanager
def _whole_episodes(envs: VecEnv, on_cut: Callable[[], None]) -> Iterator[None]:
    """Under a `Monitor`, `evaluate_policy` counts only an end that has `info["episode"]`.

    So `envs` plays a monitor that gives none for a cut. A wrapper would not do, since
    `EvalCallback` demands the same wrappers as the training env has.
    """
    is_monitored = is_vecenv_wrapped(envs, VecMonitor) or envs.env_is_wrapped(Monitor)[0]
    returns, (lengths, cuts_in_a_row) = np.zeros(envs.num_envs), np.zeros((2, envs.num_envs), int)
    own_step = envs.step

    def step(actions: Any) -> Any:
        _, rewards, dones, infos = result = own_step(actions)
        returns[:], lengths[:] = returns + rewards, lengths + 1
        for env in np.flatnonzero(dones):
            if is_invented(infos[env]):
                infos[env].pop("episode", None)
                on_cut()
            elif not is_monitored:
                infos[env]["episode"] = {"r": returns[env], "l": lengths[env]}
            cuts_in_a_row[env] = cuts_in_a_row[env] + 1 if is_invented(infos[env]) else 0
            returns[env] = lengths[env] = 0
        if cuts_in_a_row.max() >= _MOST_CUTS_IN_A_ROW:
            raise FaultBudgetExceeded(f"Faults cut {_MOST_CUTS_IN_A_ROW} episodes in a row.")
        return result

    with in_charge_of(envs):
        vars(envs).update(step=step, env_is_wrapped=lambda *_, **__: [True] * envs.num_envs)
        try:
            yield
        finally:
            del envs.step, envs.env_is_wrapped
