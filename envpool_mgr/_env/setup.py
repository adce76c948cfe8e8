"""How the user has left an env: all that a new one is told, to be the same."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from envpool_mgr._env.digests import digest_of

# Of each method, the latest calls are kept up to these limits.
MOST_CALLS, _MOST_BYTES = 1000, 64 * 2**20


class Call(NamedTuple):
    """A method of `InnerEnv`, and its arguments."""

    operation: str
    args: tuple[Any, ...] = ()


class Write(NamedTuple):
    """A copy of an attribute that a method has changed."""

    # How many wrappers lie around its owner.
    depth: int
    # It has dots if the attribute lies in an object inside the env.
    name: str
    # A pickle, or None if the attribute was deleted.
    value: bytes | None
    # The list, dict or array itself was changed, which other objects may share.
    is_in_place: bool = False


class Effects(NamedTuple):
    """What a call of a method has done."""

    writes: tuple[Write, ...] = ()
    # It has given the simulator an order, or has changed something that cannot be copied.
    is_order: bool = False
    # It has drawn from a random generator of the env, which matters only to a replay.
    has_drawn: bool = False
    # The generators that it has drawn from, as it found them.
    chance: Any = None


class Change(NamedTuple):
    """A call of `set_attr`, `edit`, `write` or `call_method`, to be made on each new env."""

    call: Call
    # A later change with the same key makes this one needless.
    key: Hashable = None
    # Of a method's call. Its writes are made only where to repeat it has changed nothing.
    effects: Effects = Effects()
    size: int = 0

    @property
    def method(self) -> str | None:
        return self.call.args[0] if self.call.operation == "call_method" else None

    def is_like(self, other: Change) -> bool:
        try:
            return self is other or bool(digest_of(self.call) == digest_of(other.call))
        except Exception:  # without isolation, a value need not be picklable
            return False


class Carried(NamedTuple):
    """Pickles of what the env changes by itself, and passes on."""

    # What a reset may depend on.
    state: bytes | None
    # What no reset reads or changes.
    statistics: bytes


def is_setter(method: str) -> bool:
    return method.rpartition(".")[2].lstrip("_").startswith("set")


def attribute_change(name: str, value: Any) -> Change:
    return Change(Call("set_attr", (name, value, True)), name)


def write_change(write: Write) -> Change:
    return Change(Call("write", write), write[:2])


def changes_of(call: Call, effects: Effects) -> list[Change]:
    """What brings about the effects of a method's call in another env."""
    name, args, kwargs = call.args
    copies = list(map(write_change, effects.writes))
    if not (effects.is_order or is_setter(name)):
        return copies
    key, size = None, size_of(call.args)
    if is_setter(name) and copies and not effects.is_order and len(args) + len(kwargs) == 1:
        key = (name, *(copy.key for copy in copies))
    elif is_setter(name) and (args or kwargs):
        key = (name, _identity_of(call.args))
    if effects.is_order:
        return [Change(call, key, effects, size)]
    return [Change(call, key, Effects(chance=effects.chance), size), *copies]


class Setup(NamedTuple):
    """It never changes, so a recording or a standby can keep the one that it began with."""

    changes: tuple[Change, ...] = ()
    carried: Carried | None = None
    # The methods of which some orders are gone, since there were too many.
    incomplete: frozenset[str] = frozenset()

    def then(self, later: Iterable[Change]) -> Setup:
        """With these changes too, and without those that they make needless."""
        kept, incomplete = list[Change](), set(self.incomplete)
        written, called, totals = set[Hashable](), set[Hashable](), dict[str, tuple[int, int]]()
        for change in reversed((*self.changes, *later)):
            seen = written if (method := change.method) is None else called
            if change.key is not None and change.key in seen:
                continue
            seen.add(change.key)
            if method is not None:
                calls, size = totals.get(method, (0, 0))
                if calls >= MOST_CALLS or size >= _MOST_BYTES:
                    incomplete.update([method] * change.effects.is_order)
                    continue
                totals[method] = calls + 1, size + change.size
                written.clear()  # it must find the attributes as it first did
            kept.append(change)
        return Setup(tuple(reversed(kept)), self.carried, frozenset(incomplete))

    def since(self, made: tuple[Change, ...]) -> tuple[Change, ...] | None:
        """What an env that has had `made` still needs. None if it has had one that we lack."""
        if made is self.changes:
            return ()
        pairs = list(zip(made, self.changes, strict=False))
        same = next((n for n, (had, ours) in enumerate(pairs) if not had.is_like(ours)), len(pairs))
        keys = {change.key for change in self.changes[same:]} - {None}
        return self.changes[same:] if all(had.key in keys for had in made[same:]) else None

    def gives_same_reset(self, other: Setup) -> bool:
        states = [each.carried and each.carried.state for each in (self, other)]
        return self.since(other.changes) == () and states[0] == states[1]


def size_of(value: Any, depth: int = 8) -> int:
    """About how many bytes it holds."""
    if isinstance(value, Mapping | tuple | list) and depth:
        items = value.values() if isinstance(value, Mapping) else value
        return sys.getsizeof(value) + sum(size_of(item, depth - 1) for item in items)
    return sys.getsizeof(value) + (0 if type(value) is np.ndarray else getattr(value, "nbytes", 0))


def _identity_of(arguments: Any) -> Hashable:
    try:
        return repr(digest_of(arguments))
    except Exception:  # as in `is_like`
        return object()
