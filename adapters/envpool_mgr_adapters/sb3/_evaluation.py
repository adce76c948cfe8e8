"""Has `evaluate_policy` score only whole episodes, and count those that the policy has crashed."""

from __future__ import annotations

import collections
import contextlib
import importlib
import importlib.util
import inspect
import logging
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy

from envpool_mgr import FAULT_KEY, FaultBudgetExceeded
from envpool_mgr._for_adapters import replaying
from envpool_mgr_adapters._patching import patch_function
from envpool_mgr_adapters.sb3._batch import BETWEEN_EPISODES, BatchVecEnv, is_batch
from envpool_mgr_adapters.sb3._vec_env import guarded_in, is_invented, take_charge

logger = logging.getLogger("envpool_mgr.evaluation")

# For an env that has no fault budget of its own.
_MOST_CUTS_IN_A_ROW = 50


def install() -> None:
    patch_function(evaluate_policy, _evaluate)
    if importlib.util.find_spec("sb3_contrib") is not None:
        masked = importlib.import_module("sb3_contrib.common.maskable.evaluation")
        patch_function(masked.evaluate_policy, _evaluate)


def _evaluate(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(own).bind(*args, **kwargs)
    theirs, envs = call.arguments.get("callback"), call.arguments["env"]
    call.arguments["callback"] = ours = _WholeEpisodes(theirs)
    if is_batch(envs):
        call.arguments["env"] = envs = BatchVecEnv(envs)
    take_charge(envs)
    with contextlib.ExitStack() as stack:
        for env in guarded_in(envs):
            stack.enter_context(replaying(env))
        result = own(*call.args, **call.kwargs)
    if ours.cut:
        logger.warning(
            "Faults cut %d episodes of the evaluation. None was scored. The policy has failed in "
            "%d of them: the same actions met a fault on a fresh env too.",
            ours.cut,
            ours.failed,
        )
    owner = getattr(theirs, "__self__", None)
    if isinstance(owner, EvalCallback) and (ours.cut or hasattr(owner, "cut_episodes")):
        for name, more in (("cut_episodes", ours.cut), ("failed_episodes", ours.failed)):
            setattr(owner, name, total := getattr(owner, name, 0) + more)
            owner.logger.record(f"eval/{name}", total)
    return result


class _WholeEpisodes:
    """The callback of `evaluate_policy`, which gets its locals before it scores an env's step."""

    def __init__(self, theirs: Callable[..., None] | None) -> None:
        self._theirs, self._cuts_in_a_row = theirs, collections.Counter[int]()
        self.cut = self.failed = 0

    def __call__(self, local: dict[str, Any], global_names: dict[str, Any]) -> None:
        index, info = local["i"], local["info"]
        if is_invented(info):
            self._leave_out(local, index)
            return
        if FAULT_KEY in info:  # a penalty has ended it, and a `Monitor` inside the guard is gone
            score, length = local["current_rewards"][index], local["current_lengths"][index]
            info.setdefault("episode", {"r": score, "l": length})
        if local["done"]:
            self._cuts_in_a_row[index] = 0
        if self._theirs is not None:
            self._theirs(local, global_names)

    def _leave_out(self, local: dict[str, Any], index: int) -> None:
        """A recurrent policy has been told already that its next step begins an episode."""
        local["dones"][index] = False
        local["current_rewards"][index] = local["current_lengths"][index] = 0
        if BETWEEN_EPISODES in local["info"]:
            return
        self.cut += 1
        self.failed += bool(local["env"].get_attr("last_fault", index)[0].reproduced)
        self._cuts_in_a_row[index] += 1
        if self._cuts_in_a_row[index] >= _MOST_CUTS_IN_A_ROW:
            raise FaultBudgetExceeded(f"Faults cut {_MOST_CUTS_IN_A_ROW} episodes in a row.")
