"""A `ToolEnv` that gives each rollout an instance, and reruns those that an outage has touched."""

from __future__ import annotations

import contextvars
import copy
import functools
import importlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import pydantic
from openai.types.chat import ChatCompletion

from envpool_mgr import PoisonInput, Pool
from envpool_mgr._for_adapters import (
    count,
    describe_error,
    is_connection_error,
    require_private,
    seconds,
)
from envpool_mgr_adapters import _rollouts
from envpool_mgr_adapters._rollouts import Hold, Losses, Reruns, Service, as_service, policy
from envpool_mgr_adapters._rollouts.functions import wanted_by
from envpool_mgr_adapters._rollouts.losses import LOST_METRIC, check_run
from envpool_mgr_adapters.verifiers import _functions
from envpool_mgr_adapters.verifiers._endings import ABORTS, with_known_endings
from envpool_mgr_adapters.verifiers.classic._rewards import (
    LOSSES,
    RolloutLost,
    State,
    grade_on_instance,
    is_lost,
    leave_out_lost,
    vf,
)

_hold: contextvars.ContextVar[Hold] = contextvars.ContextVar("hold")
_state: contextvars.ContextVar[State] = contextvars.ContextVar("state")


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
        options["stop_errors"] = [_rollouts.RolloutLost, *(options.get("stop_errors") or ())]
        super().__init__(tools=[tool.face for tool in self._pooled.values()], **options)
        self._losses = Losses()

    async def rollout(self, input: Any, *arguments: Any, **options: Any) -> State:
        play = super().rollout

        async def attempt(hold: Hold) -> State:
            token, began = _hold.set(hold), time.time()
            try:
                state: State = await play(input, *arguments, **options)
            finally:
                _hold.reset(token)
            if state.get("timed_out"):
                why = "verifiers stopped it after timeout_seconds."
                hold.overran(began, began + self.timeout_seconds, why)
            try:
                await hold.check(state["error"] if is_lost(state) else None)
                if self.score_rollouts:
                    await grade_on_instance(self.rubric, state, hold)
            except _rollouts.RolloutLost as loss:
                await hold.notice(loss)
            return state

        reruns = Reruns(self._reruns, functools.partial(self._losses.note, input.get("example_id")))
        state = await reruns.run(lambda: Hold(self._service), attempt)
        state[LOSSES] = reruns.losses
        if reruns.loss is not None:
            state["error"] = RolloutLost(str(reruns.loss), reruns.loss.cause)
        return state

    async def generate(self, *arguments: Any, **options: Any) -> Any:
        results = await super().generate(*arguments, **options)
        if lost := [output for output in results["outputs"] if is_lost(output)]:
            refused = sum(bool(each["metrics"].get(f"{LOST_METRIC}/refused")) for each in lost)
            check_run(len(results["outputs"]), len(lost), refused, lost[-1]["error"])
        return results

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
            _hold.get().lose(why := f"The model failed: {failure}", "model")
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
        except _rollouts.RolloutLost as lost:
            raise RolloutLost(str(lost)) from lost.__cause__
        except PoisonInput:  # the policy's doing, so the rollout ends and is scored
            text = None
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
        began = time.monotonic()
        return self._conclude(began, [await super()._run_rollout_state(*arguments, **options)])[0]

    async def _run_group_states(self, *arguments: Any, **options: Any) -> list[State]:
        began = time.monotonic()
        return self._conclude(began, await super()._run_group_states(*arguments, **options))

    def _conclude(self, began: float, states: list[State]) -> list[State]:
        lost = [state for state in states if is_lost(state)]
        for state in lost:
            if state["error"] in state.get(LOSSES, ()):  # its rubric has lost it, after `rollout`
                self._losses.note(state.get("example_id"), state["error"], "ends with an error")
        leave_out_lost(states)
        why = lost[-1]["error"] if lost else None
        self._losses.ended(began, scored=len(states) - len(lost), lost=len(lost), why=why)
        return states


def _tells_of_abort(error: BaseException) -> bool:
    if isinstance(error, pydantic.ValidationError):  # the chat client refuses such a reply
        return any(each["input"] in ABORTS for each in error.errors())
    return isinstance(error, policy.ModelFailed)


def _minding_aborts(client: Any) -> Any:
    """A copy that sees each finish reason, before verifiers drops those that it does not know."""
    minding = copy.copy(client)

    async def raise_from_native_response(response: Any) -> None:
        choices = getattr(response, "choices", None) or ()
        reasons = [getattr(choice, "finish_reason", None) for choice in choices]
        reasons += [response.get("finish_reason")] if isinstance(response, dict) else []
        if any(reason in ABORTS for reason in reasons):
            raise policy.ModelFailed("its generation was aborted", is_away=False)
        await client.raise_from_native_response(response)

    minding.raise_from_native_response = raise_from_native_response
    return minding


class _Completion(ChatCompletion):
    _endings = pydantic.model_validator(mode="before")(staticmethod(with_known_endings))


_client_utils: Any = importlib.import_module("verifiers.utils.client_utils")
require_private(_client_utils, "ChatCompletion", "verifiers")
_client_utils.ChatCompletion = _Completion
