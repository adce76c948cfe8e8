"""A stand-in for the stock harnesses, which install packages. It uses their MCP client."""

import contextlib
import json

import openai
import verifiers.v1 as vf
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

__all__ = ["McpChat"]


class McpChat(vf.Harness[vf.HarnessConfig]):
    SUPPORTS_MCP = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        timeout = self.config.tool_timeout
        specs = {name: {"url": url, "timeout": timeout} for name, url in mcp_urls.items()}
        messages = [{"role": "user", "content": data.prompt}]
        async with contextlib.AsyncExitStack() as stack:
            tools, dispatch, servers = await connect_mcp({"mcpServers": specs}, stack)
            client = openai.AsyncOpenAI(base_url=endpoint, api_key=secret)
            await stack.enter_async_context(client)
            while trace.stop_condition is None:
                try:
                    reply = await client.chat.completions.create(
                        model=ctx.model, messages=messages, tools=tools
                    )
                except openai.APIError as error:
                    return vf.ProgramResult(exit_code=1, stdout="", stderr=str(error))
                message = reply.choices[0].message
                messages.append(message.model_dump(exclude_none=True))
                if not message.tool_calls:
                    break
                [call] = message.tool_calls
                arguments = json.loads(call.function.arguments)
                text = await call_mcp(servers, dispatch, call.function.name, arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
