"""Gives an object saved attributes, and keeps those of its parts that the script may hold too."""

from __future__ import annotations

import dis
import functools
import inspect
from typing import Any

import gymnasium as gym
import numpy as np


def fill_attributes(owner: Any, state: dict[str, Any], done: dict[int, Any]) -> None:
    """`done` has what has taken the place of each saved object, by its `id`.

    An attribute that its owner's methods assign to is replaced. It may point to one of the
    script's constants, such as the present task, which must not be written over.
    """
    assigned, attributes = _assigned_after_init(type(owner)), vars(owner)
    for name, new in state.items():
        is_replaced = name in assigned and not isinstance(new, gym.Space)
        old = None if is_replaced else attributes.get(name)
        attributes[name] = _filled(old, new, done)


def is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def _filled(old: Any, new: Any, done: dict[int, Any]) -> Any:
    if id(new) in done:
        return done[id(new)][0]
    if is_code(old) and is_code(new):
        return old
    kind: Any = type(old)
    if old is new or kind is not type(new):
        return new
    done[id(new)] = old, new  # which keeps `new` alive, and so its id its own
    if kind is np.random.Generator:
        old.bit_generator.state = new.bit_generator.state
    elif hasattr(kind, "load_state_dict"):  # a network, whose optimizer holds its tensors
        old.load_state_dict(new.state_dict())
    elif kind is list:
        old[:] = new
    elif kind is dict:
        spaces = {key: each for key, each in old.items() if isinstance(each, gym.Space)}
        old.clear()
        old.update({key: _filled(spaces.get(key), each, done) for key, each in new.items()})
    elif _is_plain_object(old):
        for name in vars(old).keys() - vars(new).keys():
            del vars(old)[name]
        fill_attributes(old, vars(new), done)
    else:
        done[id(new)] = new, new
    return done[id(new)][0]


def _is_plain_object(value: Any) -> bool:
    """Whether all of its state is in its `__dict__`."""
    kind: Any = type(value)
    is_default = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_native = kind.__new__ is not object.__new__
    return hasattr(value, "__dict__") and is_default and not (has_slots or is_native)


def _assigned_after_init(kind: type) -> set[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    methods = (getattr(each, "fset", each) for name, each in members if name != "__init__")
    functions = (inspect.unwrap(each) for each in methods if inspect.isfunction(each))
    codes = (step for function in functions for step in dis.get_instructions(function))
    return {step.argval for step in codes if step.opname == "STORE_ATTR"}
