"""Finds the generations that a model server has given up, although their status is 200."""

from __future__ import annotations

import json
import re
from typing import Any

STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
# Nothing is parsed that lacks all of these.
_HINTS = (b'"abort', b'error"', b'failed"', b'"cancelled"')
_BAD_REASONS = ("abort", "aborted", "error")
_LINE = re.compile(rb"[^\n]*\n(?:\r?\n)?")
_MOST_LINE_BYTES = 16 * 2**20


def abort_in(body: bytes, *, creates_response: bool) -> str | None:
    """What is wrong with a whole reply. `creates_response` is for a POST to `/v1/responses`."""
    return _abort_of(_parsed(body), creates_response)


class StreamWatch:
    """Reads server-sent events or JSON lines as they come.

    Attributes:
        abort: What is wrong with the stream, once that has been seen.
    """

    def __init__(self, *, creates_response: bool) -> None:
        self._creates_response = creates_response
        self._open_line = b""
        self.abort: str | None = None

    def feed(self, part: bytes) -> int:
        """An empty part is the end. Returns how much of it lies up to the end of a bad line."""
        before = len(self._open_line)
        text = self._open_line + (part or b"\n")
        whole = text.rfind(b"\n") + 1
        self._open_line = text[whole:][:_MOST_LINE_BYTES]
        if any(hint in text for hint in _HINTS):
            for line in _LINE.finditer(text, 0, whole):
                if abort := self._abort_of_chunk(_parsed(line[0].removeprefix(b"data:"))):
                    self.abort = abort
                    return line.end() - before
        return len(part)

    def _abort_of_chunk(self, chunk: Any) -> str | None:
        if not isinstance(chunk, dict):
            return None
        if chunk.get("error") or "error" in (chunk.get("type"), chunk.get("object")):
            return "its stream has an error chunk"
        inner = chunk.get("response")
        return _abort_of(inner if isinstance(inner, dict) else chunk, self._creates_response)


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text) if any(hint in text for hint in _HINTS) else None
    except (ValueError, RecursionError):
        return None


def _abort_of(reply: Any, creates_response: bool) -> str | None:
    for each in reply if isinstance(reply, list) else [reply]:
        if creates_response and (status := _at(each, "status")) in ("failed", "cancelled"):
            return f"its status is {status!r}"
        choices = found if isinstance(found := _at(each, "choices"), list) else []
        reasons = [
            *(_at(choice, "finish_reason") for choice in choices),
            _at(each, "meta_info", "finish_reason", "type"),
            _at(each, "incomplete_details", "reason") if creates_response else None,
        ]
        for reason in reasons:
            if reason in _BAD_REASONS:
                return f"its finish reason is {reason!r}"
    return None


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
