"""What a sticky block has done on its instance, so that another can be brought as far."""

from __future__ import annotations

import asyncio
import copy
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import msgspec
from multidict import CIMultiDict
from xxhash import xxh3_64_intdigest

from envpool_mgr._core.events import InstanceId
from envpool_mgr._observe.counts import ResumeOutcome
from envpool_mgr._services.calls import Call, Reply, ReplyRule
from envpool_mgr._services.lease_cache import CachedLease

MOST_CALLS, MOST_BYTES = 10_000, 64 * 2**20
# Comments and ids of server-sent events hold times and counters.
_EVENT_NOISE = re.compile(rb"^(?:id)?:.*\n(?:(?<=\n)\r?\n)?|^\r?\n", re.MULTILINE)


class Entry(NamedTuple):
    """A call, and what its reply was like. With no `digest`, only the status must match."""

    call: Call
    status: int
    digest: Any
    session_ids: dict[str, str]


def _session_ids(headers: Mapping[str, str]) -> dict[str, str]:
    """What the server has made up for its client to send back: MCP's id, and each cookie."""
    ids = {}
    for name, value in headers.items():
        if name.lower() == "mcp-session-id":
            ids[name.lower()] = value
        elif name.lower() == "set-cookie":
            pair = value.partition(";")[0].strip()
            ids[pair.partition("=")[0]] = pair
    return ids


class Visited(set[InstanceId]):
    """The instances that may have some of a block's state, and so cannot take its replay."""

    has_ended = False


class Aliases(dict[str, str]):
    """From the session ids that the caller knows to those that one instance has made up."""

    def learn(self, entry: Entry, reply: Reply) -> None:
        for name, new in _session_ids(reply.headers).items():
            if entry.session_ids.get(name, new) != new:
                self[entry.session_ids[name]] = new

    def for_server(self, call: Call) -> Call:
        if self and call.headers:
            call = copy.copy(call)
            call.headers = _renamed(call.headers or {}, self)
        return call

    def for_caller(self, reply: Reply) -> Reply:
        if not self:
            return reply
        known = {new: old for old, new in self.items()}
        return msgspec.structs.replace(reply, headers=_renamed(reply.headers, known))


def _renamed(headers: Mapping[str, str], names: Mapping[str, str]) -> CIMultiDict[str]:
    def rename(name: str, value: str) -> str:
        if name.lower() not in ("mcp-session-id", "cookie", "set-cookie"):
            return value
        return "; ".join(names.get(part.strip(), part.strip()) for part in value.split(";"))

    return CIMultiDict((name, rename(name, value)) for name, value in headers.items())


class Session:
    """The state of one sticky block. Its calls may overlap, but only one at a time recovers.

    Attributes:
        lease: The one with its state, or else the last that had it.
        gap: Why its record cannot be replayed, once that is so.
        difference: Where a replay was answered differently, once one was.
        end: Why every call fails, once that is so.
        unprepared: Why `prepare` has last failed.
    """

    lease: CachedLease | None = None
    gap: str | None = None
    unprepared: str | None = None
    difference: str | None = None
    end: str | None = None
    moves = under_way = _bytes = 0

    def __init__(
        self,
        *,
        resumes: bool = False,
        key: ReplyRule | None = None,
        prepare: Callable[[CachedLease], Awaitable[None]] | None = None,
        on_move: Callable[[CachedLease], None] = lambda lease: None,
    ) -> None:
        self.resumes, self._key, self.prepare, self.on_move = resumes, key, prepare, on_move
        self.gap = None if resumes else "it was bound to that instance"
        self.entries: list[Entry] = []
        self.visited = Visited()
        self.aliases, self.turn = Aliases(), asyncio.Lock()
        # For each route: how many entries lead up to its first good reply.
        self.first_good: dict[str, int] = {}

    def record(self, call: Call, reply: Reply) -> None:
        self._bytes += len(call.body or b"")
        if self.gap is None and (len(self.entries) >= MOST_CALLS or self._bytes > MOST_BYTES):
            self.gap = f"it has more than {MOST_CALLS} calls or {MOST_BYTES // 2**20} MiB"
        if self.gap is None:
            ids = _session_ids(reply.headers)
            self.entries.append(Entry(call, reply.status, self.digest(reply), ids))
            if reply.ok:
                self.first_good.setdefault(call.route, len(self.entries))

    def digest(self, reply: Reply) -> Any:
        if not reply.ok:  # an error's text often names a time or a process
            return None
        if self._key is not None:
            return (self._key(reply),)
        is_events = reply.headers.get("Content-Type", "").startswith("text/event-stream")
        return xxh3_64_intdigest(_EVENT_NOISE.sub(b"", reply.body) if is_events else reply.body)

    def why_not_resumed(self) -> tuple[ResumeOutcome, str]:
        if self.gap is not None:
            return "skipped", self.gap
        if self.difference is not None:
            return (
                "differed",
                f"in its replay {self.difference}. resume_key can pick what must match",
            )
        return "failed", "no other instance has got through its calls"

    def accept_difference(self) -> None:
        """The block has destroyed its own instance, so it gets the nearest thing to its state."""
        if self.difference is not None:
            self.entries = [entry._replace(digest=None) for entry in self.entries]
            self.difference = None
