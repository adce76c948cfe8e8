"""One request to one instance."""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import functools
import json
import math
import sys
import time
from types import TracebackType
from typing import Literal

import aiohttp
from yarl import URL

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.fault_rules import is_starved
from envpool_mgr._clock import now
from envpool_mgr._errors import ConfigError, describe_error
from envpool_mgr._loop_thread import on_loop
from envpool_mgr._services.alarms import Alarms
from envpool_mgr._services.calls import Call, Missed, Reply
from envpool_mgr._services.connections import ConnectionWatch, current_watch
from envpool_mgr._services.lease_cache import CachedLease

_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
_SERVER_ERRORS = (
    aiohttp.ClientConnectionError,
    aiohttp.ClientPayloadError,
    aiohttp.ClientResponseError,
)


class _Deadline:
    """Ends the code inside it when time is up or the lease is lost, and translates its errors."""

    __slots__ = ("_alarms", "_cancels", "_fired", "_lease", "_task", "_timeout", "_watch")

    def __init__(
        self, lease: CachedLease, timeout: float, watch: ConnectionWatch, alarms: Alarms
    ) -> None:
        self._lease, self._timeout, self._watch, self._alarms = lease, timeout, watch, alarms

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._fired = task, False
        if sys.version_info >= (3, 11):
            self._cancels = task.cancelling()
        self._alarms.set(self._timeout, self._fire)
        self._lease.listeners.add(self._fire)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._alarms.cancel(self._timeout, self._fire)
        self._lease.listeners.discard(self._fire)
        if self._fired and sys.version_info >= (3, 11) and self._task.uncancel() > self._cancels:
            return  # the caller has cancelled too
        if self._fired and isinstance(error, asyncio.CancelledError):
            # If it was still connecting, as to a machine that has gone, nothing has been sent.
            how: Literal["lost", "refused"] = "lost" if self._watch.connected else "refused"
            if (lost := self._lease.claim.lost) is not None:
                raise Missed(how, lost, "crash") from None
            raise Missed(how, f"no answer within {self._timeout:g} s", "timeout") from None
        if isinstance(error, _SERVER_ERRORS):
            if not self._watch.connected:
                why = describe_error(error)
                raise Missed("starved" if is_starved(error) else "refused", why) from None
            # The text of an error about a reply names the URL, whose query can hold a key.
            garbled = isinstance(error, aiohttp.ClientResponseError)
            detail = "the reply is not HTTP" if garbled else describe_error(error)
            raise Missed("stale" if self._watch.was_stale(error) else "lost", detail) from None

    def _fire(self) -> None:
        if not self._fired:
            self._fired = True
            self._task.cancel()


class Attempt:
    """Its methods raise `Missed`. After `send`, `body` is the whole reply or its first part."""

    response: aiohttp.ClientResponse

    def __init__(self, lease: CachedLease, alarms: Alarms, timeout: float, max_bytes: int) -> None:
        self.lease = lease
        self.began = now()
        self.body = b""
        self.has_more = False
        self._max_bytes = max_bytes
        self._watch = ConnectionWatch()
        self._deadline = _Deadline(lease, timeout, self._watch, alarms)
        self._tail = b""

    async def send(self, session: aiohttp.ClientSession, call: Call, *, may_stream: bool) -> None:
        claim = self.lease.claim
        if claim.lost is not None:
            raise Missed("refused", claim.lost, "crash")
        body = (
            None
            if call.body is None
            else aiohttp.BytesPayload(call.body, content_type=call.content_type)
        )
        token = current_watch.set(self._watch)
        try:
            with self._deadline:
                self.response = response = await session.request(
                    call.method,
                    _url(claim.endpoint, call.target),
                    data=body,
                    headers=call.headers,
                    allow_redirects=False,
                )
                self._watch.close()
                if not self._took_whole(response):
                    await self._read_body(response, may_stream)
            if not (self.has_more or "Content-Length" in response.headers):
                await self._confirm_end(self.body)
        except BaseException:
            self.close()
            raise
        finally:
            current_watch.reset(token)
            self._watch.close()

    async def read(self) -> bytes:
        """The next part of a stream, which is empty at its end."""
        self.began = now()
        if (lost := self.lease.claim.lost) is not None and not self.response.content.is_eof():
            raise Missed("lost", lost, "crash")
        with self._deadline:
            part = await self.response.content.readany()
        self._tail = (self._tail + part[-64:])[-64:]
        if not part:
            self.has_more = False
            await self._confirm_end(self._tail)
        return part

    def reply(self) -> Reply:
        return Reply(self.response.status, self.response.headers, self.body, self.lease.claim.slot)

    def close(self) -> None:
        """Drops the connection if the reply is unfinished, which tells the server to stop."""
        if hasattr(self, "response"):
            self.response.close()

    def _took_whole(self, response: aiohttp.ClientResponse) -> bool:
        """Most replies have arrived whole by the time that their head is read."""
        status, content = response.status, response.content
        if status in (429, 503):
            raise Missed("busy", f"status {status}", retry_after=_retry_after(response))
        if status in (502, 504):
            raise Missed("lost", f"status {status}", "timeout" if status == 504 else "disconnect")
        if not content.is_eof() or content.total_bytes > self._max_bytes:
            return False
        self.body = content.read_nowait()
        return True

    async def _read_body(self, response: aiohttp.ClientResponse, may_stream: bool) -> None:
        content = response.content
        if may_stream and response.content_type in _STREAM_TYPES:
            self.body = await content.readany()
            self._tail, self.has_more = self.body[-64:], bool(self.body)
            return
        parts, size = [], 0
        while not content.at_eof():
            parts.append(await content.readany())
            size += len(parts[-1])
            if size > self._max_bytes:
                raise ConfigError(f"A reply is larger than max_reply_bytes={self._max_bytes}.")
        self.body = b"".join(parts)

    async def _confirm_end(self, ending: bytes) -> None:
        """A reply with no length ends when the connection does, so a death looks like its end."""
        response = self.response
        if "Content-Length" in response.headers or "Transfer-Encoding" in response.headers:
            return
        if response.method == "HEAD" or response.status in (204, 304):
            return
        if ending.rstrip().endswith(b"data: [DONE]"):
            return
        if response.content_type == "application/json":
            with contextlib.suppress(ValueError):
                json.loads(ending)
                return
        if not await on_loop(self.lease.claim.passes_probe()):
            raise Missed("lost", "the server failed as its reply ended")


@functools.lru_cache(maxsize=1024)
def _url(endpoint: Endpoint, target: str) -> URL:
    # Clients that were given a base URL repeat its path.
    is_repeated = f"{target}/".startswith(f"{endpoint.path}/")
    return URL(endpoint.url.removesuffix(endpoint.path * is_repeated) + target, encoded=True)


def _retry_after(response: aiohttp.ClientResponse) -> float | None:
    text = response.headers.get("Retry-After", "")
    try:
        delay = float(text)
    except ValueError:
        try:
            delay = email.utils.parsedate_to_datetime(text).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return delay if math.isfinite(delay) and delay > 0 else None
