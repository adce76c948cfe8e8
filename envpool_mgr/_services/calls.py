"""A request, its reply, and the ways in which an attempt can fail."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, urlencode

import msgspec

from envpool_mgr._errors import ConfigError
from envpool_mgr._observe.counts import FaultKind
from envpool_mgr._options import seconds
from envpool_mgr._pool.senders import Sender

_NO_JSON: Any = object()
_RPC_NAME = re.compile(rb'"(?:method|name)":\s*"([\w./-]{1,100})"')


class Call:
    """A request that can be sent any number of times.

    `is_tool` is for a rollout's call: what comes of it is scored, so a failure needs proof.
    """

    __slots__ = (
        "body",
        "content_type",
        "headers",
        "idempotent",
        "is_tool",
        "method",
        "pin",
        "sender",
        "target",
        "timeout",
    )

    def __init__(
        self,
        method: str,
        path: str,
        *,
        json: Any = _NO_JSON,
        data: bytes | str | None = None,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        idempotent: bool = False,
        timeout: float | None = None,
        pin: str | None = None,
        is_tool: bool = False,
    ) -> None:
        if not path.startswith("/"):
            raise ConfigError(
                f"path must start with '/', since the pool picks the host; got {path!r}."
            )
        self.method = method.upper()
        self.target = _quoted(path)
        if params:
            self.target += ("&" if "?" in path else "?") + urlencode(params, doseq=True)
        self.headers = headers
        self.content_type = "application/octet-stream" if json is _NO_JSON else "application/json"
        if json is not _NO_JSON:
            if data is not None:
                raise ConfigError("Pass json or data, not both.")
            data = _dumps(json)
        if not isinstance(data, bytes | str | None):
            raise ConfigError("data must be bytes or text, since a retry sends it again.")
        self.body = data.encode() if isinstance(data, str) else data
        self.idempotent = idempotent
        self.timeout = None if timeout is None else seconds("timeout", timeout)
        self.pin, self.is_tool = pin, is_tool
        self.sender: Sender | None = None

    @property
    def route(self) -> str:
        """Calls with the same route are of one kind. What has a digit in it may be an id."""
        route = _route(self.method, self.target)
        if self.is_tool and self.body and b'"jsonrpc"' in self.body:  # MCP has one path for all
            return f"{route} {_RPC_NAME.findall(self.body)[:2]}"
        return route

    @property
    def creates_response(self) -> bool:
        return self.method == "POST" and self.target.partition("?")[0].endswith("/responses")

    def fingerprint(self) -> bytes:
        return hashlib.sha256(
            f"{self.method} {self.target}\n".encode() + (self.body or b"")
        ).digest()

    def __str__(self) -> str:
        return f"{self.method} {self.target.partition('?')[0][:200]}"  # a query can hold a key


_dumps = json.dumps


@functools.lru_cache(maxsize=256)
def _quoted(path: str) -> str:
    return quote(path, safe="/%?&=:@!$'()*+,;[]", errors="surrogateescape")


@functools.lru_cache(maxsize=256)
def _route(method: str, target: str) -> str:
    parts = target.partition("?")[0][:200].split("/")
    return f"{method} " + "/".join("*" if re.search(r"\d", part) else part for part in parts)


class Reply(msgspec.Struct, frozen=True):
    """A whole HTTP reply. `slot` is the instance that gave it."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    slot: int

    @property
    def ok(self) -> bool:
        return self.status < 400

    def json(self) -> Any:
        try:
            return msgspec.json.decode(self.body)
        except msgspec.DecodeError:  # Python servers write NaN, which is not JSON
            return json.loads(self.body)

    def text(self) -> str:
        return self.body.decode(errors="replace")


class UnprovedReply(Reply, frozen=True):
    """A wrong reply of which nobody knows whether the request or the server is to blame."""


ReplyRule = Callable[[Reply], object]


class Wrong(NamedTuple):
    """What is the matter with a reply."""

    detail: str
    symptom: Literal["busy", "refusal", "error"]
    kind: FaultKind = "bad_data"
    is_abort: bool = False
    # A healthy server might say this too, so without a second opinion the caller gets it.
    may_be_answer: bool = False
    retry_after: float | None = None


@dataclass(eq=False)
class Missed(Exception):
    """An attempt gave no reply for the caller.

    `how` is "refused" if no connection could be made, "stale" if the server had closed it before
    the request came, and "starved" if this process could not open one. Only after "lost", and
    after a "wrong" part of a stream, may the request have run.
    """

    how: Literal["refused", "stale", "starved", "lost", "wrong"]
    detail: str
    kind: FaultKind = "disconnect"
