"""What an env tells its wrapper, beside the result of a `Call`."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypedDict

from envpool_mgr._env.faults import Symptom
from envpool_mgr._env.recording import Snapshot
from envpool_mgr._env.setup import Carried, Effects, Write

# A step for `step` and `reset`, a tuple of the result for any other operation, or what went wrong.
Answer = tuple[Any, ...] | Symptom
# The file and the text of each of the user's modules, by the module's name.
Sources = dict[str, tuple[str, bytes]]


class Origin(NamedTuple):
    """Of the original of a copy: its process, its `id` there, and a hash of its pickle."""

    pid: int
    identity: int
    content: int


class Found(NamedTuple):
    """An attribute. A "copy" comes pickled. A "function" and an "object" stay in the env."""

    kind: Literal["value", "copy", "function", "object"]
    value: Any = None
    origin: Origin | None = None
    name: str = ""


class Called(NamedTuple):
    # If it is one of the env's attributes, a `Found`.
    result: Any
    effects: Effects
    # The arguments that the method has changed, by their position or name.
    filled: dict[int | str, Any]


class News(TypedDict, total=False):
    """It comes with the next answer, and the latest of each kind counts."""

    carried: Carried
    # With `resume`: what was carried as the last reset began, and this episode's last snapshot.
    carried_before: Carried | None
    snapshot: Snapshot | None
    # Where the last reset has stored its options.
    kept_options: list[Write]
    # The names of what the env keeps from one episode to the next, and does not carry.
    uncarried: list[str]
