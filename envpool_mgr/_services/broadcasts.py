"""Tells the calls that go to every instance from those that go to any."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence

from multidict import CIMultiDict

from envpool_mgr._errors import ConfigError
from envpool_mgr._pool.updates import (
    MOST_UPDATE_BYTES,
    UNCOPYABLE_ROUTES,
    UPDATE_ROUTES,
    UPDATE_SECONDS,
    Update,
    route_of,
)
from envpool_mgr._services.calls import Call

_SPECIAL = UPDATE_ROUTES | UNCOPYABLE_ROUTES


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
        timeout = call.timeout or UPDATE_SECONDS
        return Update(call.method, call.target, pairs, call.body, self._is_gateway, timeout)
