"""An env's random generators: new numbers for a replacement, and the same for a repeated call."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from envpool_mgr._env.child.attributes import MISSING, Attributes, Place

GLOBALS: dict[str, Any] = {"random": random, "numpy": np.random}
# By a generator's place in the env, or its key above.
States = dict[Place | str, Any]


def reseed(attributes: Attributes, number: int, *, with_globals: bool) -> None:
    """Seeds each generator from its own next draw and `number`, so that a seeded run repeats."""
    own = [attributes.read(place) for place in attributes.generators()]
    for generator in own + list(GLOBALS.values()) * with_globals:
        seed = int(generator.random() * 2**32 + number * 0x9E3779B1) % 2**32
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)
    if with_globals and (torch := sys.modules.get("torch")):
        torch.manual_seed((torch.initial_seed() + number * 0x9E3779B1) % 2**63)


def states(attributes: Attributes, keys: Iterable[Place | str]) -> States:
    return {key: _state_of(_find(attributes, key)) for key in keys}


def moved_since(attributes: Attributes, before: States) -> States:
    """Those of the states that their generators have left."""
    now = states(attributes, before)
    return {key: old for key, old in before.items() if pickle.dumps(old) != pickle.dumps(now[key])}


def restore(attributes: Attributes, wanted: States) -> None:
    for key, state in wanted.items():
        if state and not isinstance(key, str) and _find(attributes, key) is None:
            attributes.set(key, np.random.default_rng())  # as Gymnasium does at its first use
        generator = _find(attributes, key)
        if state and isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif state and generator is not MISSING:
            (getattr(generator, "setstate", None) or generator.set_state)(state)


class Draws:
    """Keeps the states of the generators that an env's resets draw from, to repeat one of those."""

    def __init__(self, attributes: Attributes) -> None:
        self._attributes, self._drawn = attributes, set[Place | str]()
        self._before: States = {}

    def reset_begins(self, *, looks: bool) -> None:
        keys: Iterable[Place | str] = self._drawn
        if looks:
            keys = [*self._attributes.generators(), *GLOBALS]
        self._before = states(self._attributes, keys)

    def reset_ended(self) -> None:
        """For one that `looks`."""
        self._drawn.update(moved_since(self._attributes, self._before))

    def found_by_reset(self) -> States:
        moved = moved_since(self._attributes, self._before)
        return {
            key: state for key, state in self._before.items() if key in self._drawn or key in moved
        }


def _find(attributes: Attributes, key: Place | str) -> Any:
    return GLOBALS[key] if isinstance(key, str) else attributes.read(key)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    getter = getattr(generator, "getstate", None) or getattr(generator, "get_state", None)
    return getter and getter()


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """Without isolation, the global generators are the trainer's too."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
