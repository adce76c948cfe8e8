"""The wrappers around a guarded env, and the state that each holds in its attributes."""

from __future__ import annotations

import io
import socket
import threading
from typing import Any

from envpool_mgr._env.env import OWN_FIELDS, ResilientEnv
from envpool_mgr._env.saving.filling import fill_attributes, is_code
from envpool_mgr._errors import ConfigError, describe_error
from envpool_mgr._pickling import dumps, loads

# By these names, the wrappers of Gymnasium, PettingZoo and Stable-Baselines3 hold what they wrap.
_LINKS = ("env", "venv", "envs")
# These say how a wrapper was built, and not how far it has got.
_NO_STATE = {"metadata", "render_mode", "spec", "closed", "copy", "env_fns", "class_attributes"}
_NO_STATE |= {*_LINKS, "_metadata", "_cached_spec", "_saved_kwargs"}
_MUST_MATCH = ("observation_space", "action_space", "autoreset_mode")
# These belong to a process, so each wrapper keeps its own.
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, ResilientEnv)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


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
        f"A {type(layer).__name__} cannot be saved or restored. Only ResilientEnv, "
        "ResilientVectorEnv, ResilientVecEnv and our multi-agent envs can, and wrappers around "
        "those in this process."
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
        if not (name in skipped or name in _NO_STATE or is_code(value))
    }


def state_of(layer: Any, layers: list[Any]) -> dict[str, Any]:
    attributes, kept = attributes_of(layer), []
    for name, value in list(attributes.items()):
        try:
            dumps(value, known=layers)
        except Exception as error:
            if not (_is_resource(value) or _is_left_out(layer, name)):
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
    fill_attributes(layer, state, {})


def _is_resource(value: Any) -> bool:
    """A lock says nothing about what else its holder has, but a file's holder is its writer."""
    return isinstance(value, _LOCKS) or (not isinstance(value, dict) and _holds_resource(value))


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
