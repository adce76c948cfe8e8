"""What a harness, a toolset and a reward function need to know of a running trace."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
import verifiers.v1 as vf

from envpool_mgr import ConfigError
from envpool_mgr_adapters import _rollouts
from envpool_mgr_adapters._rollouts import Hold
from envpool_mgr_adapters.verifiers._functions import Tool

STOP_CONDITION = "envpool_lost"
ABORTED = "The model's generation was aborted."


class RolloutLost(vf.RolloutError, _rollouts.RolloutLost):
    """A server, or the time, ran out under the rollout. It has no reward."""


@dataclass
class Rollout:
    trace: vf.Trace[Any, Any, Any]
    hold: Hold
    tools: Mapping[str, Tool]
    # Seconds that a tool may take.
    tool_limit: float
    outage_timeout: float
    is_training: bool
    # By reward function. They run on if verifiers' scoring times out.
    scores: dict[object, asyncio.Future[Any]] = field(default_factory=dict)

    @property
    def was_aborted(self) -> bool:
        """The training client records an abort as no reason. The other makes it a status 502."""
        answered = (call for call in self.trace.calls if call.node is not None and not call.error)
        return self.is_training and any(call.finish_reason is None for call in answered)

    async def call_tool(self, name: str, arguments: Any) -> tuple[str, bool]:
        """The text for the model, and whether it is an error. Raises `RolloutLost`."""
        if name not in self.tools:
            return f"There is no tool {name!r}. There are: {', '.join(self.tools)}.", True
        try:
            result = await self.tools[name].run(self.hold, arguments, self.trace, self.tool_limit)
        except _rollouts.RolloutLost as lost:
            raise RolloutLost(str(lost)) from lost.__cause__
        except Exception as error:
            return str(error) or type(error).__name__, True
        if not isinstance(result, str):
            result = pydantic_core.to_json(result, fallback=str).decode()
        return result, False


# By the id of their trace, while they run.
running: dict[str, Rollout] = {}


def rollout_of(trace: vf.Trace[Any, Any, Any]) -> Rollout:
    if trace.id not in running:
        raise ConfigError("This needs PooledEnv: add it to the `__all__` of your taskset's module.")
    return running[trace.id]
