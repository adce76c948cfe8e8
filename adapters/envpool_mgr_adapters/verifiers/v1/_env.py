"""Gives each episode an instance, and reruns the episodes that an outage has touched."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar

import pydantic
import verifiers.v1 as vf
from verifiers.v1.mcp import SharedToolServer, serve_shared
from verifiers.v1.runtimes import runtime_is_local

from envpool_mgr_adapters._rollouts import LOST_METRIC, Hold, Lost, Service, as_service
from envpool_mgr_adapters._rollouts.functions import wanted_by
from envpool_mgr_adapters._rollouts.policy import OUTAGE_TIMEOUT
from envpool_mgr_adapters.verifiers._functions import Tool, tools_by_name
from envpool_mgr_adapters.verifiers.v1._harness import PooledHarness
from envpool_mgr_adapters.verifiers.v1._rollout import (
    ABORTED,
    STOP_CONDITION,
    Rollout,
    RolloutLost,
    running,
)

logger = logging.getLogger("envpool_mgr.verifiers")

Trace = vf.Trace[Any, Any, Any]
Task = vf.Task[Any, Any, Any]
Episode = vf.Episode[Any, Any, Any]
Watcher = Callable[[Trace], None]

# A tool ends by this share of the harness's `tool_timeout`, after which MCP would send it again.
_TOOL_SHARE = 0.8
_OUTAGE_PAUSE = 5.0


class PooledEnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())
    reruns: int = pydantic.Field(2, ge=0)
    """How often a lost rollout is run again."""
    outage_timeout: float = pydantic.Field(OUTAGE_TIMEOUT, ge=0)
    """How long a rollout waits for a model that is away."""


class PooledEnv(vf.Env[PooledEnvConfig]):
    """One agent on a `PooledTask`. An episode ends with a score it has earned, or with an error."""

    _serving: ClassVar[int] = 0

    async def run(self, task: Task, agents: vf.Agents) -> None:
        feedback = getattr(task, "feedback", None)
        if feedback is None:
            await agents.agent.run(task)
            return
        async with agents.agent.interaction(task) as interaction:
            trace, segment = interaction.trace, await interaction.turn()
            rollout = running[trace.id]
            while not segment.terminated and trace.stop_condition is None:
                arguments = wanted_by(feedback, {"reply": segment.last_reply, "trace": trace})
                try:
                    message = await rollout.hold.call(feedback, arguments, rollout.tool_limit)
                except Lost:
                    return
                if message is None:
                    return
                segment = await interaction.turn(message)

    async def run_episode(
        self,
        task: Task,
        ctx: vf.ModelContext,
        *,
        on_trace: Watcher | None = None,
        on_discard: Watcher | None = None,
    ) -> Episode:
        losses: list[vf.Error] = []
        reruns, patient_until = self.config.reruns, None
        while True:
            service = getattr(task, "service", None)
            async with Hold(service and as_service(service)) as hold:
                episode = await self._attempt(task, ctx, hold, on_trace, on_discard)
            why = hold.loss or _outage_in(episode)
            if why is None:
                break
            losses.append(vf.Error(type=RolloutLost.__name__, message=why))
            if hold.loss is None and _model_status(episode) in (429, 503):
                # Another harness has given up on the model, and can only start again.
                patient_until = patient_until or time.monotonic() + self.config.outage_timeout
                if time.monotonic() < patient_until:
                    reruns += 1
                    await asyncio.sleep(_OUTAGE_PAUSE)
            is_last = not await hold.is_worth_a_rerun() or len(losses) > reruns
            then = "It ends with an error" if is_last else "It is run again"
            logger.warning("A rollout of task %s was lost. %s. Cause: %s", task.data.idx, then, why)
            if is_last:
                _void(episode, why)
                break
            for trace in episode.traces if on_discard else ():
                on_discard(trace)  # type: ignore[misc]
        episode.errors += losses
        for trace in episode.traces:
            trace.record_metric(LOST_METRIC, len(losses))
        return episode

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        PooledEnv._serving += 1
        try:
            async with super().serving():
                yield
        finally:
            PooledEnv._serving -= 1
            if not PooledEnv._serving:
                await Service.close_all()

    @contextlib.asynccontextmanager
    async def shared_tools(self) -> AsyncIterator[dict[str, SharedToolServer]]:
        tools = _tools_of(type(self.taskset).task_type())
        harness = self.config.agent_harnesses()["agent"]
        async with contextlib.AsyncExitStack() as stack:
            toolsets = self.taskset.toolsets(self.taskset.config)
            if tools and not isinstance(vf.load_harness(harness), PooledHarness):
                from envpool_mgr_adapters.verifiers.v1._toolset import relay_to_here

                relay: Any = relay_to_here(tools, harness.tool_timeout)
                toolsets = [*toolsets, await stack.enter_async_context(relay)]
            is_local = runtime_is_local(self.config.agent.runtime)
            yield await stack.enter_async_context(serve_shared(toolsets, is_local))

    async def _attempt(
        self,
        task: Task,
        ctx: vf.ModelContext,
        hold: Hold,
        on_trace: Watcher | None,
        on_discard: Watcher | None,
    ) -> Episode:
        if hold.loss is not None:
            stamp = vf.TraceTask(
                type=type(task).__name__, data=task.data, key=task.key, hash=task.hash
            )
            return vf.Episode(env=vf.EnvInfo(id=self.config.env_id), task=stamp)
        traces: list[Trace] = []

        def begin(trace: Trace) -> None:
            traces.append(trace)
            agent, own = trace.agent.config, task.data.timeout
            tool_limit = _TOOL_SHARE * agent.harness.tool_timeout
            for limit in (
                tool_limit,
                agent.timeout.rollout or own.agent,
                self.config.timeout.episode,
            ):
                hold.finish_within(limit)
            scoring_limit = agent.timeout.scoring or own.scoring
            running[trace.id] = Rollout(
                trace,
                hold,
                _tools_of(type(task)),
                tool_limit,
                scoring_limit,
                self.config.outage_timeout,
                is_training=isinstance(ctx.client, vf.TrainClientConfig),
            )
            if on_trace is not None:
                on_trace(trace)

        def stop() -> None:  # from now on verifiers refuses the harness's calls to the model
            for trace in traces:
                trace.stop(STOP_CONDITION)

        hold.on_loss = stop
        try:
            episode = await super().run_episode(task, ctx, on_trace=begin, on_discard=on_discard)
        finally:
            for trace in traces:
                if running.pop(trace.id).was_aborted:
                    hold.loss = hold.loss or ABORTED
        if traces and not episode.traces:  # the episode's own time-out leaves it out
            episode.traces.append(traces[-1])
        return episode


def _find_tools(kind: type) -> dict[str, Tool]:
    return tools_by_name(getattr(kind, "tools", ()), "trace", getattr(kind, "service", None))


_tools_of: Callable[[type], dict[str, Tool]] = functools.lru_cache(maxsize=64)(_find_tools)


def _outage_in(episode: Episode) -> str | None:
    """A time-out counts: it tells of the servers' speed, and verifiers would score it."""
    if episode.is_timeout:
        return episode.errors[-1].message
    for trace in episode.traces:
        if trace.is_timeout:
            return f"verifiers stopped it with {trace.stop_condition}."
        if not trace.ok and (error := trace.last_error) and error.type == RolloutLost.__name__:
            return error.message
    status = _model_status(episode)
    return f"The model failed with status {status}." if status >= 500 or status == 429 else None


def _model_status(episode: Episode) -> int:
    """Of the request to the model that has ended it, or 0."""
    errors = (trace.last_error for trace in episode.traces if not trace.ok)
    theirs = (error for error in errors if error and error.type == vf.ProviderError.__name__)
    return next((error.status_code or 0 for error in theirs), 0)


def _void(episode: Episode, why: str) -> None:
    episode.ok = False
    for trace in episode.traces:
        trace.rewards = dict.fromkeys(trace.rewards)
        if trace.ok or not trace.errors or trace.errors[-1].type != RolloutLost.__name__:
            trace.record_error(RolloutLost(why))
