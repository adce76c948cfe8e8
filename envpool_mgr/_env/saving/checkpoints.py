"""Saves and restores one of our wrappers, with all of the user's that lie around it.

The attributes of the user's wrappers are saved, other than functions and what holds an open file.
An object that a wrapper keeps from its constructor on, such as a curriculum, is restored in place.
"""

from __future__ import annotations

from typing import Any

from envpool_mgr._env.env import ResilientEnv, restore_all
from envpool_mgr._env.saving.last_step import last_step
from envpool_mgr._env.saving.layers import check_alike, is_ours, layers_of, put_state, state_of
from envpool_mgr._errors import ConfigError, describe_error
from envpool_mgr._pickling import loads, pickled

FORMAT_VERSION = 1
_VERSION_KEY = "envpool_mgr_format"


def save(env: Any) -> dict[str, Any]:
    """A picklable value from which `restore` makes the same state, in mid-episode too.

    `env` is one of our wrappers with `resume=True`, or any wrapper around such. Call it between
    steps. It does not change the run.

    Raises:
        ConfigError: It lacks `resume=True`, or a wrapper has state that cannot be pickled.
        EnvPoolError: A call is under way, or the episode cannot be replayed.
    """
    layers = layers_of(env)
    own = [layer._own_state() for layer in layers if is_ours(layer)]
    return {
        _VERSION_KEY: FORMAT_VERSION,
        "envs": [each._save() for each in layers if isinstance(each, ResilientEnv)],
        "own": pickled("The last observation", own),
        "layers": [state_of(layer, layers) for layer in layers],
    }


def restore(env: Any, saved: dict[str, Any]) -> tuple[Any, Any]:
    """Brings `env` to the state that was saved, by a replay on a fresh instance.

    `env` must be built as the saved one was, in any process. Returns the last observation and
    info. The observation is None if there was none, or if a wrapper of yours makes it from state
    that we cannot read. Like any pickle, `saved` must come from somebody whom you trust.

    Raises:
        ConfigError: `saved` is not of such an env, which is then left as it was.
        EnvPoolError: The replay differs. The env is left with no episode, until a `reset`.
    """
    layers = layers_of(env)
    envs = [each for each in layers if isinstance(each, ResilientEnv)]
    version = saved.get(_VERSION_KEY) if isinstance(saved, dict) else None
    if type(version) is not int:
        raise ConfigError(f"saved must be what save() gave; got a {type(saved).__name__}.")
    if version > FORMAT_VERSION:
        raise ConfigError("It was saved by a newer release. Upgrade envpool-mgr.")
    try:
        stored, own = [loads(data) for data in saved["envs"]], loads(saved["own"])
        states = check_alike(layers, saved["layers"])
    except ConfigError:
        raise
    except Exception as error:  # a pickle's own code may raise anything
        raise ConfigError(f"What was saved cannot be read: {describe_error(error)}") from error

    ours = [layer for layer in layers if is_ours(layer)]
    for layer in ours:
        layer._come_to_rest()
    steps = dict(zip(map(id, envs), restore_all(envs, stored), strict=True))
    for layer, state in zip(layers, states, strict=True):
        put_state(layer, state)
    for layer, state in zip(ours, own, strict=True):
        steps[id(layer)] = layer._go_on_from(state, [steps[id(each)] for each in layer._guarded()])
    observation, *_, info = last_step(env, steps, layers)
    return observation, info
