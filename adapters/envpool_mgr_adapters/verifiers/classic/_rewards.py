"""Reward functions on a pool, and lost rollouts kept out of baselines and averages."""

from __future__ import annotations

import importlib
import inspect
import statistics
from collections.abc import Callable
from typing import Any

import verifiers

from envpool_mgr import Pool
from envpool_mgr._for_adapters import describe_error
from envpool_mgr_adapters import _rollouts
from envpool_mgr_adapters._patching import patch_function, patch_method
from envpool_mgr_adapters._rollouts import Grader, Hold, Service
from envpool_mgr_adapters._rollouts.functions import wanted_by
from envpool_mgr_adapters._rollouts.losses import logger, metrics_of
from envpool_mgr_adapters.verifiers._functions import disguise

vf: Any = verifiers  # the types that are checked are those of the newest version
State = dict[str, Any]

# Keys of a state: the losses of its attempts, and the scores that it got on its own instance.
LOSSES, _GRADED = "envpool_losses", "envpool_graded"
_GROUP_ARGUMENTS = {"states", "prompts", "completions", "answers", "tasks", "infos"}


class RolloutLost(vf.InfraError, _rollouts.RolloutLost):  # type: ignore[misc]
    """A server, or the time, ran out under the rollout. Its reward means nothing."""


def pooled_reward(
    service: Service | Pool, *, penalty: float = 0.0
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a reward function, for any `Rubric`, of one that also takes `server`.

    On the pool of the tools, it is graded on the rollout's own instance. An answer that is proved
    to break its grader gets `penalty`. If there is no score, the rollout gets an error, where
    `Rubric` would give a silent 0.
    """
    grader = Grader(service, penalty)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        is_group = not _GROUP_ARGUMENTS.isdisjoint(inspect.signature(function).parameters)

        async def score(available: dict[str, Any], hold: Hold | None = None) -> Any:
            try:
                result = await grader.score(function, wanted_by(function, available), hold)
            except _rollouts.RolloutLost:
                raise
            except Exception as error:
                why = f"{function.__name__} raised {describe_error(error)}"
                raise RolloutLost(why, "no_score") from error
            if is_group and isinstance(result, float):
                raise RolloutLost(
                    f"some answer of its group breaks {function.__name__}", "no_score"
                )
            return result

        async def reward(**available: Any) -> Any:
            states = available["states"] if is_group else [available["state"]]
            if reward in (graded := states[0].get(_GRADED, {})):
                return graded[reward]
            try:
                if not all(map(is_lost, states)):
                    return await score(available)
            except _rollouts.RolloutLost as loss:
                for state in states:
                    state["error"] = RolloutLost(str(loss), loss.cause)
                    state.setdefault(LOSSES, []).append(state["error"])
                logger.warning("%s gave no score: %s", function.__name__, loss)
            return [0.0] * len(states) if is_group else 0.0

        disguise(reward, function, hidden={"server"}, needed="states" if is_group else "state")
        if not is_group:
            vars(reward)["envpool_grading"] = grader, score
        return reward

    return decorate


async def grade_on_instance(rubric: Any, state: State, hold: Hold) -> None:
    """A group is scored when all its rollouts have ended, and they cannot all keep an instance."""
    for part in getattr(rubric, "rubrics", ()):
        await grade_on_instance(part, state, hold)
    for reward in rubric.funcs:
        grading = getattr(reward, "envpool_grading", None)
        if grading is not None and await grading[0].uses_pool_of(hold):
            score = grading[1]
            state.setdefault(_GRADED, {})[reward] = await score(rubric.score_objects(state), hold)


def is_lost(record: State) -> bool:
    """Of a state, or of the output that verifiers has made of one."""
    if isinstance(error := record.get("error"), dict):
        return bool(error.get("error") == RolloutLost.__name__)
    return isinstance(error, _rollouts.RolloutLost)


def leave_out_lost(states: list[State]) -> None:
    """verifiers scores a rollout with an error too, and lets it shift its group's baseline."""
    earned = [state["reward"] for state in states if not is_lost(state)]
    for state in states:
        state.pop(_GRADED, None)
        own = {} if is_lost(state) else state["metrics"]
        state["metrics"] = own | metrics_of(state.pop(LOSSES, ()))
        if len(earned) < len(states):
            reward = 0.0 if is_lost(state) else state["reward"]
            advantage = 0.0 if is_lost(state) else reward - statistics.fmean(earned)
            for scored in (state, *state["trajectory"]):
                scored["reward"], scored["advantage"] = reward, advantage


def _add_unless_lost(add: Callable[..., None], metric: Any, output: State) -> None:
    if not is_lost(output):
        add(metric, output)


def _print_earned(print_rewards: Callable[..., None], results: dict[str, Any]) -> None:
    earned = [output for output in results["outputs"] if not is_lost(output)]
    if lost := len(results["outputs"]) - len(earned):
        print(f"{lost} lost rollouts are left out of these figures.")
        results = {"outputs": earned, "metadata": results["metadata"] | {"rollouts_per_example": 1}}
    if earned:
        print_rewards(results)


# A reward cannot be None, so the averages must be told which to skip.
_metrics = importlib.import_module("verifiers.utils.metric_utils")
patch_method(_metrics.RewardMetric, "add_output", _add_unless_lost)
patch_method(_metrics.PassAtKMetric, "add_output", _add_unless_lost)
patch_function(importlib.import_module("verifiers.utils.eval_utils").print_rewards, _print_earned)
