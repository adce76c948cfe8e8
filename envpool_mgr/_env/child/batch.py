"""Gives a vector env the face of a single one, inside its process."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from envpool_mgr._env.child.attributes import layers_of
from envpool_mgr._env.child.bad_rows import CheckedRows, Form, takes_mask
from envpool_mgr._env.faults import Step
from envpool_mgr._env.rows import Info
from envpool_mgr._env.spec.recipe import Check
from envpool_mgr._errors import ConfigError

# The key of the metadata for a `Form`, and of a reset's options for a seed for each row.
FORM, ROW_SEEDS = "envpool_form", "envpool_row_seeds"
# As the first part of an attribute's name, these stand for all rows and, with a number, for one.
ALL_ROWS, ONE_ROW = "all rows", "row "
_NEEDED = ("num_envs", "single_observation_space", "single_action_space")


class MaskedReset(NamedTuple):
    """It is sent as an action, since the batch's episode goes on."""

    seed: Any
    options: dict[str, Any]


def build_batch(factory: Callable[..., Any], check: Check | None, *endpoint: Any) -> Batch:
    return Batch(factory(*endpoint), check)


class Batch(gym.Env[Any, Any]):
    """It has one endless episode. Its observation is the vector env's step, without the info."""

    def __init__(self, env: Any, check: Check | None) -> None:
        self.env, layers = env, layers_of(env)
        if not all(map(self.has_wrapper_attr, _NEEDED)):
            raise ConfigError(
                f"factory must return a gymnasium.vector.VectorEnv; got {env!r}. For a factory of "
                "one env, use ResilientVectorEnv."
            )
        size, self.observation_space, self.action_space = map(self.get_wrapper_attr, _NEEDED)
        self._size, mode = int(size), _mode_of(env)
        form = Form(
            self._size,
            mode,
            self.observation_space,
            self.action_space,
            env.observation_space,
            env.action_space,
            resets_rows=mode is AutoresetMode.DISABLED or takes_mask(layers),
            has_row_envs=isinstance(layers[-1], SyncVectorEnv),
        )
        self.metadata, self.render_mode = {**env.metadata, FORM: form}, env.render_mode
        self.spec = env.spec if isinstance(env.spec, EnvSpec) else None
        self._rows = CheckedRows(env, form, check)
        # A reset repeats the last rewards and flags, so that it fits into shared memory.
        self._rest: tuple[Any, ...] = ()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Info]:
        if options and ROW_SEEDS in options:
            options = dict(options)
            seed, options = options.pop(ROW_SEEDS), options or None
        observations, info = self._rows.reset(seed, options)
        return (observations, *self._rest), info

    def step(self, actions: Any) -> Step:
        if type(actions) is not MaskedReset:
            step = self._rows.step(actions)
            self._rest = step[1:4]
            return tuple(step[:4]), 0.0, False, False, step[4]
        observations, info = self._rows.last, {}  # type: ignore[var-annotated]
        if (mask := actions.options["reset_mask"]).any():
            observations, info = self._rows.reset(actions.seed, copy.copy(actions.options), mask)
        return (observations, *self._rest), 0.0, False, False, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in layers_of(self.env))

    def get_wrapper_attr(self, name: str) -> Any:
        if name == ALL_ROWS:
            return _Names(lambda name: functools.partial(self._call_rows, name), self._set_rows)
        if name.startswith(ONE_ROW):
            env = self.env.unwrapped.envs[int(name.removeprefix(ONE_ROW))]
            return _Names(env.get_wrapper_attr, env.set_wrapper_attr)
        return getattr(self._owner_of(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self._owner_of(name), name, value)
        return True

    def _owner_of(self, name: str) -> Any:
        *wrappers, core = layers_of(self.env)
        return next((wrapper for wrapper in wrappers if hasattr(wrapper, name)), core)

    def _call_rows(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Rows that are no envs of their own share the batch's attributes."""
        if self.has_wrapper_attr("call"):
            return tuple(self.get_wrapper_attr("call")(name, *args, **kwargs))
        value = self.get_wrapper_attr(name)
        return (value(*args, **kwargs) if callable(value) else value,) * self._size

    def _set_rows(self, name: str, values: list[Any]) -> None:
        if self.has_wrapper_attr("set_attr"):
            self.get_wrapper_attr("set_attr")(name, values)
        elif all(value is values[0] or np.array_equal(value, values[0]) for value in values):
            self.set_wrapper_attr(name, values[0])
        else:
            raise ConfigError(f"The rows of {self.env} share one {name!r}, so give them one value.")


class _Names:
    """An object whose attributes are read and written by these functions."""

    def __init__(self, read: Callable[[str], Any], write: Callable[[str, Any], object]) -> None:
        vars(self).update(_read=read, _write=write)

    def __getattr__(self, name: str) -> Any:
        return self._read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._write(name, value)


def _mode_of(env: Any) -> AutoresetMode:
    """Gymnasium's wrappers take a `VectorEnv` that names no mode to have `NextStep`."""
    default = AutoresetMode.NEXT_STEP if isinstance(env, VectorEnv) else None
    if (mode := env.metadata.get("autoreset_mode", default)) is None:
        raise ConfigError(
            f"{env} does not say when it resets a row. In the factory, set its "
            'metadata["autoreset_mode"] to "NextStep", "SameStep" or "Disabled".'
        )
    return AutoresetMode(mode)
