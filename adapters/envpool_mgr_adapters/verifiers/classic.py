"""For the classic API of verifiers, up to 0.3.1: `ToolEnv` and `Rubric`."""

from __future__ import annotations

import contextvars
import copy
import inspect
import logging
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from envpool_mgr import Pool
from envpool_mgr._for_adapters import count, describe_error, is_connection_error, seconds
from envpool_mgr_adapters._rollouts import (
    LOST_METRIC,
    DeclaredLoss,
    Hold,
    Lost,
    Service,
    as_service,
    policy,
)
from envpool_mgr_adapters._rollouts.functions import score, wanted_by
from envpool_mgr_adapters.verifiers._versions import require

require("classic")

import pydantic
import verifiers

from envpool_mgr_adapters.verifiers import _functions

__all__ = ["PooledToolEnv", "RolloutLost", "pooled_reward"]

logger = logging.getLogger("envpool_mgr.verifiers")

vf: Any = verifiers  # the types that are checked are those of the newest version
State = dict[str, Any]

_ABORTS = ("abort", "aborted", "error")
_GROUP_ARGUMENTS = {"states", "prompts", "completions", "answers", "tasks", "infos"}
_hold: contextvars.ContextVar[Hold] = contextvars.ContextVar("hold")
_state: contextvars.ContextVar[State] = contextvars.ContextVar("state")


class RolloutLost(vf.InfraError, DeclaredLoss):  # type: ignore[misc]
    """A server, or the time, ran out under the rollout. Its reward means nothing."""


class PooledToolEnv(vf.StatefulToolEnv):  # type: ignore[misc]
    """A `ToolEnv` whose rollouts each keep one instance of a service.

    Args:
        service: The tools' servers.
        tools: Typed functions. One with an argument `server` or `state` is handed those.
        feedback: Answers the model's turns that call no tool. It may take `reply`, `state` and
            `server`, and returns the next user message, or None to end.
        reruns: How often a lost rollout is run again.
        tool_timeout: Seconds for one call of a tool or of `feedback`.
        model_timeout: Seconds for one answer of the model.
        outage_timeout: How long a rollout waits for a model that is away.
        options: Those of `ToolEnv`.
    """

    def __init__(
        self,
        service: Service | Pool,
        *,
        tools: Sequence[Callable[..., Any]] = (),
        feedback: Callable[..., Any] | None = None,
        reruns: int = 2,
        tool_timeout: float = 600.0,
        model_timeout: float = policy.MODEL_TIMEOUT,
        outage_timeout: float = policy.OUTAGE_TIMEOUT,
        **options: Any,
    ) -> None:
        self._service = as_service(service)
        self._feedback = feedback
        self._reruns = count("reruns", reruns, least=0)
        self._tool_timeout = seconds("tool_timeout", tool_timeout)
        self._model_limits = {
            "timeout": seconds("model_timeout", model_timeout),
            "outage_timeout": seconds("outage_timeout", outage_timeout, zero=True),
        }
        self._pooled = _functions.tools_by_name(tools, "state", self._service)
        options["stop_errors"] = [Lost, *(options.get("stop_errors") or ())]
        super().__init__(tools=[tool.face for tool in self._pooled.values()], **options)
        counter = vf.Rubric()
        counter.add_metric(envpool_lost)
        self.add_rubric(counter)

    async def rollout(self, *arguments: Any, **options: Any) -> State:
        losses = 0
        while True:
            async with Hold(self._service) as hold:
                hold.finish_within(getattr(self, "timeout_seconds", None))
                token = _hold.set(hold)
                try:
                    state: State = await super().rollout(*arguments, **options)
                    await hold.check()
                except Lost:
                    pass
                finally:
                    _hold.reset(token)
            why = hold.loss or _outage_in(state)
            state[LOST_METRIC] = losses = losses + (why is not None)
            if why is None:
                return state
            is_last = not await hold.is_worth_a_rerun() or losses > self._reruns
            then = "It ends with an error" if is_last else "It is run again"
            logger.warning("A rollout was lost. %s. Cause: %s", then, why)
            if is_last:
                state["error"] = RolloutLost(why)
                return state

    async def get_model_response(
        self, state: State, prompt: Any, client: Any = None, *arguments: Any, **options: Any
    ) -> Any:
        respond, client = super().get_model_response, _minding_aborts(client or state["client"])

        async def attempt() -> Any:
            try:
                return await respond(state, prompt, client, *arguments, **options)
            except vf.ModelError as error:
                cause, status = error.__cause__, getattr(error.__cause__, "status_code", 0)
                is_away = cause is not None and (is_connection_error(cause) or status in (429, 503))
                if cause and (is_away or status >= 500 or _tells_of_abort(cause)):
                    raise policy.ModelFailed(describe_error(cause), is_away=is_away) from None
                raise

        try:
            return await policy.ask_model(attempt, state["model"], **self._model_limits)
        except policy.ModelFailed as failure:
            _hold.get().lose(why := f"The model failed: {failure}")
            raise RolloutLost(why) from None

    def update_tool_args(self, tool_name: str, tool_args: State, *_: Any, **__: Any) -> State:
        return tool_args

    async def call_tool(self, tool_name: str, tool_args: State, tool_call_id: str, **_: Any) -> Any:
        if tool_name not in self._pooled:
            return await super().call_tool(tool_name, tool_args, tool_call_id)
        tool = self._pooled[tool_name]
        result = await tool.run(_hold.get(), tool_args, _state.get(), self._tool_timeout)
        is_parts = vf.utils.tool_utils.is_valid_tool_content_parts(result)
        content = result if is_parts else str(result)
        return vf.ToolMessage(role="tool", content=content, tool_call_id=tool_call_id)

    async def env_response(self, messages: Any, state: State, **options: Any) -> Any:
        _state.set(state)
        if messages[-1].tool_calls or self._feedback is None:
            return await super().env_response(messages, state, **options)
        available = {"reply": messages[-1].content or "", "state": state}
        arguments = wanted_by(self._feedback, available)
        try:
            text = await _hold.get().call(self._feedback, arguments, self._tool_timeout)
        except Lost as lost:
            raise RolloutLost(str(lost)) from lost.__cause__
        if text is None:
            state["final_env_response"] = []
            return []
        return [vf.UserMessage(content=text)]

    @vf.stop(priority=99)  # type: ignore[untyped-decorator]
    async def is_lost(self, state: State) -> bool:
        return _hold.get().loss is not None

    @vf.stop  # type: ignore[untyped-decorator]
    async def no_tools_called(self, state: State) -> bool:
        return self._feedback is None and await super().no_tools_called(state)

    @vf.teardown  # type: ignore[untyped-decorator]
    async def close_services(self) -> None:
        await Service.close_all()

    async def _run_rollout_state(self, *arguments: Any, **options: Any) -> State:
        state: State = await super()._run_rollout_state(*arguments, **options)
        _leave_out_lost([state])
        return state

    async def _run_group_states(self, *arguments: Any, **options: Any) -> list[State]:
        states: list[State] = await super()._run_group_states(*arguments, **options)
        _leave_out_lost(states)
        return states


def pooled_reward(service: Service | Pool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a reward function, for any `Rubric`, of one that also takes `server`.

    Its requests go to any instance of `service`, and fail over. If it cannot give a score, the
    rollout gets an error, where `Rubric` would give a silent 0.
    """
    pooled = as_service(service)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        is_group = not _GROUP_ARGUMENTS.isdisjoint(inspect.signature(function).parameters)

        async def reward(**available: Any) -> Any:
            states = available["states"] if is_group else [available["state"]]
            try:
                if any(not isinstance(state.get("error"), RolloutLost) for state in states):
                    arguments = wanted_by(function, available)
                    return await score(pooled, function, arguments, None)
            except Exception as error:
                logger.warning("%s gave no score: %s", function.__name__, describe_error(error))
                for state in states:
                    _fail(state, function.__name__, error)
            return [0.0] * len(states) if is_group else 0.0

        needed = "states" if is_group else "state"
        return _functions.disguise(reward, function, hidden={"server"}, needed=needed)

    return decorate


def envpool_lost(state: State) -> float:
    return float(state.get(LOST_METRIC, 0))


def _fail(state: State, name: str, error: Exception) -> None:
    if isinstance(error, Lost):
        state["error"] = RolloutLost(f"{name}: {error}")
        state[LOST_METRIC] = state.get(LOST_METRIC, 0) + 1
    elif state.get("error") is None:
        state["error"] = vf.Error(f"{name}: {describe_error(error)}")
    state["envpool_unscored"] = True


def _outage_in(state: State) -> str | None:
    """A time-out counts: it tells of the servers' speed, and verifiers would score it."""
    if state.get("timed_out"):
        return "verifiers stopped it after timeout_seconds."
    return str(error) if isinstance(error := state.get("error"), RolloutLost) else None


def _tells_of_abort(error: BaseException) -> bool:
    if isinstance(error, pydantic.ValidationError):  # the chat client refuses such a reply
        return any(each["input"] in _ABORTS for each in error.errors())
    return isinstance(error, policy.ModelFailed)


def _minding_aborts(client: Any) -> Any:
    """A copy that sees each finish reason, before verifiers drops those that it does not know."""
    minding = copy.copy(client)

    async def raise_from_native_response(response: Any) -> None:
        choices = getattr(response, "choices", None) or ()
        reasons = [getattr(choice, "finish_reason", None) for choice in choices]
        reasons += [response.get("finish_reason")] if isinstance(response, dict) else []
        if any(reason in _ABORTS for reason in reasons):
            raise policy.ModelFailed("its generation was aborted", is_away=False)
        await client.raise_from_native_response(response)

    minding.raise_from_native_response = raise_from_native_response
    return minding


def _leave_out_lost(states: list[State]) -> None:
    """verifiers scores a rollout with an error too, and lets it shift its group's baseline."""
    lost = [isinstance(s.get("error"), RolloutLost) or "envpool_unscored" in s for s in states]
    if not any(lost):
        return
    earned = [state["reward"] for state, is_lost in zip(states, lost, strict=True) if not is_lost]
    for state, is_lost in zip(states, lost, strict=True):
        reward = 0.0 if is_lost else state["reward"]
        advantage = 0.0 if is_lost else reward - statistics.fmean(earned)
        for scored in (state, *state["trajectory"]):
            scored["reward"], scored["advantage"] = reward, advantage
