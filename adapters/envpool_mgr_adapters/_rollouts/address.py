"""`server.url`: a port on loopback whose requests become those of one rollout."""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from envpool_mgr import ConfigError, EnvPoolError, PoisonInput, Reply
from envpool_mgr._for_adapters import close_in_forks
from envpool_mgr_adapters._rollouts import loops

_MOST_BODY_BYTES = 256 * 2**20
_OF_ONE_CONNECTION = (
    *("Connection", "Content-Length", "Expect", "Host", "Keep-Alive", "Proxy-Authorization"),
    *("Proxy-Connection", "TE", "Trailer", "Transfer-Encoding", "Upgrade"),
)

Send = Callable[[str, str, dict[str, Any]], Awaitable[Reply]]


class Address:
    """It listens as soon as it is made, in any thread.

    Args:
        send: Takes a method, a path and the options of a request, on the loop of requests.
        is_instance: Whether a host and port are those of an instance of the pool.
    """

    def __init__(self, send: Send, is_instance: Callable[[str], Awaitable[bool]]) -> None:
        self._send, self._is_instance = send, is_instance
        listener = close_in_forks(socket.create_server(("127.0.0.1", 0)))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._started = loops.requests.submit(self._start(listener))

    async def close(self) -> None:
        await (await asyncio.wrap_future(self._started)).cleanup()

    async def _start(self, listener: socket.socket) -> web.ServerRunner:
        options: Any = {"handler_cancellation": True, "access_log": None, "auto_decompress": False}
        runner = web.ServerRunner(web.Server(self._answer, **options), shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        return runner

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        headers = request.headers.copy()
        if "Upgrade" in headers and "websocket" in headers["Upgrade"].lower():
            return _error(501, "server.url takes no WebSocket. Use server.endpoint.")
        if request.method == "GET" and "Mcp-Session-Id" in headers:
            # MCP's stream of notifications never ends. This status tells a client to do without.
            return _error(405, "server.url has no stream of notifications.")
        if headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # or aiohttp takes that for the start of the reply
        body = bytearray()
        while not request.content.at_eof():
            body += await request.content.readany()
            if len(body) > _MOST_BODY_BYTES:
                return _error(413, f"The request is larger than {_MOST_BODY_BYTES} bytes.")
        for name in (*_OF_ONE_CONNECTION, "Accept-Encoding"):
            headers.popall(name, None)
        options: dict[str, Any] = {"data": bytes(body) or None, "headers": headers}
        if request.method in ("GET", "HEAD"):
            options["idempotent"] = True
        try:
            reply = await self._send(request.method, request.rel_url.raw_path_qs, options)
        except EnvPoolError as error:
            # Clients send a request again after a 5xx, which would help with neither of these.
            is_final = isinstance(error, PoisonInput | ConfigError)
            return _error(400 if is_final else 502, str(error).partition("\n")[0])
        return await self._relayed(reply, request)

    async def _relayed(self, reply: Reply, request: web.BaseRequest) -> web.Response:
        response = web.Response(status=reply.status, headers=reply.headers, body=reply.body)
        for name in (*_OF_ONE_CONNECTION, "Content-Encoding"):  # the body has been unpacked
            response.headers.popall(name, None)
        if request.method == "HEAD" and "Content-Length" in reply.headers:
            response.headers["Content-Length"] = reply.headers["Content-Length"]
        # A redirect to the instance's own address would lead the client past us.
        place = re.fullmatch(r"https?://([^/?#]+)(.*)", reply.headers.get("Location", ""))
        if place and await self._is_instance(place[1]):
            response.headers["Location"] = self.url + place[2]
        return response


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)
