"""What a script sets for its whole process, and a bare env would find there."""

from __future__ import annotations

import itertools
import logging
import pickle
import random
import sys
import weakref
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as hashed

# A record's attributes, and the handlers that have had it, by their logger and their class.
Logged = tuple[dict[str, Any], set[tuple[str, str]]]

# Each open wrapper has the lowest number that was free, so that no two envs draw the same.
_numbered = weakref.WeakValueDictionary[int, Any]()


class ScriptSettings(NamedTuple):
    # For each global generator, by its module's name. They follow from the script's own.
    seeds: dict[str, int]
    log_levels: dict[str, int]
    has_log_handlers: bool
    numpy_errors: dict[str, Any]

    @classmethod
    def now(cls, number: int, seed: int | None = None) -> ScriptSettings:
        """It draws nothing from the script's generators."""
        states = {"random": random.getstate(), "numpy.random": np.random.get_state(legacy=False)}
        if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
            states["torch"] = torch.get_rng_state().numpy()  # type: ignore[union-attr]
        seeds = {name: hashed(pickle.dumps((each, number, seed))) for name, each in states.items()}
        loggers = {**logging.root.manager.loggerDict, "": logging.root}.items()
        levels = {name: getattr(each, "level", 0) for name, each in loggers}
        errors = {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")}
        return cls(
            seeds,
            {name: level for name, level in levels.items() if level or not name},
            bool(logging.root.handlers),
            errors,
        )


class Number:
    """It is free again once this is gone."""

    def __init__(self) -> None:
        self.value = next(n for n in itertools.count() if _numbered.setdefault(n, self) is self)


def log_here(logged: Logged) -> None:
    """Passes an env's record to the script's handlers, unless its process has their like."""
    record, handled = logging.makeLogRecord(logged[0]), logged[1]
    logger: logging.Logger | None = logging.getLogger(record.name)
    if not (logger and logger.isEnabledFor(record.levelno) and logger.filter(record)):
        return
    while logger is not None:
        for handler in logger.handlers:
            is_new = (logger.name, type(handler).__name__) not in handled
            if is_new and record.levelno >= handler.level:
                handler.handle(record)
        logger = logger.parent if logger.propagate else None
