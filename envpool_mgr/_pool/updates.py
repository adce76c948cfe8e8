"""The requests that change a replica, and the record that brings a new one up to date."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from envpool_mgr._backends.endpoint import Endpoint

# The longest that an update may take, and that a pause excuses silence.
UPDATE_SECONDS = 3600.0
MOST_UPDATE_BYTES = 16 * 2**20
_MOST_ENTRIES, _MOST_UNLOADED, _MOST_RECORD_BYTES = 1000, 64, 64 * 2**20


class _Route(NamedTuple):
    """Of the updates with one `topic` only the latest matters. An `undo` ends another's effect."""

    topic: str
    undo: bool = False


_HOLDS = ("pause", "sleep")
# The modes of a pause, in vLLM and SGLang, with which no generation is given up.
_GENTLE_MODES = ("keep", "wait", "in_place", "retract")
_ROUTES = {
    "/pause": _Route("pause"),
    "/resume": _Route("pause", undo=True),
    "/pause_generation": _Route("pause"),
    "/continue_generation": _Route("pause", undo=True),
    "/sleep": _Route("sleep"),
    "/wake_up": _Route("sleep", undo=True),
    "/release_memory_occupation": _Route("sleep"),
    "/resume_memory_occupation": _Route("sleep", undo=True),
    "/update_weights": _Route("weights"),
    "/update_weights_from_disk": _Route("weights"),
    "/load_lora_adapter": _Route("adapter"),
    "/unload_lora_adapter": _Route("adapter", undo=True),
    "/flush_cache": _Route("cache", undo=True),
    "/reset_prefix_cache": _Route("cache", undo=True),
}
UPDATE_ROUTES = frozenset(_ROUTES)
ARGUMENTS = ("mode", "lora_name", "tags")
# Each names a rank of an NCCL group, or memory of one machine.
UNCOPYABLE_ROUTES = frozenset(
    {
        *("/init_broadcaster", "/init_communicator", "/init_weight_transfer_engine"),
        *("/init_weights_update_group", "/update_named_param", "/update_weights_from_distributed"),
        *("/update_weights_from_ipc", "/update_weights_from_tensor"),
    }
)


def route_of(target: str) -> str:
    """The path, as `UPDATE_ROUTES` has it."""
    return target.partition("?")[0].rstrip("/").removeprefix("/v1")


def target_at(endpoint: Endpoint, target: str) -> str:
    """`target` under the endpoint's own path, which clients that were given a base URL repeat."""
    return target if f"{target}/".startswith(f"{endpoint.path}/") else endpoint.path + target


class Update(msgspec.Struct, frozen=True):
    """A request for every instance.

    Attributes:
        is_verbatim: An endpoint's path is not put before `target`.
        arguments: The `ARGUMENTS`, from its query or its body. The sender reads them, so that the
            pool's own thread never parses what a client has written.
    """

    method: str
    target: str
    headers: list[tuple[str, str]]
    body: bytes | None
    is_verbatim: bool
    timeout: float
    arguments: dict[str, str]

    @property
    def route(self) -> _Route:
        route = route_of(self.target)
        return _ROUTES.get(route) or _Route(route)

    @property
    def holds(self) -> bool:
        """Whether it stops the instances from generating."""
        return self.route.topic in _HOLDS and not self.route.undo

    @property
    def aborts(self) -> bool:
        """Whether it may end the generations that are under way."""
        return self.holds and self.arguments["mode"] not in _GENTLE_MODES

    @property
    def releases(self) -> bool:
        return self.route.topic in _HOLDS and self.route.undo

    def part(self) -> str:
        """Which adapter it is about, or which memory it wakes."""
        if self.route.topic == "adapter":
            return self.arguments["lora_name"]
        return self.arguments["tags"] if self.releases else ""

    def unloading(self) -> Update:
        """What makes room for this one, if it loads an adapter."""
        target = self.target.replace("/load_lora_adapter", "/unload_lora_adapter")
        body = json.dumps({"lora_name": self.part()}).encode()
        return msgspec.structs.replace(self, target=target, body=body)

    def __str__(self) -> str:
        return f"{self.method} {self.target.partition('?')[0][:200]}"


class Entry(NamedTuple):
    number: int
    update: Update
    # How long the slowest instance took over it.
    seconds: float


class Record:
    """The updates that still matter, in their order.

    Undoing ones stay too, since an attached server may come back without having been restarted.
    """

    def __init__(self) -> None:
        self.latest = 0
        self._entries: dict[tuple[str, str], Entry] = {}

    def __iter__(self) -> Iterator[Entry]:
        return iter(list(self._entries.values()))

    def has_room_for(self, update: Update) -> bool:
        own = update.route.topic, update.part()
        others = [entry.update for key, entry in self._entries.items() if key != own]
        size = sum(len(each.body or b"") for each in (*others, update))
        is_small = len(others) < _MOST_ENTRIES + _MOST_UNLOADED and size <= _MOST_RECORD_BYTES
        return is_small or update.route.topic in _HOLDS or update.route.undo

    def add(self, update: Update, seconds: float) -> None:
        self.latest += 1
        topic, part = key = update.route.topic, update.part()
        outdated = [key, (topic, "")] if topic in _HOLDS else [key]
        if topic in _HOLDS and not part:
            outdated = [other for other in self._entries if other[0] == topic]
        if topic == "adapter":
            unloaded = [k for k, e in self._entries.items() if e.update.route == (topic, True)]
            outdated += unloaded[: -_MOST_UNLOADED + 1]
        for other in outdated:
            self._entries.pop(other, None)
        self._entries[key] = Entry(self.latest, update, seconds)
