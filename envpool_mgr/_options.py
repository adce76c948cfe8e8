"""The default time-outs, and checks that name the option when its value is wrong."""

from __future__ import annotations

import math
import numbers
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from envpool_mgr._errors import ConfigError

T = TypeVar("T")

# A backend may replace any of these through its `defaults`.
DEFAULT_TIMEOUTS: Mapping[str, float] = {
    "step_timeout": 30.0,
    "reset_timeout": 180.0,
    "acquire_timeout": 600.0,
    "startup_timeout": 300.0,
    "probe_interval": 2.0,
    "probe_timeout": 2.0,
}

MAX_SLOTS = 10_000
# poll() takes milliseconds in 32 bits, which ends at 24 days.
MAX_SECONDS = 14 * 86400.0


def seconds(option: str, value: Any, *, zero: bool = False, most: float = MAX_SECONDS) -> float:
    """`value` as a duration: positive (or zero, if allowed) and finite."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        duration = float(value)
        if 0 < duration <= most or (zero and duration == 0):
            return duration
    least = "0 or more" if zero else "more than 0"
    raise ConfigError(f"{option} must be seconds, {least} and at most {most:.0f}; got {value!r}.")


def count(option: str, value: Any, *, least: int = 1, most: float = math.inf) -> int:
    """`value` as a whole number from `least` to `most`."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if whole and least <= value <= most:
        return int(value)
    span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    raise ConfigError(f"{option} must be a whole number {span}; got {value!r}.")


def optional(check: Callable[..., T], option: str, value: Any, **limits: Any) -> T | None:
    """None for None, and otherwise what `check` makes of `value`."""
    return None if value is None else check(option, value, **limits)


def pool_name(value: Any) -> str:
    """`value`, if it is fit for a file name."""
    if isinstance(value, str) and re.fullmatch(r"\w[\w .-]{0,63}", value):
        return value
    raise ConfigError(
        "name must be 1 to 64 letters, digits, spaces, '_', '.' or '-', and start with a letter "
        f"or digit; got {value!r}."
    )


@dataclass(frozen=True)
class RecycleLimits:
    """When a healthy process is replaced between episodes. None is no limit."""

    episodes: int | None = None
    age: float | None = None
    memory: int | None = None
    # Only a pool has this one, since it needs the instance's peers.
    slowdown: float | None = None

    @classmethod
    def checked(cls, episodes: Any, age: Any, memory: Any, slowdown: Any = None) -> RecycleLimits:
        # None asks for the backend's default, so infinity is how to switch that off.
        episodes, age, memory = (None if x == math.inf else x for x in (episodes, age, memory))
        if isinstance(memory, float) and memory.is_integer():
            memory = int(memory)  # 8e9 is how people write it
        if not (slowdown is None or (isinstance(slowdown, int | float) and slowdown > 1)):
            raise ConfigError(f"recycle_slowdown must be a factor above 1; got {slowdown!r}.")
        return cls(
            optional(count, "recycle_episodes", episodes),
            optional(seconds, "recycle_age", age),
            optional(count, "recycle_memory", memory, least=2**20),
            None if slowdown == math.inf else slowdown,
        )

    def __bool__(self) -> bool:
        return any((self.episodes, self.age, self.memory, self.slowdown))

    def staggered(self, rng: random.Random) -> RecycleLimits:
        """These limits cut by up to a fifth, so that what started together does not end so."""
        share = rng.uniform(0.8, 1.0)
        return RecycleLimits(
            self.episodes and math.ceil(self.episodes * share),
            self.age and self.age * share,
            self.memory,
        )

    def reached(self, episodes: int, age: float, memory: int) -> str | None:
        """Which limit is reached, in words, if any is."""
        if self.episodes and episodes >= self.episodes:
            return f"ran {episodes} episodes"
        if self.age and age >= self.age:
            return f"ran for {age:.0f} s"
        if self.memory and memory >= self.memory:
            return f"grew to {memory / 1e6:.0f} MB"
        return None
