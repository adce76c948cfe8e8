"""Tells the calls that go to every instance from those that go to any."""

from __future__ import annotations

import fnmatch
import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qs

from multidict import CIMultiDict

from envpool_mgr._errors import ConfigError, printable
from envpool_mgr._pool.updates import (
    ARGUMENTS,
    MOST_UPDATE_BYTES,
    UNCOPYABLE_ROUTES,
    UPDATE_ROUTES,
    UPDATE_SECONDS,
    Update,
    route_of,
)
from envpool_mgr._services.calls import Call

_SPECIAL = UPDATE_ROUTES | UNCOPYABLE_ROUTES
# Where a parser gives up differs between versions of Python, and lies well above this.
_MOST_DEPTH = 200
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")


class CannotBroadcast(ConfigError):
    pass


def route_pattern(option: str, routes: Sequence[str]) -> re.Pattern[str]:
    """Matches the paths that an option lists, with `*` as a wildcard."""
    if isinstance(routes, str) or not all(str(route).startswith(("/", "*")) for route in routes):
        raise ConfigError(f"{option} must list routes, as ['/score'] does; got {routes!r}.")
    return re.compile("|".join(fnmatch.translate(route.rstrip("/")) for route in routes) or "(?!)")


class Broadcasts:
    def __init__(self, routes: Sequence[str], *, is_gateway: bool) -> None:
        self._further, self._is_gateway = route_pattern("broadcast", routes), is_gateway

    def update_for(self, call: Call) -> Update | None:
        """Raises `CannotBroadcast` for a call that every instance needs, but cannot be given."""
        route = route_of(call.target)
        is_further = self._further.match(call.target.partition("?")[0].rstrip("/"))
        if not (is_further or route in _SPECIAL) or (call.pin and not self._is_gateway):
            return None
        if call.method in ("GET", "HEAD", "OPTIONS") and route != "/flush_cache":
            return None
        if route == "/sleep" and not (is_further or self._is_gateway):
            return None  # too common a name for a tool
        if route in UNCOPYABLE_ROUTES and not is_further:
            raise CannotBroadcast(
                f"{call} belongs to a transfer of weights over NCCL or shared memory, which cannot "
                "be copied to each replica, nor to one that restarts. Have the trainer write its "
                "weights to a folder, and use /update_weights, /update_weights_from_disk or "
                "/load_lora_adapter. Or send it to each replica's own address."
            )
        if len(call.body or b"") > MOST_UPDATE_BYTES:
            raise CannotBroadcast(
                f"{call} goes to every instance, and may have at most {MOST_UPDATE_BYTES} bytes. "
                "Write the weights to a folder, and send its name."
            )
        headers = CIMultiDict(call.headers or {})
        if call.body is not None and not self._is_gateway:
            headers.setdefault("Content-Type", call.content_type)
        pairs = [(str(name), value) for name, value in headers.items()]
        names, values = [call.method, *headers], headers.values()
        if not (all(map(_NAME.fullmatch, names)) and all(map(_HEADER_VALUE.fullmatch, values))):
            # It would fail on every instance, and have them all restarted.
            raise CannotBroadcast(f"{call} has a method or a header that HTTP does not allow.")
        timeout, arguments = call.timeout or UPDATE_SECONDS, _arguments_of(call)
        return Update(
            call.method, call.target, pairs, call.body, self._is_gateway, timeout, arguments
        )


def _arguments_of(call: Call) -> dict[str, str]:
    too_deep = CannotBroadcast(f"{call} has JSON that is nested over {_MOST_DEPTH} levels deep.")
    try:
        body = json.loads(call.body or b"{}")
    except RecursionError:
        raise too_deep from None
    except ValueError:  # it is for the instances to say whether they need JSON
        body = {}
    if _is_too_deep(body):
        raise too_deep
    given = body if isinstance(body, dict) else {}
    query = parse_qs(call.target.partition("?")[2])
    given |= {name: ",".join(values) for name, values in query.items()}
    return {name: printable(str(given.get(name) or "")) for name in ARGUMENTS}


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MOST_DEPTH):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    return bool(level)
