"""The task whose tools and rewards use pooled servers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.state import StateT
from verifiers.v1.task import ConfigT, DataT

from envpool_mgr import Pool
from envpool_mgr_adapters import _rollouts
from envpool_mgr_adapters._rollouts import Grader, Service
from envpool_mgr_adapters._rollouts.functions import wanted_by
from envpool_mgr_adapters.verifiers._functions import disguise
from envpool_mgr_adapters.verifiers.v1._rollout import RolloutLost, rollout_of, running


class PooledTask(vf.Task[DataT, StateT, ConfigT]):
    """A task for `PooledEnv`.

    Attributes:
        service: Each rollout keeps one of its instances.
        tools: Typed functions. One with an argument `server` or `trace` is handed those.
        feedback: Define this method to answer the model's turns that call no tool. It may take
            `reply`, `trace` and `server`, and returns the next user message, or None to end.
    """

    service: Service | Pool | None = None
    tools: Sequence[Callable[..., Any]] = ()
    feedback: Callable[..., Any] | None = None

    async def score(
        self, trace: vf.Trace[Any, Any, Any], runtime: vf.Runtime | None = None
    ) -> None:
        if runtime is not None:  # or a stored trace is being scored again
            try:
                await rollout_of(trace).hold.check()
            except _rollouts.RolloutLost as lost:
                raise RolloutLost(str(lost)) from None
        await super().score(trace, runtime)


def pooled_reward(
    service: Service | Pool, *, weight: float = 1.0, penalty: float = 0.0
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `vf.reward`, for a method that also takes `server`.

    On the pool of the tools, it is graded on the rollout's own instance. An answer that is proved
    to break its grader gets `penalty`. If there is no score, it raises `RolloutLost`.
    """
    grader = Grader(service, penalty)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        async def reward(*owner: Any, **available: Any) -> Any:
            bound = function.__get__(*owner) if owner else function
            arguments, rollout = wanted_by(bound, available), running.get(available["trace"].id)
            try:
                if rollout is None:
                    return await grader.score(bound, arguments)
                if function not in rollout.scores:
                    scoring = grader.score(bound, arguments, rollout.hold)
                    rollout.scores[function] = asyncio.ensure_future(scoring)
                return await asyncio.shield(rollout.scores[function])
            except _rollouts.RolloutLost as lost:
                if rollout is not None:
                    await rollout.hold.notice(lost)
                raise RolloutLost(str(lost)) from lost.__cause__

        return vf.reward(disguise(reward, function, hidden={"server"}, needed="trace"), weight)

    return decorate
