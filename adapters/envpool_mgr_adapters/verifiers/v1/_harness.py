"""A chat loop that runs inside the env's process."""

from __future__ import annotations

import json
from typing import Any

import aiohttp
import pydantic
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import CONTEXT_OVERFLOW_MARKERS

from envpool_mgr_adapters._rollouts.policy import (
    MODEL_TIMEOUT,
    ModelFailed,
    ask_model,
)
from envpool_mgr_adapters.verifiers.v1._rollout import ABORTED, Rollout, RolloutLost, rollout_of


class PooledHarnessConfig(vf.HarnessConfig):
    model_timeout: float = pydantic.Field(MODEL_TIMEOUT, gt=0)
    """Seconds for one answer of the model."""


class PooledHarness(vf.Harness[PooledHarnessConfig]):
    """Lets the model call a `PooledTask`'s tools until it answers without one."""

    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace[Any, Any, Any],
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        rollout = rollout_of(trace)
        messages = self._opening(data)
        request: dict[str, Any] = {"model": ctx.model, "messages": messages}
        if rollout.tools:
            request["tools"] = [
                {
                    "type": "function",
                    "function": {
                        "name": n,
                        "description": t.description,
                        "parameters": t.parameters,
                    },
                }
                for n, t in rollout.tools.items()
            ]
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {secret}"},
            timeout=aiohttp.ClientTimeout(),
        ) as session:
            while message := await self._ask(session, endpoint, request, rollout):
                messages.append({key: value for key, value in message.items() if value is not None})
                if not message.get("tool_calls"):
                    break
                for call in message["tool_calls"]:
                    messages.append(await _answer(rollout, call))
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")

    def _opening(self, data: vf.TaskData) -> list[dict[str, Any]]:
        system, prompt = self.resolve_prompt(data)
        messages = [] if system is None else [{"role": "system", "content": system}]
        if isinstance(prompt, str):
            return [*messages, {"role": "user", "content": prompt}]
        return [*messages, *map(message_to_wire, prompt or [])]

    async def _ask(
        self,
        session: aiohttp.ClientSession,
        endpoint: str,
        request: dict[str, Any],
        rollout: Rollout,
    ) -> dict[str, Any] | None:
        """The model's message, or None if the rollout has reached a limit or a stop."""

        async def attempt() -> Any:
            try:
                async with session.post(f"{endpoint}/chat/completions", json=request) as response:
                    status, text = response.status, await response.text()
            except aiohttp.ClientError as error:  # this is verifiers' own relay
                rollout.hold.lose(why := f"The model did not answer: {error!r}", "model")
                raise RolloutLost(why) from None
            if status == 200:
                return json.loads(text)["choices"][0]
            is_too_long = any(marker in text.casefold() for marker in CONTEXT_OVERFLOW_MARKERS)
            if rollout.trace.stop_condition is not None or (status in (400, 413) and is_too_long):
                return None
            if status < 500 and status != 429:
                raise vf.ProviderError(text, status_code=status)
            raise ModelFailed(f"status {status}: {text[:300]}", is_away=status in (429, 503))

        limits = {"timeout": self.config.model_timeout, "outage_timeout": rollout.outage_timeout}
        try:
            choice = await ask_model(attempt, request["model"], **limits)
        except ModelFailed as failure:
            rollout.hold.lose(why := f"The model failed: {failure}", "model")
            raise RolloutLost(why) from None
        if choice is None:
            return None
        if rollout.was_aborted:  # it is in the trace by now, so it is too late to ask again
            raise RolloutLost(ABORTED)
        message: dict[str, Any] = choice["message"]
        return message


async def _answer(rollout: Rollout, call: dict[str, Any]) -> dict[str, Any]:
    name = call["function"]["name"]
    try:
        arguments = json.loads(call["function"].get("arguments") or "{}")
    except (ValueError, RecursionError) as error:
        text = f"The arguments of {name} are not JSON: {error}."
    else:
        text, _ = await rollout.call_tool(name, arguments)
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": text}
