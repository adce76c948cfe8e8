"""The wrappers around a guarded env, and the state that each holds in its attributes."""

from __future__ import annotations

import functools
import inspect
import io
import socket
import threading
from typing import Any

import numpy as np

from envpool_mgr._env.env import OWN_FIELDS, ResilientEnv
from envpool_mgr._errors import ConfigError, describe_error
from envpool_mgr._pickling import dumps, loads

# By these names, the wrappers of Gymnasium, PettingZoo and Stable-Baselines3 hold what they wrap.
_LINKS = ("env", "venv", "envs")
# These say how a wrapper was built, and not how far it has got.
_NO_STATE = {"metadata", "render_mode", "spec", "closed", "copy", "env_fns", "class_attributes"}
_NO_STATE |= {*_LINKS, "_metadata", "_cached_spec", "_saved_kwargs"}
_MUST_MATCH = ("observation_space", "action_space", "autoreset_mode")
# These belong to a process, so each wrapper keeps its own.
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()))
_RESOURCES += (type(threading.RLock()), ResilientEnv)


def is_ours(layer: Any) -> bool:
    """Whether it is a vector or multi-agent wrapper of ours, which has these methods.

    `_guarded()` gives its `ResilientEnv`s, and `_own_state()` what it holds beside its public
    attributes, in no class of ours. `_come_to_rest()` ends its calls. `_go_on_from(state, steps)`
    takes that state and each env's last step, and returns them as its own `step` would.
    """
    return hasattr(type(layer), "_go_on_from")


def inside(layer: Any) -> list[Any]:
    if isinstance(layer, ResilientEnv):
        return []
    if is_ours(layer):
        return list(layer._guarded())
    inner = vars(layer)[link := link_of(layer)]
    return list(inner) if link == "envs" else [inner]


def link_of(layer: Any) -> str:
    """The attribute in which a wrapper that is not ours holds what it wraps."""
    for name in _LINKS:
        if getattr(layer, "__dict__", {}).get(name) is not None:
            return name
    raise ConfigError(
        f"A {type(layer).__name__} cannot be saved or restored. It takes a ResilientEnv, one of "
        "our vector or multi-agent wrappers, or a wrapper around those in this process."
    )


def layers_of(env: Any) -> list[Any]:
    """From the outside in."""
    return [env, *(layer for inner in inside(env) for layer in layers_of(inner))]


def attributes_of(layer: Any) -> dict[str, Any]:
    """Those that are its state."""
    if isinstance(layer, ResilientEnv):
        skipped = OWN_FIELDS - {*_MUST_MATCH}
    else:
        skipped = {name for name in vars(layer) if is_ours(layer) and name.startswith("_")}
    return {
        name: value
        for name, value in vars(layer).items()
        if not (name in skipped or name in _NO_STATE or _is_code(value))
    }


def state_of(layer: Any, layers: list[Any]) -> dict[str, Any]:
    attributes, kept = attributes_of(layer), []
    for name, value in list(attributes.items()):
        try:
            dumps(value, known=layers)
        except Exception as error:
            if not (_holds_resource(value) or _is_left_out(layer, name)):
                raise ConfigError(
                    f"{type(layer).__name__}.{name} cannot be pickled, so it cannot be saved: "
                    f"{describe_error(error)}. Put the wrapper inside the factory, or if that is "
                    "no state, give it a __getstate__ that leaves it out."
                ) from error
            kept.append(name)
            del attributes[name]
    return {"kind": _kind(layer), "attributes": dumps(attributes, known=layers), "kept": kept}


def check_alike(layers: list[Any], saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns what each layer is to have as its attributes."""
    were, are = [each["kind"] for each in saved], list(map(_kind, layers))
    if were != are:
        raise ConfigError(f"What was saved is {_shown(were)}, but this is {_shown(are)}.")
    states = []
    for layer, each in zip(layers, saved, strict=True):
        state, ours = loads(each["attributes"], known=layers), attributes_of(layer)
        for name in state.keys() & ours.keys():
            was, now = state[name], ours[name]
            if name.lstrip("_") in _MUST_MATCH and was != now:
                raise ConfigError(f"What was saved has the {name} {was}, but this has {now}.")
        states.append(state | {name: ours[name] for name in each["kept"] if name in ours})
    return states


def put_state(layer: Any, state: dict[str, Any]) -> None:
    for name in attributes_of(layer).keys() - state.keys():
        del vars(layer)[name]
    done: dict[int, Any] = {}
    vars(layer).update({k: _filled(vars(layer).get(k), v, done) for k, v in state.items()})


def _filled(old: Any, new: Any, done: dict[int, Any]) -> Any:
    """`old` with the content of `new` where that can be, since the script may hold it too."""
    kind: Any = type(old)
    if _is_code(old) and _is_code(new):
        return old
    if old is new or kind is not type(new) or id(old) in done or id(new) in done:
        return done[id(new)][0] if id(new) in done else new
    done[id(new)] = done[id(old)] = old, new  # which keeps both alive, and so their ids apart
    if kind is np.random.Generator and type(old.bit_generator) is type(new.bit_generator):
        old.bit_generator.state = new.bit_generator.state
    elif hasattr(kind, "copy_") and old.shape == new.shape:  # an optimizer may hold a tensor
        old.data.copy_(new)
    elif kind is list:
        pairs = zip(old, new, strict=False)
        old[:] = [_filled(*pair, done) for pair in pairs] + new[len(old) :]
    elif isinstance(old, dict) or _is_plain_object(old):
        ours, theirs = (old, new) if isinstance(old, dict) else (vars(old), vars(new))
        items = {key: _filled(ours.get(key), value, done) for key, value in theirs.items()}
        ours.clear()
        ours.update(items)
    else:
        del done[id(old)], done[id(new)]
        return new
    return old


def _is_plain_object(value: Any) -> bool:
    """Whether all of its state is in its `__dict__`."""
    kind: Any = type(value)
    is_default = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_native = kind.__new__ is not object.__new__
    return hasattr(value, "__dict__") and is_default and not (has_slots or is_native)


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def _holds_resource(value: Any, depth: int = 4) -> bool:
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return isinstance(value, _RESOURCES) or (
        depth > 0 and any(_holds_resource(part, depth - 1) for part in parts.values())
    )


def _is_left_out(layer: Any, name: str) -> bool:
    state = layer.__getstate__() if hasattr(type(layer), "__getstate__") else None
    return isinstance(state, dict) and state.get(name) is None


def _kind(layer: Any) -> str:
    return "ResilientEnv" if isinstance(layer, ResilientEnv) else type(layer).__name__


def _shown(kinds: list[str]) -> str:
    counts = {kind: kinds.count(kind) for kind in kinds}
    return " around ".join(kind if n == 1 else f"{n} {kind}s" for kind, n in counts.items())
