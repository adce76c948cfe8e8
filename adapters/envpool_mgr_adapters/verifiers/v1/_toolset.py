"""Offers a task's tools over MCP, to any harness.

verifiers runs a toolset in a process of its own. This one only passes each call back to the env's
process, where the rollout's lease is.
"""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
import verifiers.v1 as vf
from aiohttp import web
from mcp import types
from verifiers.v1.mcp.server import STATE_ROUTE_PARAM

from envpool_mgr_adapters._deadlines import ends_within
from envpool_mgr_adapters.verifiers._functions import Tool
from envpool_mgr_adapters.verifiers.v1._rollout import STOP_CONDITION, RolloutLost, running

_MAX_CALL_BYTES = 64 * 2**20


class RelayConfig(vf.SharedToolsetConfig):
    socket: str = ""
    tools: list[types.Tool] = []  # noqa: RUF012
    timeout: float = 600.0


class Routed(vf.State):
    """With a state of its own, a toolset is told which trace is calling."""


class Relay(vf.Toolset[RelayConfig, Routed]):
    TOOL_PREFIX = None

    def register(self, mcp: Any) -> None:
        # `add_tool` takes a function, and this process has only the schemas.
        mcp.list_tools, mcp.call_tool = self._list, self._call

    async def _list(self) -> list[types.Tool]:
        return self.config.tools

    async def _call(self, name: str, arguments: Any, context: Any) -> types.CallToolResult:
        trace = context.request_context.request.query_params.get(STATE_ROUTE_PARAM)
        async with aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(self.config.socket),
            timeout=aiohttp.ClientTimeout(total=self.config.timeout),
        ) as session:
            reply = await session.post("http://env/", json=[trace, name, arguments])
            text, is_error = await reply.json()
        content = types.TextContent(type="text", text=text)
        return types.CallToolResult(content=[content], is_error=is_error)


@contextlib.asynccontextmanager
async def relay_to_here(tools: Mapping[str, Tool], timeout: float) -> AsyncIterator[Relay]:
    """The toolset for verifiers to launch, while this process answers it."""

    async def answer(request: web.Request) -> web.Response:
        trace, name, arguments = await request.json()
        if (rollout := running.get(trace)) is not None:
            began, call = time.time(), asyncio.ensure_future(rollout.call_tool(name, arguments))
            if not await ends_within(call, rollout.tool_limit):  # or MCP would send it again
                why = f"{name} did not return within {rollout.tool_limit:g} s"
                rollout.hold.overran(began, time.time(), why)
                rollout.trace.stop(STOP_CONDITION)
            elif not isinstance(call.exception(), RolloutLost):
                return web.json_response(call.result())
        return web.json_response(["The rollout has ended.", True])  # the model never reads this

    app = web.Application(client_max_size=_MAX_CALL_BYTES)
    app.router.add_post("/", answer)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0)
    await runner.setup()
    with tempfile.TemporaryDirectory(prefix="envpool-mgr-", dir="/tmp") as folder:
        try:
            await web.UnixSite(runner, f"{folder}/tools.sock").start()
            schemas = [
                types.Tool(name=name, description=tool.description, input_schema=tool.parameters)
                for name, tool in tools.items()
            ]
            yield Relay(RelayConfig(socket=f"{folder}/tools.sock", tools=schemas, timeout=timeout))
        finally:
            await runner.cleanup()


if __name__ == "__main__":
    Relay.run()
