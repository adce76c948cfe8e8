"""Keeps a replacement from drawing the numbers that the first env drew, if a factory seeds them."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from envpool_mgr._env.child.attributes import Attributes, Place

_GLOBALS: dict[str, Any] = {"random": random, "numpy": np.random}


def reseed(attributes: Attributes, number: int, *, with_globals: bool) -> None:
    """Seeds each generator from its own next draw and `number`, so that a seeded run repeats."""
    own = [attributes.read(place) for place in attributes.generators()]
    for generator in own + list(_GLOBALS.values()) * with_globals:
        seed = int(generator.random() * 2**32 + number * 0x9E3779B1) % 2**32
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)
    if with_globals and (torch := sys.modules.get("torch")):
        torch.manual_seed((torch.initial_seed() + number * 0x9E3779B1) % 2**63)


class Draws:
    """Keeps the states of the generators that an env's resets draw from, to repeat one of those."""

    def __init__(self, attributes: Attributes) -> None:
        self._attributes, self._drawn = attributes, set[Place | str]()
        self.before_reset: dict[Place | str, Any] = {}

    def reset_begins(self, *, looks: bool) -> None:
        found = self._attributes.generators() if looks else []
        keys: Iterable[Place | str] = [*found, *_GLOBALS] if looks else self._drawn
        self.before_reset = {key: _state_of(self._find(key)) for key in keys}

    def reset_ended(self) -> None:
        """For one that `looks`."""
        for key in {*self.before_reset, *self._attributes.generators()}:
            if pickle.dumps(_state_of(self._find(key))) != pickle.dumps(self.before_reset.get(key)):
                self._drawn.add(key)

    def found_by_reset(self) -> dict[Place | str, Any]:
        return {
            key: state for key, state in self.before_reset.items() if state and key in self._drawn
        }

    def restore(self, states: dict[Place | str, Any]) -> None:
        for key, state in states.items():
            if not isinstance(key, str) and key[1] == "_np_random" and self._find(key) is None:
                self._attributes.set(key, np.random.default_rng())  # as Gymnasium does at first use
            if isinstance(generator := self._find(key), np.random.Generator):
                generator.bit_generator.state = state
            elif setter := getattr(generator, "setstate", None) or getattr(
                generator, "set_state", None
            ):
                setter(state)

    def _find(self, key: Place | str) -> Any:
        return _GLOBALS[key] if isinstance(key, str) else self._attributes.read(key)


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
