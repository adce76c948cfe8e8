"""Gives an env of the old Gym API the face of a Gymnasium one.

Shimmy does not serve here: it needs a `seed` method, which many such envs lack, takes only Gym's
own spaces, which half-ported ones no longer use, and sets attributes on itself and not on the env.
"""

from __future__ import annotations

import inspect
import random
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api

from envpool_mgr._errors import ConfigError


def as_gymnasium(env: Any) -> gym.Env[Any, Any]:
    """`env` itself if it has today's API. Raises `ConfigError` if it is no env at all."""
    if not all(hasattr(env, name) for name in ("reset", "step")) or isinstance(env, type):
        raise ConfigError(f"factory must return a gymnasium.Env; got {env!r}.")
    if _is_batched(env):
        raise ConfigError(
            f"factory must return one env, and {type(env).__name__} is a batch of them. Give "
            "this factory to ResilientBatchEnv, or a factory of one env to ResilientVectorEnv."
        )
    for name in ("observation_space", "action_space"):
        if as_space(getattr(env, name, None)) is None:
            raise ConfigError(
                f"The env's {name} must be a space; got {getattr(env, name, None)!r}."
            )
    if isinstance(env, gym.Env) and isinstance(env.observation_space, gym.Space):
        parameters = inspect.signature(env.unwrapped.reset).parameters.values()
        if any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
            return env
    return _OldGymEnv(env)


def as_space(space: Any) -> gym.Space[Any] | None:
    """Gymnasium's form of one of its own spaces or of Gym's, and None for anything else."""
    if isinstance(space, gym.Space):
        return space
    kinds = {kind.__name__ for kind in type(space).__mro__ if kind.__module__.startswith("gym.")}
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple([_part(part) for part in space.spaces])
    if "Dict" in kinds:
        return spaces.Dict([(key, _part(part)) for key, part in space.spaces.items()])
    return None


def as_metadata(metadata: Any) -> dict[str, Any]:
    """Metadata with `render_modes`, which Gym spelled with a dot."""
    found = dict(metadata) if isinstance(metadata, dict) else {}
    return {"render_modes": found.pop("render.modes", []), **found}


def _is_batched(env: Any) -> bool:
    if isinstance(env, gym.vector.VectorEnv) or hasattr(env, "step_wait"):
        return True
    core = getattr(env, "unwrapped", env)  # simulators on a GPU batch inside a plain `Env`
    return hasattr(core, "single_observation_space") and getattr(core, "num_envs", 1) > 1


def _part(space: Any) -> gym.Space[Any]:
    converted = as_space(space)
    if converted is None:
        raise ConfigError(f"Gymnasium has no match for the space {space!r}.")
    return converted


class _OldGymEnv(gym.Env[Any, Any]):
    def __init__(self, env: Any) -> None:
        self.env = env
        self._core = getattr(env, "unwrapped", env)
        self._takes_seed = "seed" in inspect.signature(self._core.reset).parameters
        self.observation_space = _part(env.observation_space)
        self.action_space = _part(env.action_space)
        self.metadata = as_metadata(getattr(env, "metadata", None))
        self.render_mode = getattr(env, "render_mode", None)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self._takes_seed:
            result = self.env.reset(seed=seed, **({"options": options} if options else {}))
            has_info = type(result) is tuple and len(result) == 2 and isinstance(result[1], dict)
            return result if has_info else (result, {})
        if options:
            raise ConfigError("This env has the old Gym API, whose reset takes no options.")
        if seed is not None:
            # Such envs mostly draw from the global generators, whatever their seed method does.
            random.seed(seed)
            np.random.seed(seed % 2**32)
            if callable(getattr(self._core, "seed", None)):
                self._core.seed(seed)
        return self.env.reset(), {}

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if len(result) == 4:
            result = (*result[:3], dict(result[3] or {}))
        return convert_to_terminated_truncated_step_api(result)

    def render(self) -> Any:
        takes_mode = self.render_mode and "mode" in inspect.signature(self._core.render).parameters
        return self.env.render(mode=self.render_mode) if takes_mode else self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.env, name) or hasattr(self._core, name)

    def get_wrapper_attr(self, name: str) -> Any:
        if name == "unwrapped":
            return self._core
        return getattr(self.env if hasattr(self.env, name) else self._core, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if name == "render_mode":
            self.render_mode = value
        elif not (force or self.has_wrapper_attr(name)):
            return False
        setattr(self._core if hasattr(self._core, name) else self.env, name, value)
        return True
