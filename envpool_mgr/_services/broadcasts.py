"""Tells the calls that go to every instance from those that go to any."""

from __future__ import annotations

import fnmatch
import json
import re
from collections.abc import Sequence
from typing import Any, cast
from urllib.parse import parse_qs

from multidict import CIMultiDict

from envpool_mgr._errors import ConfigError, printable
from envpool_mgr._pool.updates import MOST_UPDATE_BYTES, UPDATE_SECONDS, Effect, Update
from envpool_mgr._services import routes
from envpool_mgr._services.calls import Call
from envpool_mgr._services.routes import Route

# The modes of a pause, in vLLM and SGLang, with which no generation is given up.
_GENTLE_MODES = ("keep", "wait", "in_place", "retract")
# What a call with no tags releases, by its route. vLLM's level 0 stops only its scheduling.
_MEMORY = {
    "sleep": ("weights", "kv_cache"),
    "release_kv_cache_memory": ("kv_cache",),
    "release_memory_occupation": ("weights", "kv_cache", "cuda_graph"),
}
_ALL_MEMORY = ("weights", "kv_cache", "cuda_graph", "scheduling")
_MOST_TAGS = 16
# Where a parser gives up differs between versions of Python, and lies well above this.
_MOST_DEPTH = 200
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")


class CannotBroadcast(ConfigError):
    pass


def route_pattern(option: str, paths: Sequence[str]) -> re.Pattern[str]:
    """Matches the paths that an option lists, with `*` as a wildcard."""
    if isinstance(paths, str) or not all(str(path).startswith(("/", "*")) for path in paths):
        raise ConfigError(f"{option} must list routes, as ['/score'] does; got {paths!r}.")
    return re.compile("|".join(fnmatch.translate(path.rstrip("/")) for path in paths) or "(?!)")


class Broadcasts:
    def __init__(self, paths: Sequence[str], *, is_gateway: bool) -> None:
        self._further, self._is_gateway = route_pattern("broadcast", paths), is_gateway
        # The gateway finds that out.
        self.has_model_servers = False

    def is_listed(self, call: Call) -> bool:
        return self._further.match(call.target.partition("?")[0].rstrip("/")) is not None

    def update_for(self, call: Call) -> Update | None:
        """Raises `CannotBroadcast` for a call that every instance needs, but cannot be given."""
        if (route := self._route_of(call)) is None:
            return None
        name, arguments = routes.name_of(call.target), dict[str, Any]()
        if route.kind != "uncopyable":
            _check(call)
            arguments = _arguments_of(call)
        if name == "collective_rpc":
            name = f"{name} {_text(arguments.get('method'))}"
            unknown = Route("set") if self.is_listed(call) else route
            route = routes.RPC_METHODS.get(name.partition(" ")[2], unknown)
        # vLLM's own /update_weights is one chunk of a transfer. Only prime-rl's names a folder.
        if route.kind == "uncopyable" or (name == "update_weights" and "update_info" in arguments):
            raise CannotBroadcast(
                f"{call} belongs to a transfer of weights over NCCL or shared memory, which cannot "
                "be copied to each replica, nor to one that restarts. Have the trainer write its "
                "weights to a folder, and use /update_weights, /update_weights_from_disk or "
                "/load_lora_adapter. Or send it to each replica's own address."
            )
        headers = CIMultiDict(call.headers or {})
        if call.body is not None and not self._is_gateway:
            headers.setdefault("Content-Type", call.content_type)
        names, values = [call.method, *headers], headers.values()
        if not (all(map(_NAME.fullmatch, names)) and all(map(_HEADER_VALUE.fullmatch, values))):
            # It would fail on every instance, and have them all restarted.
            raise CannotBroadcast(f"{call} has a method or a header that HTTP does not allow.")
        prefix = "/v1/" if call.target.startswith("/v1/") else "/"
        return Update(
            *(call.method, call.target, route.topic or name, cast(Effect, route.kind)),
            parts=_parts_of(route, name, arguments),
            body=call.body,
            content_type=headers.pop("Content-Type", None),
            headers=[(str(name), value) for name, value in headers.items()],
            is_verbatim=self._is_gateway,
            timeout=call.timeout or UPDATE_SECONDS,
            undone_by=route.undone_by and prefix + route.undone_by,
            aborts=_aborts(route, name, arguments),
            answer_within=route.answer_within,
            not_yet=route.not_yet,
            sender=call.sender,
        )

    def _route_of(self, call: Call) -> Route | None:
        route, is_listed = routes.route_of(call.target), self.is_listed(call)
        is_for_all = route is not None and route.kind not in ("generate", "compute", "single")
        if not (is_for_all or is_listed) or (call.pin and not self._is_gateway):
            return None
        name = routes.name_of(call.target)
        is_change = call.method == "GET" and name in routes.CHANGED_BY_GET
        if call.method in ("GET", "HEAD", "OPTIONS") and not is_change:
            return None
        if is_listed:
            return route if route and is_for_all and route.kind != "uncopyable" else Route("set")
        is_tool = routes.has_common_name(call.target) and not self.has_model_servers
        return None if is_tool or (name == "sleep" and not self._is_gateway) else route


def _check(call: Call) -> None:
    if len(call.body or b"") > MOST_UPDATE_BYTES:
        raise CannotBroadcast(
            f"{call} goes to every instance, and may have at most {MOST_UPDATE_BYTES} bytes. "
            "Write the weights to a folder, and send its name."
        )


def _parts_of(route: Route, name: str, arguments: dict[str, Any]) -> tuple[str, ...]:
    if route.topic == "adapter":
        return (_text(arguments.get("lora_name")),)
    if route.topic == "pause":
        return ("generation",)
    if route.topic == "sleep":
        if isinstance(tags := arguments.get("tags"), list) and tags:
            return tuple(sorted({_text(tag) for tag in tags[:_MOST_TAGS]}))
        is_light = name == "sleep" and _text(arguments.get("level")) == "0"
        return ("scheduling",) if is_light else _MEMORY.get(name, _ALL_MEMORY)
    if name == "collective_rpc reload_weights":
        named = arguments.get("kwargs")
        if not (arguments.get("args") or (isinstance(named, dict) and named.get("weights_path"))):
            return ("again",)  # it reads the folder that the last one has named
    return ()


def _aborts(route: Route, name: str, arguments: dict[str, Any]) -> bool:
    if route.kind == "hold":
        return _text(arguments.get("mode")) not in _GENTLE_MODES
    return bool(arguments.get("abort_all_requests", name == "update_weight_version"))


def _arguments_of(call: Call) -> dict[str, Any]:
    """From its query and its body."""
    too_deep = CannotBroadcast(f"{call} has JSON that is nested over {_MOST_DEPTH} levels deep.")
    try:
        body = json.loads(call.body or b"{}")
    except RecursionError:
        raise too_deep from None
    except ValueError:  # it is for the instances to say whether they need JSON
        body = {}
    if _is_too_deep(body):
        raise too_deep
    query = parse_qs(call.target.partition("?")[2])
    given = {name: values if name == "tags" else values[-1] for name, values in query.items()}
    return (body if isinstance(body, dict) else {}) | given


def _text(value: object) -> str:
    return printable("" if value is None else str(value))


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
