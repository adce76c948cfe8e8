"""Plays a few episodes on any env, and keeps what is needed to compare each answer."""

import copy
import numbers
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from envpool_mgr._env.digests import digest_of
from envpool_mgr._errors import describe_error

# The env's process looks for lasting attributes at each of so many first resets.
EPISODES = 8
EPISODE_SECONDS = 0.5
_EPISODE_STEPS = 200
_STEP_PARTS = ("observation", "reward", "terminated", "truncated", "info")


class Answer(NamedTuple):
    where: str
    # By a path such as "info['lives']".
    parts: dict[str, object]


@dataclass
class Trace:
    answers: list[Answer] = field(default_factory=list)
    # Those of each episode.
    actions: list[list[Any]] = field(default_factory=list)
    # What the env has raised, which has ended the trace.
    error: str | None = None

    def add(self, where: str, **values: Any) -> None:
        parts = (part for name, value in values.items() for part in _parts(name, value))
        self.answers.append(Answer(where, dict(parts)))


def trace_of(env: gym.Env[Any, Any], seed: int, actions: list[list[Any]] | None) -> Trace:
    """Without `actions` it draws them, and leaves an episode that takes too long.

    A guarded env's trace ends before its first fault.
    """
    trace, space = Trace(), copy.deepcopy(env.action_space)
    space.seed(seed)
    where = "the start"
    trace.add(where, observation_space=repr(env.observation_space), action_space=repr(space))
    try:
        for episode in range(1, 1 + (EPISODES if actions is None else len(actions))):
            where = f"the reset of episode {episode}"
            trace.actions.append([])
            observation, info = env.reset(seed=seed if episode == 1 else None)
            if getattr(env, "last_fault", None):
                return trace
            trace.add(where, observation=observation, info=info)
            for action in _drawn(space) if actions is None else actions[episode - 1]:
                trace.actions[-1].append(copy.deepcopy(action))
                where = f"step {len(trace.actions[-1])} of episode {episode}"
                step = env.step(copy.deepcopy(action))
                if getattr(env, "last_fault", None):
                    return trace
                trace.add(where, **dict(zip(_STEP_PARTS, step, strict=True)))
                if step[2] or step[3]:
                    break
    except Exception as error:
        trace.error = describe_error(error)
        trace.add(where, error=type(error).__name__)
    return trace


def _drawn(space: gym.Space[Any]) -> Iterator[Any]:
    deadline = time.monotonic() + EPISODE_SECONDS
    for _ in range(_EPISODE_STEPS):
        yield space.sample()
        if time.monotonic() > deadline:
            return


def _parts(path: str, value: Any) -> Iterator[tuple[str, object]]:
    """Of an object that is no plain data, only the type: equal ones need not pickle alike."""
    is_data = isinstance(value, numbers.Number | str | bytes | np.generic | np.ndarray)
    content = digest_of(value) if is_data or hasattr(value, "detach") else None
    form = [str(getattr(value, name, "")) for name in ("dtype", "shape")]
    yield path, (type(value).__name__, *form, content)
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(f"{path}[{key!r}]", item)
