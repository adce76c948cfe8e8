"""The task whose tools and rewards use pooled servers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.state import StateT
from verifiers.v1.task import ConfigT, DataT

from envpool_mgr import Pool
from envpool_mgr_adapters._rollouts import Lost, Service, as_service
from envpool_mgr_adapters._rollouts.functions import finite, score, wanted_by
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
            except Lost as lost:
                raise RolloutLost(str(lost)) from None
        await super().score(trace, runtime)


def pooled_reward(
    service: Service | Pool, *, weight: float = 1.0
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `vf.reward`, for a method that also takes `server`.

    Its requests go to any instance of `service`, and fail over. An outage raises `RolloutLost`.
    """
    pooled = as_service(service)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        async def reward(*owner: Any, **available: Any) -> Any:
            bound = function.__get__(*owner) if owner else function
            arguments = wanted_by(bound, available)
            rollout = running.get(available["trace"].id)
            try:
                if rollout is not None and rollout.hold.service is pooled and pooled.sticky:
                    # It might wait for ever for an instance, while rollouts hold them all.
                    return finite(bound, await rollout.hold.call(bound, arguments, is_scoring=True))
                limit = rollout.scoring_limit if rollout else None
                return await score(pooled, bound, arguments, limit)
            except Lost as lost:
                raise RolloutLost(f"{function.__name__}: {lost}") from lost.__cause__

        return vf.reward(disguise(reward, function, hidden={"server"}, needed="trace"), weight)

    return decorate
