"""What the user does to an env beside its episodes: reads, writes and calls, by dotted names."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest as hashed

from envpool_mgr._env.child.attributes import Attributes, refill
from envpool_mgr._env.child.connections import Connections
from envpool_mgr._env.child.effects import MethodCalls
from envpool_mgr._env.child.own_changes import OwnChanges
from envpool_mgr._env.digests import digest_of
from envpool_mgr._env.messages import Called, Found, Origin
from envpool_mgr._env.recording import copy_of
from envpool_mgr._env.setup import Change, Effects, Write
from envpool_mgr._errors import ConfigError
from envpool_mgr._pickling import dumps, loads

_IMMUTABLE = (int, float, str, bytes, type(None), type)
_FILLABLE = (np.ndarray, list, dict, set)


class Access:
    """Each public method but `make` is an operation that a worker can run."""

    def __init__(
        self,
        attributes: Attributes,
        own: OwnChanges,
        connections: Connections | None,
        on_change: Callable[[], None],
        *,
        gives_copies: bool,
    ) -> None:
        self._env, self._attributes, self._own = attributes.layers[0], attributes, own
        self._methods = MethodCalls(attributes, own, connections)
        self._on_change, self._gives_copies = on_change, gives_copies

    def is_wrapped(self, module: str, name: str) -> bool:
        kinds = (kind for layer in self._attributes.layers[:-1] for kind in type(layer).__mro__)
        return any((kind.__module__, kind.__qualname__) == (module, name) for kind in kinds)

    def has_attr(self, name: str) -> bool:
        return bool(self._env.has_wrapper_attr(name))

    def get_attr(self, name: str) -> Found:
        value = self._read(name)
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            return Found("function", name=name)
        if not self._gives_copies or isinstance(value, _IMMUTABLE):
            return Found("value", value)
        try:
            data = dumps(value, refused=self._attributes.layers)
        except Exception:
            return Found("object", name=name)
        return Found("copy", data, Origin(os.getpid(), id(value), hashed(data)), name)

    def set_attr(self, name: str, value: Any, force: bool) -> bool:
        before = self._own.look()
        is_set = self._write(name, value, force)
        self._own.accept(before)
        self._on_change()
        return is_set

    def edit(self, name: str, data: bytes, origin: Origin) -> Origin | None:
        """The caller has changed its copy. None if the env has dropped the original since."""
        value, is_same_env = self._read(name), origin.pid == os.getpid()
        if is_same_env and id(value) != origin.identity:
            return None
        if is_same_env and hashed(dumps(value)) != origin.content:
            raise ConfigError(
                f"You have changed your copy of the env's {name!r}, but so has the env since you "
                "read it. Read it again just before you change it."
            )
        before = self._own.look()
        self._fill(name, loads(data))
        self._own.accept(before)
        self._on_change()
        return Origin(os.getpid(), id(value := self._read(name)), hashed(dumps(value)))

    def random_state(self, state: Any = None) -> Any:
        bits = self._env.np_random.bit_generator
        if state is not None:
            bits.state = state
        return bits.state

    def call_method(self, name: str, args: Any, kwargs: Any, or_get: bool) -> Called:
        if not callable(method := self._read(name)) and or_get:
            return Called(self.get_attr(name), Effects(), {})
        given = {**dict(enumerate(args)), **kwargs} if self._gives_copies else {}
        before = {key: _digest(each) for key, each in given.items() if isinstance(each, _FILLABLE)}
        result, effects = self._methods.run(name, lambda: method(*args, **kwargs))
        if result is None or any(effects):
            self._on_change()
        filled = {key: given[key] for key in before if _digest(given[key]) != before[key]}
        for _, own_name in self._own.places_of(result) if self._gives_copies else ():
            with contextlib.suppress(AttributeError):
                if self._read(own_name) is result:  # so that an edit of it reaches the env
                    return Called(self.get_attr(own_name), effects, filled)
        return Called(result, effects, filled)

    def make(self, change: Change) -> None:
        """A change that another env has had."""
        self._own.start_again()
        match change.call:
            case "write", args:
                self._attributes.write(Write(*args))
            case "set_attr", (name, value, _):
                self._write(name, value, True)
            case "edit", (name, value):
                self._fill(name, value)
            case "random_state", (state,):
                self.random_state(state)
            case _, (name, *arguments):
                method, (given, named) = self._read(name), copy_of(arguments)
                self._methods.repeat(lambda: method(*given, **named), change.effects)
        self._on_change()

    def _read(self, name: str) -> Any:
        first, *rest = name.split(".")
        return functools.reduce(getattr, rest, self._env.get_wrapper_attr(first))

    def _write(self, name: str, value: Any, force: bool) -> bool:
        owner, _, last = name.rpartition(".")
        if not owner:
            return self._env.set_wrapper_attr(name, value, force=force) is not False
        if is_set := force or hasattr(self._read(owner), last):
            setattr(self._read(owner), last, value)
        return is_set

    def _fill(self, name: str, value: Any) -> None:
        if not refill(self._read(name), value):
            self._write(name, value, True)


def _digest(value: Any) -> Any:
    try:
        return digest_of(value)
    except Exception:  # the method has put something there that cannot travel back
        return None
