"""What the wrappers around a guarded env have made of its last step, which we have never seen."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from envpool_mgr._env.child.chance import globals_kept
from envpool_mgr._env.digests import digest_of
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.saving.filling import is_code
from envpool_mgr._env.saving.layers import attributes_of, inside, is_ours, link_of
from envpool_mgr._pickling import dumps, loads

# The observation comes first and the info last, whatever the trainer's convention.
AnyStep = tuple[Any, ...]


def last_step(layer: Any, ours: dict[int, AnyStep], layers: list[Any]) -> AnyStep:
    """`ours` has those of our own wrappers, by their `id`. An unknown observation is None."""
    if id(layer) in ours:
        return ours[id(layer)]
    steps, kind = [last_step(inner, ours, layers) for inner in inside(layer)], type(layer).__name__
    is_begun = any(step[0] is not None for step in ours.values())
    if link_of(layer) == "envs":
        return _of_batch(layer, steps, is_begun)
    observation, *rest = step = steps[0]
    if observation is None and not (is_begun and kind in _FRAME_STACKS):
        return step
    try:
        with globals_kept():
            if kind in _FROM_STATE:
                return copy.deepcopy(_FROM_STATE[kind](layer, observation)), *rest
            return _tried(layer, step, layers)
    except Exception:  # the wrapper needs more than a step to answer
        return None, *rest


def batch_of(space: gym.Space[Any], observations: list[Any]) -> Any:
    if any(each is None for each in observations):
        return None
    return concatenate(space, observations, create_empty_array(space, len(observations)))


def _of_batch(layer: Any, steps: list[AnyStep], is_begun: bool) -> AnyStep:
    """For `SyncVectorEnv` and `DummyVecEnv`, which keep their last observations."""
    zeros = np.zeros(len(steps))
    if not isinstance(layer, gym.vector.VectorEnv):
        observations = layer._obs_from_buf() if is_begun else None
        return observations, zeros, zeros > 0, [step[-1] for step in steps]
    infos: dict[str, Any] = {}
    for index, step in enumerate(steps):
        infos = layer._add_info(infos, step[-1], index)
    observations = copy.deepcopy(vars(layer).get("_observations")) if is_begun else None
    return observations, zeros, zeros > 0, zeros > 0, infos


def _copy_of(layer: Any) -> Any:
    """A shallow one. Some wrappers close their env when they are collected, and it must not."""
    kind: Any = type(layer)
    scratch = object.__new__(type(kind)(kind.__name__, (kind,), {"__del__": lambda self: None}))
    vars(scratch).update(vars(layer))
    return scratch


def _normalized(layer: Any, observation: Any) -> Any:
    scratch = _copy_of(layer)
    scratch.update_running_mean = False
    return (getattr(scratch, "observations", None) or scratch.observation)(observation)


# These keep what they were given, so they know it even if we do not.
_FRAME_STACKS = ("FrameStackObservation", "VecFrameStack")
# Known wrappers whose observation comes from state that a step changes.
_FROM_STATE: dict[str, Callable[[Any, Any], Any]] = {
    "FrameStackObservation": lambda layer, _: batch_of(
        layer.env.observation_space, list(layer.obs_queue)
    ),
    "NormalizeObservation": _normalized,
    "TimeAwareObservation": lambda layer, observation: layer.observation(observation),
    "VecFrameStack": lambda layer, _: layer.stacked_obs.stacked_obs,
    "VecNormalize": lambda layer, observation: layer.normalize_obs(observation),
}


def _tried(layer: Any, step: AnyStep, layers: list[Any]) -> AnyStep:
    """Gives the step to a copy of the wrapper, twice.

    The answer holds if the wrapper has passed the observation on, or has changed none of its
    attributes and has answered the same both times.
    """
    [inner], scratch = inside(layer), _copy_of(layer)
    stand_in = vars(scratch)[link_of(layer)] = _Repeating(inner, step)
    # Nothing that the copy holds may lead to the run: no second name of an env, and no function.
    real = [*layers, *(each.unwrapped for each in layers if isinstance(each, ResilientEnv))]
    copies = {id(layer): scratch, id(inner): stand_in}
    known = [copies.get(id(each), _Repeating(each, ())) for each in real]
    functions = {name: value for name, value in vars(layer).items() if is_code(value)}
    for name, value in (attributes_of(layer) | functions).items():
        try:
            vars(scratch)[name] = loads(dumps(value, known=real), known=known)
        except Exception:  # the copy must not write to the wrapper's file
            vars(scratch)[name] = _Ignoring()

    def pickled_state() -> bytes:
        kept = {k: v for k, v in attributes_of(scratch).items() if not isinstance(v, _Ignoring)}
        return dumps(kept, known=known)

    action, before = _any_action(layer), pickled_state()
    first = scratch.step(action)
    if first[0] is stand_in.given and digest_of(first[0]) == digest_of(step[0]):
        return step
    answer = copy.deepcopy(first)
    if pickled_state() == before and digest_of(scratch.step(action)[0]) == digest_of(answer[0]):
        return tuple(answer)
    return None, *step[1:]


def _any_action(layer: Any) -> Any:
    if callable(space := layer.action_space):
        return {agent: copy.deepcopy(space(agent)).sample() for agent in layer.agents}
    action = copy.deepcopy(space).sample()
    return np.stack([action] * layer.num_envs) if link_of(layer) == "venv" else action


class _Repeating:
    """Stands for an env: each step is the same, and it gives copies of attributes, but no calls."""

    def __init__(self, env: Any, step: AnyStep) -> None:
        self._env, self._step, self.np_random = env, step, np.random.default_rng()
        self.given: Any = None

    def step(self, action: Any = None) -> AnyStep:
        step = copy.deepcopy(self._step)
        self.given = step[0]
        return step

    step_wait = step

    def step_async(self, action: Any) -> None:
        pass

    def get_wrapper_attr(self, name: str) -> Any:
        return _unless_callable(self._env.get_wrapper_attr(name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and (isinstance(self._env, ResilientEnv) or is_ours(self._env)):
            raise AttributeError(name)  # a copy of that would be a working env
        value = getattr(self._env, name)
        return _Repeating(value, self._step) if name in _WAYS_IN else _unless_callable(value)


_WAYS_IN = ("unwrapped", "env", "venv")


def _unless_callable(value: Any) -> Any:
    if callable(value):
        raise TypeError("a call could change the env")
    return copy.deepcopy(value)


class _Ignoring:
    def __getattr__(self, name: str) -> _Ignoring:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> _Ignoring:
        return self

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise TypeError("this is no answer")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exc_info: object) -> None:
        pass
