"""One stable address in front of a pool of HTTP services."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from aiohttp import web
from multidict import CIMultiDict

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.listening import CHALLENGE, is_authorized, required_token
from envpool_mgr._errors import ConfigError, InstanceLost, PoisonInput, PoolUnavailable
from envpool_mgr._forks import private
from envpool_mgr._loop_thread import LoopThread
from envpool_mgr._options import count
from envpool_mgr._pool.pool import Pool
from envpool_mgr._pool.senders import sender_at
from envpool_mgr._services import routes
from envpool_mgr._services.broadcasts import CannotBroadcast, route_pattern
from envpool_mgr._services.calls import Call, Reply
from envpool_mgr._services.model_servers import ModelServers
from envpool_mgr._services.room import FREE_BYTES, Room, Share
from envpool_mgr._services.service_pool import ServicePool, StreamedReply

_HOP_BY_HOP = frozenset(
    {
        *("connection", "content-length", "expect", "host", "keep-alive", "proxy-authenticate"),
        *(
            "proxy-authorization",
            "proxy-connection",
            "te",
            "trailer",
            "transfer-encoding",
            "upgrade",
        ),
    }
)
# The status, and OpenAI's type and code.
_ERRORS: dict[type[Exception], tuple[int, str, str]] = {
    PoolUnavailable: (503, "server_error", "pool_unavailable"),
    InstanceLost: (502, "server_error", "instance_lost"),
    ConfigError: (502, "server_error", "reply_too_large"),
    CannotBroadcast: (400, "invalid_request_error", "cannot_broadcast"),
    PoisonInput: (400, "invalid_request_error", "poison_input"),
}

logger = logging.getLogger("envpool_mgr.gateway")


class _WithoutRequestBytes(logging.Filter):
    """aiohttp's report of a malformed request quotes its line, which may hold a key."""

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        if type(error).__module__.startswith("aiohttp.http_exceptions"):
            record.exc_info = None
        return True


logger.addFilter(_WithoutRequestBytes())


class _Verbatim(ServicePool):
    _verbatim = True


class Gateway:
    """A reverse proxy over a pool, for clients that take one `base_url`.

    `with` runs it in a thread of its own, and `async with` on your loop. `url` is its address.

    A request's method, path, query, body and end-to-end headers pass as they came, and reach only
    the pool's instances. A path in a replica's URL, such as `/v1`, is not added, so put it in the
    client's `base_url`. A stream that is cut or aborted ends without its last chunk, which clients
    report as an error. When a client leaves, its request is cancelled upstream. A request takes up
    to three file descriptors: the command raises its limit, and in Python that is up to you.

    Before model servers, `/metrics` shows all replicas, each with its slot in the label `engine`.
    Probes and updates use the API key that clients send, or `VLLM_API_KEY` or `LLAMA_API_KEY`.

    These updates go to every replica, with or without `/v1`: `/update_weights`,
    `/update_weights_from_disk`, `/collective_rpc`, `/load_lora_adapter`, `/unload_lora_adapter`,
    `/lora-adapters`, `/pause`, `/resume`, `/pause_generation`, `/continue_generation`, `/sleep`,
    `/wake_up`, `/release_memory_occupation`, `/resume_memory_occupation`, `/flush_cache`,
    `/reset_prefix_cache`, `/abort_request`, `/abort_requests`, and their like. It refuses transfers
    such as `/init_broadcaster`, `/start_weight_update` and `/update_weights_from_tensor`.

    A replica that fails an update, or is over 5 s later than the first, is out until it has caught
    up. If the folder of the last update has gone, it waits for the next update. If all replicas
    refuse an update, you get their reply, and nothing changes. The gateway answers an update itself
    after 20 s for an adapter or a cache, 240 s for a pause, and 600 s for weights. A generation
    that the trainer's pause or abort has ended is no fault. A pause excuses an hour at most.

    Its own errors have OpenAI's shape, with this status and `error.code`:

    - 503 `pool_unavailable`: no replica took the request within `acquire_timeout`.
    - 502 `instance_lost`: it may have run, and was not safe to repeat or had used its attempts.
    - 502 `reply_too_large`: a reply that is no stream had more than `max_reply_bytes`.
    - 400 `cannot_broadcast`: the route is unknown, or the update cannot be copied to every replica.
      An update is also refused if it has over 16 MiB or 200 levels of JSON, if 64 updates are
      waiting, or if the record has 1,000 updates or 64 MiB.
    - 400 `poison_input`: it has brought down three replicas.
    - 400 `not_a_path`: it has no path.
    - 401 `invalid_api_key`: the token is wrong.
    - 413 `request_too_large`: it had more than `max_body_bytes`.

    Args:
        pool: A `Pool`, or a handle to one. Set its `capacity`.
        port: 0 picks a free one.
        host: Beyond loopback it needs a `token`.
        token: What clients must send as their API key. By default, `ENVPOOL_MGR_TOKEN`.
        idempotent: Further routes that are safe to repeat, with `*` as a wildcard. GET, HEAD and
            the routes on which model servers generate or compute always are.
        pin_header: Requests with the same value go to the same instance while it lives.
        max_body_bytes: A larger request gets 413.
        max_held_bytes: The most that it holds of requests and of replies, half for each.
        whole_streams: Passes a stream on only at its end, so that it fails over until then.
        timeout: Seconds for a reply, or between two parts of a stream.
        options: The other options of `ServicePool`, such as `fault_on` and `broadcast`.
    """

    url: str

    def __init__(
        self,
        pool: Pool,
        *,
        port: int = 0,
        host: str = "127.0.0.1",
        token: str | None = None,
        idempotent: Sequence[str] = (),
        pin_header: str = "X-Session-ID",
        max_body_bytes: int = 128 * 2**20,
        max_held_bytes: int = 512 * 2**20,
        whole_streams: bool = False,
        timeout: float = 600.0,
        **options: Any,
    ) -> None:
        self._address = (host, count("port", port, least=0, most=65535))
        self._token = required_token(host, token)
        self._safe_routes = route_pattern("idempotent", idempotent)
        self._reads_every_reply = bool(options.get("fault_on"))
        self._may_stream = not whole_streams
        self._half_of_room = count("max_held_bytes", max_held_bytes) // 2
        self._pin_header = pin_header
        self._max_body_bytes = count("max_body_bytes", max_body_bytes)
        self._timeout = timeout
        self._services = _Verbatim(pool, timeout=timeout, **options)

    async def __aenter__(self) -> Gateway:
        host, port = self._address
        patience = self._services._limits.acquire_timeout
        self._requests, self._replies = (Room(self._half_of_room, patience) for _ in range(2))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            sock = private(socket.create_server(self._address, family=family))
        except OSError as error:
            raise ConfigError(f"Cannot listen on {host}, port {port}: {error}.") from None
        self._models = ModelServers(self._services, self._token)
        server = web.Server(
            self._handle,
            handler_cancellation=True,  # a client that leaves cancels its request upstream
            access_log=None,
            auto_decompress=False,
            logger=logger,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=1.0)
        await self._runner.setup()
        await web.SockSite(self._runner, sock, backlog=4096).start()
        self.url = Endpoint(host, sock.getsockname()[1]).url
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await self._runner.cleanup()
            await self._models.close()
        finally:
            await self._services.close()

    def __enter__(self) -> Gateway:
        self._thread = LoopThread()
        try:
            return self._thread.run(self.__aenter__())
        except BaseException:
            self._thread.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        try:
            self._thread.run(self.__aexit__())
        finally:
            self._thread.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not is_authorized(request.headers.get("Authorization"), self._token):
            return _error(401, "invalid_request_error", "invalid_api_key", "The token is wrong.")
        # Only the path and query are used, also of a request that names a whole URL.
        target = request.raw_path if request.raw_path[:1] == "/" else request.rel_url.raw_path_qs
        if request.method == "CONNECT" or not target.startswith("/"):
            return _error(400, "invalid_request_error", "not_a_path", "This is no forward proxy.")
        try:
            with Share(self._requests) as asked, Share(self._replies) as answered:
                if (body := await self._read(request, asked)) is None:
                    message = (
                        f"The request is larger than the limit of {self._max_body_bytes} bytes."
                    )
                    return _error(413, "invalid_request_error", "request_too_large", message)
                call = self._call(request, target, body)
                if routes.may_change_the_model(call):
                    ends = (request.get_extra_info(end, ()) for end in ("peername", "sockname"))
                    call.sender = await asyncio.to_thread(sender_at, *ends)
                if (own := await self._place(call, request.path)) is not None:
                    return web.Response(status=own.status, headers=own.headers, body=own.body)
                async with self._services._reply_to(call, self._may_stream, answered) as reply:
                    return await _relay(request, reply, self._timeout, (asked, answered))
        except (PoolUnavailable, InstanceLost, ConfigError, PoisonInput) as error:
            # Further lines name our processes and quote the servers' logs.
            message = str(error).partition("\n")[0]
            if not isinstance(error, CannotBroadcast):
                return _error(*_ERRORS[type(error)], message)
            logger.error("Refused: %s", message)  # some trainers swallow the reply
            self._models.note_refusal(target)
            refusal = _error(*_ERRORS[CannotBroadcast], message)
            # Clients put this text into their exceptions, and leave the body out.
            refusal.set_status(400, re.sub(r"[^ -~]", "?", message)[:500])
            return refusal

    def _call(self, request: web.BaseRequest, target: str, body: bytes) -> Call:
        headers = _end_to_end(request.headers)
        pin = request.headers.get(self._pin_header)
        call = Call(request.method, target, data=body or None, headers=headers, pin=pin)
        if self._reads_every_reply or routes.generates(call):
            headers.popall("Accept-Encoding", None)  # or an abort could hide in a packed reply
        return call

    async def _place(self, call: Call, path: str) -> Reply | None:
        """Decides whether the call may be repeated. Returns a reply if the gateway has its own."""
        self._models.learn_key(call)
        is_named = self._safe_routes.match(path.rstrip("/")) is not None
        is_safe = await self._models.is_safe_to_repeat(call, is_named=is_named)
        call.idempotent = is_safe or call.method in ("GET", "HEAD")
        return await self._models.own_reply(call)

    async def _read(self, request: web.BaseRequest, share: Share) -> bytes | None:
        body = bytearray()
        while (size := max(request.content_length or 0, len(body))) <= self._max_body_bytes:
            await share.grow_to(size)
            if request.content.at_eof():
                return bytes(body)
            if not body and request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0  # or aiohttp takes that for the start of the reply
            with share.awaiting_client(lambda: _reset(request)):
                body += await request.content.readany()
        return None


async def _relay(
    request: web.BaseRequest, reply: StreamedReply, timeout: float, shares: Sequence[Share]
) -> web.StreamResponse:
    headers = _end_to_end(reply.headers)
    if not reply.is_stream:
        if request.method == "HEAD" and "Content-Length" in reply.headers:
            headers["Content-Length"] = reply.headers["Content-Length"]
        if len(reply._first) <= FREE_BYTES:
            return web.Response(status=reply.status, headers=headers, body=reply._first)
        headers["Content-Length"] = str(len(reply._first))
    response = web.StreamResponse(status=reply.status, headers=headers)
    try:
        await response.prepare(request)
        async for part in reply:
            for start in range(0, len(part), FREE_BYTES):  # or the transport would copy it all
                with contextlib.ExitStack() as waiting:
                    for share in shares:
                        waiting.enter_context(share.awaiting_client(lambda: _reset(request)))
                    await asyncio.wait_for(
                        response.write(part[start : start + FREE_BYTES]), timeout
                    )
    except (InstanceLost, PoolUnavailable, ConnectionError, asyncio.TimeoutError) as error:
        # With no last chunk, the client knows that the stream was cut. HTTP/1.0 has no chunks.
        if request.version < (1, 1) or isinstance(error, asyncio.TimeoutError):
            _reset(request)
        elif request.transport is not None:
            request.transport.close()
    return response


def _reset(request: web.BaseRequest) -> None:
    if (transport := request.transport) is not None:
        at_once = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
        transport.abort()


def _end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    named = {name.strip() for name in headers.get("Connection", "").lower().split(",")}
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if name.lower() not in _HOP_BY_HOP and name.lower() not in named
    )


def _error(status: int, kind: str, code: str, message: str) -> web.Response:
    error = {"message": message, "type": kind, "param": None, "code": code}
    return web.json_response(
        {"error": error}, status=status, headers=CHALLENGE if status == 401 else None
    )
