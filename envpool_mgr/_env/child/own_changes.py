"""Tells what an env changes by itself from what its user changes, and what of that lasts.

It compares the env's attributes between the user's calls, and around resets: always at first, and
then for a small share of the time. That tells a connection's counters from the user's settings, and
finds the names for `carry`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import numbers
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from envpool_mgr._env.child.attributes import GENERATORS, Attributes, Place, State, Summary, changed
from envpool_mgr._env.digests import digest_of
from envpool_mgr._env.setup import Write


@dataclasses.dataclass
class _History:
    """Of one attribute, over the resets that were looked at."""

    # As each of the latest has left it.
    values: deque[Any] = dataclasses.field(default_factory=lambda: deque(maxlen=6))
    has_moved: bool = False
    resets: int = 0
    left_alone: int = 0

    def add(self, before: Any, after: Any) -> None:
        if self.values:
            self.has_moved |= after != self.values[-1]
            self.resets, self.left_alone = self.resets + 1, self.left_alone + (before == after)
        elif isinstance(before, numbers.Real) and before != after:
            self.values.append(before)  # as the constructor has left it
        self.values.append(after)

    @property
    def lasts(self) -> bool:
        """Whether resets leave it alone or count it on, and do not draw it anew."""
        sizes = [each[1] if type(each) is tuple else each for each in self.values]
        are_numbers = all(isinstance(size, numbers.Real) for size in sizes)
        moves = [float(b) - float(a) for a, b in itertools.pairwise(sizes)] if are_numbers else []
        is_even = len(moves) >= 2 and len(set(moves)) == 1 and moves[0] != 0
        is_one_way = len(moves) >= 5 and (min(moves) >= 0 or max(moves) <= 0) and any(moves)
        return self.has_moved and (is_even or is_one_way or self.left_alone >= 0.75 * self.resets)


class OwnChanges:
    """Call `look` before whatever the user does to the env, and `accept` after it.

    Attributes:
        places: All that the env has been seen to change by itself.
    """

    def __init__(self, attributes: Attributes) -> None:
        self._attributes, self.places = attributes, set[Place]()
        self._last: State | None = None
        self._histories = defaultdict[Place, _History](_History)

    def look(self) -> State:
        last, self._last = self._last, self._attributes.state()
        self.places.update(changed(last, self._last) if last else ())
        return self._last

    def accept(self, before: State) -> State:
        self._last = self._attributes.state()
        for place in changed(before, self._last):
            self._histories.pop(place, None)
        return self._last

    def start_again(self) -> None:
        """After changes that nobody has looked at."""
        self._last = None
        self._histories.clear()

    def places_of(self, value: Any) -> list[Place]:
        """Where that very object was at the last look."""
        found = (self._last or {}).items()
        return [at for at, each in found if type(each) is Summary and each.identity == id(value)]

    def files(self) -> list[Place]:
        """Where the env had open files at the last look."""
        found = (self._last or {}).items()
        return [
            at for at, each in found if type(each) is Summary and issubclass(each.kind, io.IOBase)
        ]

    def kept_options(self, before: State, options: Any) -> list[Write]:
        """After a reset: where it has stored one of its options, which the user has thus set."""
        attributes, writes = self._attributes, []
        given = list(_leaves(options)) if isinstance(options, dict) else []
        for place in changed(before, attributes.state()) if given else ():
            value = attributes.read(place)
            parts = list(value.items()) if type(value) is dict else []
            is_stored = any(_is_same(value, each) for _, each in given)
            if is_stored or any(
                k == key and _is_same(v, each) for k, v in parts for key, each in given
            ):
                with contextlib.suppress(Exception):  # then it is named as forgotten
                    writes.append(attributes.copy(place, is_in_place=not is_stored))
                    self._histories.pop(place, None)
        return writes

    def lasting(self, before: State) -> list[str]:
        """After a reset that has found `before`: what a new env would lack, by name."""
        after, layers = self.look(), self._attributes.layers
        for place, value in after.items():
            is_ours = type(layers[place[0]]).__module__.startswith(("gymnasium.", "envpool_mgr"))
            if not (is_ours or (type(value) is Summary and issubclass(value.kind, GENERATORS))):
                self._histories[place].add(_content(before.get(place)), _content(value))
        found = (place for place in after if place in self.places and place in self._histories)
        return list(dict.fromkeys(place[1] for place in found if self._histories[place].lasts))


def _content(value: Any) -> Any:
    return tuple(value[1:]) if type(value) is Summary else value


def _leaves(options: dict[Any, Any], depth: int = 2) -> Iterator[tuple[Any, Any]]:
    for key, value in options.items():
        yield key, value
        if depth and type(value) is dict:
            yield from _leaves(value, depth - 1)


def _is_same(value: Any, option: Any) -> bool:
    is_plain = type(value) is type(option) and isinstance(value, int | float | str | np.ndarray)
    return value is option or (is_plain and bool(digest_of(value) == digest_of(option)))
