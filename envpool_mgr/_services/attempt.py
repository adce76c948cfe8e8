"""One request to one instance."""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import functools
import json
import math
import time
from dataclasses import dataclass, field

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.listening import answer_to
from envpool_mgr._clock import now
from envpool_mgr._errors import ConfigError
from envpool_mgr._loop_thread import on_loop
from envpool_mgr._pool import client
from envpool_mgr._pool.updates import target_at
from envpool_mgr._services import routes
from envpool_mgr._services.aborts import STREAM_TYPES, StreamWatch, abort_in
from envpool_mgr._services.alarms import Alarms
from envpool_mgr._services.calls import Call, Missed, Reply, ReplyRule, UnprovedReply, Wrong
from envpool_mgr._services.connections import ConnectionWatch, current_watch
from envpool_mgr._services.deadline import Deadline
from envpool_mgr._services.lease_cache import CachedLease
from envpool_mgr._services.policy import Symptom
from envpool_mgr._services.room import FREE_BYTES, Share
from envpool_mgr._services.traffic import Load


@dataclass(frozen=True)
class Sender:
    """What all attempts of one client share. If `is_verbatim`, a path goes out as it came."""

    session: aiohttp.ClientSession
    alarms: Alarms
    timeout: float
    max_reply_bytes: int
    fault_on: ReplyRule | None
    is_verbatim: bool
    # By slot: the server that has asked for our token, and the `Authorization` that it gets.
    authorizations: dict[int, tuple[Endpoint, str]] = field(default_factory=dict)


class Attempt:
    """Its methods raise `Missed`. After `send`, `body` is the whole reply or its first part.

    Attributes:
        wrong: Why its reply is none that a healthy server gives. Such a reply is always whole.
        missed: Why it has no reply.
        is_cleared: Its instance has passed a control since.
        is_proved: Its wrong reply is the request's own doing.
        has_broken_it: Its instance has done no other work since.
    """

    response: aiohttp.ClientResponse
    body = b""
    has_more = False
    wrong: Wrong | None = None
    missed: Missed | None = None
    load: Load
    ended = math.inf
    was_alone = is_cleared = is_proved = has_broken_it = False
    _stream: StreamWatch | None = None
    _tail = b""

    def __init__(self, sender: Sender, call: Call, lease: CachedLease, share: Share | None) -> None:
        self._sender, self.call, self.lease, self._share = sender, call, lease, share
        self._watch = ConnectionWatch()
        timeout = call.timeout or sender.timeout
        self.deadline = Deadline(lease, timeout, self._watch, sender.alarms, share)
        self.began = self.sent_at = self.deadline.began

    @property
    def symptom(self) -> Symptom | None:
        if self.missed is None:
            return self.wrong and self.wrong.symptom
        if self.missed.how != "lost":
            return "unreached"
        return "silence" if self.missed.kind == "timeout" else "cut"

    @property
    def is_generation(self) -> bool:
        """Only a model server's replies can be aborted. An error in another's is its answer."""
        return not self.call.is_tool and routes.generates(self.call)

    @property
    def detail(self) -> str:
        trouble = self.missed or self.wrong
        return trouble.detail if trouble else "it was answered"

    @property
    def is_excused(self) -> bool:
        """Whether its failure says nothing about its instance."""
        is_slow = self.symptom == "silence" and self.has_served_others
        return is_slow or self.is_cleared or self.deadline.is_overtaken

    @property
    def has_served_others(self) -> bool:
        """Whether the instance has answered another call late into this one's wait."""
        return self.load.answered_at > (self.began + min(self.ended, now())) / 2

    async def send(self, *, may_stream: bool) -> None:
        claim = self.lease.claim
        if claim.lost is not None:
            raise Missed("refused", claim.lost, "crash")
        token, times = current_watch.set(self._watch), self.lease.times
        times.under_way[self] = self.began
        try:
            with self.deadline:
                while claim.holds.is_asleep and routes.waits_for_memory(self.call):
                    await asyncio.sleep(0.05)  # work would end a server that has no memory
                response = await self._request()
                if response.status == 401 and self._note_challenge():
                    self.close()
                    response = await self._request()
                is_stream = response.status < 400 and _is_stream(response)
                if is_stream and self.is_generation:
                    self._stream = StreamWatch(creates_response=self.call.creates_response)
                if not self._took_whole(response.content):
                    await self._read_body(response.content, may_stream and is_stream)
            if not (self.has_more or "Content-Length" in response.headers):
                await self._confirm_end(self.body)
            if not self.has_more and (wrong := self._inspect()):
                self.wrong = None if wrong.is_abort and await self._was_paused() else wrong
        except BaseException as error:
            self.close()
            is_lost = isinstance(error, Missed) and error.how in ("lost", "refused")
            times.ended_in_vain(self, has_failed=is_lost and not claim.is_trial)
            raise
        else:
            if self.wrong is None or self.wrong.may_be_answer:
                times.answered(self)
            else:
                times.ended_in_vain(self, has_failed=self.symptom != "busy" and not claim.is_trial)
        finally:
            current_watch.reset(token)
            self._watch.close()

    async def read(self) -> bytes:
        """The next part of a stream, which is empty at its end."""
        if self._stream is not None and self._stream.abort is not None:
            raise Missed("wrong", self._stream.abort, "bad_data")
        self.began = self.deadline.began = now()
        if (lost := self.lease.claim.lost) is not None and not self.response.content.is_eof():
            raise Missed("lost", lost, "crash")
        with self.deadline:
            part = await self.response.content.readany()
        self._tail = (self._tail + part[-64:])[-64:]
        if self._stream is not None:
            sound = self._stream.feed(part)
            if self._stream.abort is not None:
                if not await self._was_paused():
                    return part[:sound] or await self.read()  # its reader may want the error
                self._stream = None
        if not part:
            self.has_more = False
            await self._confirm_end(self._tail)
        return part

    def reply(self) -> Reply:
        kind = Reply if self.wrong is None or self.is_proved else UnprovedReply
        return kind(self.response.status, self.response.headers, self.body, self.lease.claim.slot)

    def close(self) -> None:
        """Drops the connection if the reply is unfinished, which tells the server to stop."""
        if hasattr(self, "response"):
            self.response.close()

    async def _request(self) -> aiohttp.ClientResponse:
        claim, call, sender = self.lease.claim, self.call, self._sender
        body = (
            None
            if call.body is None
            else aiohttp.BytesPayload(call.body, content_type=call.content_type)
        )
        headers = call.headers
        asker, authorization = sender.authorizations.get(claim.slot, (None, ""))
        if asker is not None and asker == claim.endpoint:
            headers = CIMultiDict(headers or {})
            headers["Authorization"] = authorization
        self.response = await sender.session.request(
            call.method,
            _url(claim.endpoint, call.target, sender.is_verbatim),
            data=body,
            headers=headers,
            allow_redirects=False,
        )
        self._watch.close()
        return self.response

    def _note_challenge(self) -> bool:
        """Whether the server has asked for our token, which it gets from now on."""
        if answer := answer_to(self.response.headers.get("WWW-Authenticate")):
            self._sender.authorizations[self.lease.claim.slot] = self.lease.claim.endpoint, answer
        return answer is not None

    def _took_whole(self, content: aiohttp.StreamReader) -> bool:
        """Most replies have arrived whole by the time that their head is read."""
        most = min(FREE_BYTES, self._sender.max_reply_bytes)
        if not content.is_eof() or content.total_bytes > most:
            return False
        self.body = content.read_nowait()
        return True

    async def _read_body(self, content: aiohttp.StreamReader, may_stream: bool) -> None:
        body, most = bytearray(), self._sender.max_reply_bytes
        if may_stream:
            first = await content.readany()
            if self._stream is not None:
                self._stream.feed(first)
            if first and not (self._stream and self._stream.abort):
                self.body, self._tail, self.has_more = first, first[-64:], True
                return
            body += first
        expected = 0 if content.at_eof() else self.response.content_length or 0
        while (size := max(expected, len(body))) <= most:
            if self._share is not None:
                await self._share.grow_to(size)
            if content.at_eof():
                self.body = bytes(body)
                return
            body += await content.readany()
        raise ConfigError(f"A reply is larger than max_reply_bytes={most}.")

    def _inspect(self) -> Wrong | None:
        status, abort = self.response.status, None
        if status in (429, 503):
            return Wrong(f"status {status}", "busy", "timeout", retry_after=_delay(self.response))
        if self._stream is not None:
            whole = StreamWatch(creates_response=self.call.creates_response)
            whole.feed(self.body + b"\n")
            abort = whole.abort
        elif status < 300 and self.is_generation:
            abort = abort_in(self.body, creates_response=self.call.creates_response)
        if abort is not None:
            return Wrong(abort, "refusal", is_abort=True)
        if status in (502, 504):
            return Wrong(f"status {status}", "error", "timeout" if status == 504 else "disconnect")
        if self._sender.fault_on is not None and self._sender.fault_on(self.reply()):
            return Wrong(f"fault_on names its reply, of status {status}", "refusal")
        if status in (401, 403) and self.call.idempotent:  # one instance's key may have expired
            return Wrong(f"status {status}", "refusal", may_be_answer=True)
        return Wrong(f"status {status}", "error", may_be_answer=True) if status >= 500 else None

    async def _was_paused(self) -> bool:
        claim = self.lease.claim
        await on_loop(client.flush(claim.info))  # the news of a pause may be on its way
        return claim.holds.may_have_aborted(self.sent_at)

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
            with contextlib.suppress(ValueError, RecursionError):
                json.loads(ending)
                return
        if not await on_loop(self.lease.claim.passes_probe()):
            raise Missed("lost", "the server failed as its reply ended")


def _is_stream(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith(STREAM_TYPES)


@functools.lru_cache(maxsize=1024)
def _url(endpoint: Endpoint, target: str, is_verbatim: bool) -> URL:
    path = target if is_verbatim else target_at(endpoint, target)
    return URL(f"{endpoint.scheme}://{endpoint.address}{path}", encoded=True)


def _delay(response: aiohttp.ClientResponse) -> float | None:
    text = response.headers.get("Retry-After", "")
    try:
        delay = float(text)
    except ValueError:
        try:
            delay = email.utils.parsedate_to_datetime(text).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return delay if math.isfinite(delay) and delay > 0 else None
