"""The attributes that move from an env to its replacement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium import wrappers

from envpool_mgr._errors import ConfigError, describe_error
from envpool_mgr._pickling import dumps, loads

# What Gymnasium's own wrappers keep from one episode to the next.
_OF_WRAPPERS = {
    wrappers.NormalizeObservation: ("obs_rms",),
    wrappers.NormalizeReward: ("return_rms", "discounted_reward"),
    wrappers.RecordEpisodeStatistics: (
        "episode_count",
        "time_queue",
        "return_queue",
        "length_queue",
    ),
    wrappers.RecordVideo: ("episode_id", "step_id"),
}
# No reset depends on these, and none changes them.
_BOOKS = {"return_rms", "discounted_reward", *_OF_WRAPPERS[wrappers.RecordEpisodeStatistics]}


class Saved(NamedTuple):
    """Two pickles: what may shape a reset, and the rest."""

    shaping: bytes | None
    books: bytes


class Carried:
    """It is false if the env has nothing to carry."""

    def __init__(self, env: gym.Env[Any, Any], names: Sequence[str]) -> None:
        self._env, self._names = env, names
        # By the wrapper's depth and the attribute's name.
        self._owners: dict[tuple[int, str], Any] = {}
        depth = 0
        while isinstance(env, gym.Wrapper):
            for kind, own in _OF_WRAPPERS.items():
                if isinstance(env, kind):
                    self._owners |= {(depth, name): env for name in own if hasattr(env, name)}
            env, depth = env.env, depth + 1

    def __bool__(self) -> bool:
        return bool(self._owners or self._names)

    def save(self) -> Saved:
        values: dict[Any, Any] = {key: getattr(own, key[1]) for key, own in self._owners.items()}
        for name in self._names:
            if not self._env.has_wrapper_attr(name):
                raise ConfigError(f"carry names {name!r}, but the env has no such attribute.")
            values[name] = self._env.get_wrapper_attr(name)
        books = {key: values.pop(key) for key in self._owners if key[1] in _BOOKS}
        try:
            return Saved(dumps(values), dumps(books))
        except Exception as error:
            raise ConfigError(
                f"carry names {list(self._names)}, which must be picklable: {describe_error(error)}"
            ) from None

    def restore(self, saved: Saved) -> None:
        for key, value in (pair for part in saved if part for pair in loads(part).items()):
            if key in self._owners:
                setattr(self._owners[key], key[1], value)
            elif key in self._names:
                # If the constructor has not made it, it belongs on the env and not on a wrapper.
                owner = self._env if self._env.has_wrapper_attr(key) else self._env.unwrapped
                owner.set_wrapper_attr(key, value)
