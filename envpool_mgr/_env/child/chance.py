"""Keeps a replacement from drawing the numbers that the first env drew, if a factory seeds them."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from envpool_mgr._env.child.attributes import GENERATORS, Attributes


def reseed(attributes: Attributes, number: int, *, with_globals: bool) -> None:
    """Seeds each generator from its own next draw and `number`, so that a seeded run repeats."""
    generators: list[Any] = [each for _, each in attributes.walk() if isinstance(each, GENERATORS)]
    for generator in generators + [random, np.random] * with_globals:
        seed = int(generator.random() * 2**32 + number * 0x9E3779B1) % 2**32
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)
    if with_globals and (torch := sys.modules.get("torch")):
        torch.manual_seed((torch.initial_seed() + number * 0x9E3779B1) % 2**63)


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
