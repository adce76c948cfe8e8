"""Gives each episode an instance, and reruns the episodes that an outage has touched."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar

import pydantic
import verifiers.v1 as vf
from verifiers.v1.clients import train
from verifiers.v1.dialects.chat import ModdedChatCompletion
from verifiers.v1.mcp import SharedToolServer, serve_shared
from verifiers.v1.runtimes import runtime_is_local

from envpool_mgr import PoisonInput
from envpool_mgr_adapters import _rollouts
from envpool_mgr_adapters._patching import patch_function, patch_method
from envpool_mgr_adapters._rollouts import Hold, Losses, Reruns, Service, as_service
from envpool_mgr_adapters._rollouts.functions import wanted_by
from envpool_mgr_adapters._rollouts.losses import check_run, metrics_of
from envpool_mgr_adapters._rollouts.policy import OUTAGE_TIMEOUT
from envpool_mgr_adapters.verifiers._endings import name_as_stop, with_known_endings
from envpool_mgr_adapters.verifiers._functions import Tool, tools_by_name
from envpool_mgr_adapters.verifiers.v1._harness import PooledHarness
from envpool_mgr_adapters.verifiers.v1._rollout import (
    ABORTED,
    STOP_CONDITION,
    Rollout,
    RolloutLost,
    running,
)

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

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._losses = Losses()
        # How its episodes have ended, by the cause of their loss or None, and the last such loss.
        self._endings = Counter[str | None]()
        self._last_loss: Exception | None = None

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
                except (_rollouts.RolloutLost, PoisonInput):  # the second is then scored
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
        began, service = time.monotonic(), getattr(task, "service", None)
        reruns = Reruns(self.config.reruns, functools.partial(self._losses.note, task.data.idx))
        patient_until: float | None = None
        last: list[Trace] = []

        async def attempt(hold: Hold) -> Episode:
            nonlocal patient_until, last
            for trace in last if on_discard else ():
                on_discard(trace)  # type: ignore[misc]
            episode = await self._attempt(task, ctx, hold, on_trace, on_discard)
            last, status = episode.traces, _model_status(episode)
            if hold.loss is None and (status >= 500 or status == 429):
                hold.lose(f"The model failed with status {status}.", "model")
                # Another harness has given up on a model that is away, and can only start again.
                patient_until = patient_until or time.monotonic() + self.config.outage_timeout
                if status in (429, 503) and time.monotonic() < patient_until:
                    reruns.most += 1
                    await asyncio.sleep(_OUTAGE_PAUSE)
            return episode

        episode = await reruns.run(lambda: Hold(service and as_service(service)), attempt)
        if (loss := reruns.loss) is not None:
            _void(episode, str(loss))
        episode.errors += [vf.Error(type="RolloutLost", message=str(e)) for e in reruns.losses]
        for trace in episode.traces:
            trace.record_metrics(metrics_of(reruns.losses))
        self._endings[loss.cause if loss else None] += 1
        self._last_loss = loss or self._last_loss
        self._losses.ended(began, scored=loss is None, lost=loss is not None, why=loss)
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
        endings, self._endings = self._endings, Counter()
        total = endings.total()
        check_run(total, total - endings[None], endings["refused"], self._last_loss)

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
            running[trace.id] = Rollout(
                trace,
                hold,
                _tools_of(type(task)),
                _TOOL_SHARE * trace.agent.config.harness.tool_timeout,
                self.config.outage_timeout,
                is_training=isinstance(ctx.client, vf.TrainClientConfig),
            )
            if on_trace is not None:
                on_trace(trace)

        def stop() -> None:  # from now on verifiers refuses the harness's calls to the model
            for trace in traces:
                trace.stop(STOP_CONDITION)

        hold.on_loss = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, stop)
        try:
            episode = await super().run_episode(task, ctx, on_trace=begin, on_discard=on_discard)
            if episode.is_timeout and traces:
                hold.overran(traces[0].timing.agent.start, time.time(), episode.errors[-1].message)
            for trace in episode.traces:
                await _examine(running[trace.id], task)
        finally:
            hold.on_loss = lambda: None
            for trace in traces:
                for score in running.pop(trace.id).scores.values():
                    score.cancel()
        if traces and not episode.traces:  # the episode's own time-out leaves it out
            episode.traces.append(traces[-1])
        return episode


def _find_tools(kind: type) -> dict[str, Tool]:
    return tools_by_name(getattr(kind, "tools", ()), "trace", getattr(kind, "service", None))


_tools_of: Callable[[type], dict[str, Tool]] = functools.lru_cache(maxsize=64)(_find_tools)


async def _examine(rollout: Rollout, task: Task) -> None:
    """Finds the losses that verifiers would score, or would take for errors of the task."""
    trace, hold = rollout.trace, rollout.hold
    why = f"verifiers stopped it with {trace.stop_condition}."
    if rollout.was_aborted:
        hold.lose(ABORTED, "model")
    elif not trace.ok and (error := trace.last_error) and error.type == RolloutLost.__name__:
        hold.lose(error.message, "declared")
    elif trace.stop_condition == "agent_timeout":
        hold.overran(trace.timing.agent.start, trace.timing.agent.end, why)
    elif trace.stop_condition == "scoring_timeout" and rollout.scores:
        # To generate it again would let an answer escape that hangs its grader.
        await asyncio.wait(rollout.scores.values())
        with contextlib.suppress(Exception):  # its rewards then stay None
            limit = trace.timing.scoring.end - trace.timing.scoring.start
            await asyncio.wait_for(task.score(trace), limit)
        if None in trace.rewards.values():
            hold.lose(why, "timeout")
    elif trace.is_timeout:
        hold.lose(why, "timeout")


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


def _parse_generation(parse: Callable[..., Any], result: Any, *more: Any, **named: Any) -> Any:
    name_as_stop(result)
    return parse(result, *more, **named)


patch_function(train.response_from_generate, _parse_generation)
patch_method(
    ModdedChatCompletion,
    "model_validate",
    lambda validate, raw, **options: validate(with_known_endings(raw), **options),
)
