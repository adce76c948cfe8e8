"""A FastAPI service with one route, whose work never holds up `/health`."""

from __future__ import annotations

import asyncio
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import typer

from envpool_mgr import ConfigError
from envpool_mgr._for_adapters import (
    CHALLENGE,
    TOKEN_VARIABLE,
    describe_error,
    is_authorized,
    needs_extra,
    required_token,
)
from envpool_mgr_adapters._serving.workers import Workers

with needs_extra("rubric"):
    import fastapi
    import uvicorn

Port = Annotated[int, typer.Option(min=1, max=65535)]
Host = Annotated[str, typer.Option(help=f"Beyond loopback, set {TOKEN_VARIABLE} too.")]
# It checks a request, and returns the slow part, which gives the reply.
Handler = Callable[[dict[str, Any]], Callable[[], dict[str, Any]]]

_MAX_QUEUED = 256


class Refused(Exception):
    """The request is at fault. It gets 422, with this text."""


class _Service:
    def __init__(self, token: str | None, max_body_bytes: int, workers: int) -> None:
        self.handler: Handler | None = None
        self._token, self._max_body_bytes = token, max_body_bytes
        # Apart, so that a refusal does not queue behind slow work.
        self._checker, self.workers = ThreadPoolExecutor(2), Workers(workers)
        self._turn = asyncio.Semaphore(workers)
        self._queued = 0

    async def health(self) -> fastapi.Response:
        return _reply(200, {"status": "ok"}) if self.handler else _busy("It is still loading.")

    async def work(self, request: fastapi.Request) -> fastapi.Response:
        if not is_authorized(request.headers.get("Authorization"), self._token):
            return _reply(401, {"error": "The token is wrong."}, **CHALLENGE)
        if self.handler is None:
            return _busy("It is still loading.")
        if self._queued >= _MAX_QUEUED:
            return _busy(f"{_MAX_QUEUED} requests are waiting already.")
        run = asyncio.get_running_loop().run_in_executor
        self._queued += 1
        try:
            slow = await run(self._checker, _guarded, self.handler, await self._read(request))
            async with self._turn:
                if await request.is_disconnected():
                    return _busy("The client has left.")
                working = self.workers.submit(lambda: _guarded(slow))
                return _reply(200, await asyncio.wrap_future(working))
        except Refused as refusal:
            return _reply(422, {"error": str(refusal)})
        except Exception as error:
            traceback.print_exc()
            return _reply(500, {"error": describe_error(error)})
        finally:
            self._queued -= 1

    async def _read(self, request: fastapi.Request) -> dict[str, Any]:
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > self._max_body_bytes:
                raise Refused(f"The request is larger than {self._max_body_bytes} bytes.")
        try:
            parsed = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise Refused(f"The body is not JSON: {error}.") from None
        if not isinstance(parsed, dict):
            raise Refused("The body must be a JSON object.")
        return parsed


def serve(
    route: str,
    load: Callable[[], Handler],
    *,
    host: str,
    port: int,
    max_body_bytes: int,
    workers: int = 1,
) -> None:
    """Serves until a signal. It is healthy once `load` has returned, and exits if that raises."""
    try:
        token = required_token(host)
    except ConfigError as error:
        sys.exit(str(error))
    service = _Service(token, max_body_bytes, workers)

    app = fastapi.FastAPI(openapi_url=None)
    app.get("/health")(service.health)
    app.post(route)(service.work)

    def listen() -> None:
        try:
            uvicorn.run(app, host=host, port=port, log_level="warning")
        finally:
            os._exit(1)  # it has logged why

    threading.Thread(target=listen, daemon=True).start()
    try:
        service.handler = load()
        service.workers.serve_on_main_thread()
    except KeyboardInterrupt:
        os._exit(130)
    except BaseException as error:
        is_plain = isinstance(error, ConfigError | ModuleNotFoundError)
        print(error if is_plain else traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(1)


def _guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except BaseException as error:  # these would hang the request, or end the server
        is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
        if is_plain or isinstance(error, KeyboardInterrupt):
            raise
        raise RuntimeError(repr(error)) from error


def _reply(status: int, body: dict[str, Any], **headers: str) -> fastapi.Response:
    return fastapi.Response(json.dumps(body, allow_nan=False), status, headers, "application/json")


def _busy(why: str) -> fastapi.Response:
    return _reply(503, {"error": why}, **{"Retry-After": "1"})
