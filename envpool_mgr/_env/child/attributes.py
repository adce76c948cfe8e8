"""Finds, compares and writes the attributes of an env, of its wrappers, and of objects inside."""

from __future__ import annotations

import argparse
import collections
import functools
import inspect
import pickle
import random
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar, cast

import gymnasium as gym
import numpy as np
import xxhash
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv

from envpool_mgr._env.child.sources import is_installed
from envpool_mgr._env.setup import Write
from envpool_mgr._pickling import dumps, loads

# How many wrappers lie around an attribute's owner, and its dotted name there.
Place = tuple[int, str]
# A number or a text stands for itself, and anything else is a `Summary`.
State = dict[Place, Any]

# Beyond these limits a value counts as changed only if it is replaced, or its length changes.
_MOST_PLACES, _MOST_DOTS, _MOST_OBJECTS, _MOST_BYTES = 500, 3, 500, 256 * 2**10
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_PLAIN = frozenset([int, float, bool, complex, str, bytes, type(None)])
_CONTAINERS = (dict, list, set, collections.deque, tuple, frozenset, bytearray)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
MISSING: Any = object()
_Function = TypeVar("_Function")


class Summary(NamedTuple):
    """It holds no reference to its value, whose destructor must run when it would."""

    identity: int
    kind: type
    length: int = 0
    content: int = 0


class Attributes:
    """Those of one env.

    Attributes:
        layers: The wrappers, from the outermost, and then the env itself. If that is a
            `SyncVectorEnv`, the layers of each of its rows follow.
    """

    def __init__(self, env: Any) -> None:
        self.layers, self._too_large = layers_of(env), set[Place]()
        self._own_depths, self._row_depths = range(len(self.layers)), list[range]()
        for row in self.layers[-1].envs if isinstance(self.layers[-1], SyncVectorEnv) else ():
            first = len(self.layers)
            self.layers += layers_of(row)
            self._row_depths.append(range(first, len(self.layers)))
        self._identities = frozenset(map(id, self.layers))
        self._packages = frozenset(
            _package(base) for each in self.layers for base in type(each).__mro__
        )

    def find(self, name: str) -> Place | None:
        """Where `get_wrapper_attr` would find the first part of a dotted name."""
        return self._find(name, self._own_depths)

    def find_all(self, name: str) -> list[Place]:
        """As `find`; or else its place in each row."""
        in_rows = (self._find(name, depths) for depths in self._row_depths)
        return [place] if (place := self.find(name)) else list(filter(None, in_rows))

    def read(self, place: Place) -> Any:
        value = self.layers[place[0]]
        for part in place[1].split("."):
            if (value := getattr(value, part, MISSING)) is MISSING:
                break
        return value

    def set(self, place: Place, value: Any) -> None:
        *path, last = place[1].split(".")
        owner = functools.reduce(getattr, path, self.layers[place[0]])
        delattr(owner, last) if value is MISSING else setattr(owner, last, value)

    def copy(self, place: Place, *, is_in_place: bool) -> Write:
        """Raises if the value cannot be pickled."""
        value = self.read(place)
        data = None if value is MISSING else dumps(value, known=self.layers)
        return Write(*place, data, is_in_place)

    def write(self, write: Write) -> None:
        place, old = write[:2], self.read(write[:2])
        try:  # what is equal stays, with all that refers to it
            is_equal = self.copy(place, is_in_place=False).value == write.value
        except Exception:
            is_equal = False
        new = MISSING if write.value is None else loads(write.value, known=self.layers)
        if not (is_equal or (write.is_in_place and refill(old, new))):
            self.set(place, new)

    def state(self) -> State:
        return {
            place: value if type(value) in _PLAIN else self._summary(place, value)
            for place, value in self.walk()
        }

    def generators(self) -> list[Place]:
        return [place for place, value in self.walk() if issubclass(type(value), GENERATORS)]

    def walk(self) -> Iterator[tuple[Place, Any]]:
        """The nearest come first. No property is called."""
        queue = collections.deque((depth, "", layer) for depth, layer in enumerate(self.layers))
        seen, places, most = set(self._identities), 0, _MOST_PLACES * (1 + len(self._row_depths))
        while queue:
            depth, prefix, owner = queue.popleft()
            if (places := places + len(values := _values_in(owner))) > most and prefix:
                return
            for name, value in values.items():
                yield (depth, prefix + name), value
                is_new = _has_parts(type(value), self._packages) and id(value) not in seen
                if is_new and prefix.count(".") < _MOST_DOTS:
                    seen.add(id(value))
                    queue.append((depth, f"{prefix}{name}.", value))

    def _find(self, name: str, depths: range) -> Place | None:
        first = name.partition(".")[0]
        found = (
            n
            for n in depths
            if inspect.getattr_static(self.layers[n], first, MISSING) is not MISSING
        )
        place = next(found, depths[-1]), name
        return None if self.read(place) is MISSING else place

    def _summary(self, place: Place, value: Any) -> Any:
        kind: Any = type(value)
        length = content = 0
        if issubclass(kind, np.number | np.bool_):
            return value.item()
        if issubclass(kind, _CONTAINERS):
            length = len(value)
        is_whole = _is_readable(kind) and not _has_parts(kind, self._packages)
        is_compared = (
            length or is_whole or issubclass(kind, (np.ndarray, types.FunctionType, *GENERATORS))
        )
        if is_compared and place not in self._too_large:
            try:
                content = _Hasher(self._identities).hash(value)
            except Exception:
                self._too_large.add(place)
        return Summary(id(value), kind, length, content)


def layers_of(env: Any) -> list[Any]:
    """Its wrappers, from the outermost, and then the env itself."""
    layers = [env]
    while (env := _env_inside(env)) is not None and len(layers) < 100:
        layers.append(env)
    return layers


def changed(before: State, after: State) -> list[Place]:
    """Without the parts of an object that was replaced as a whole."""
    if before == after:
        return []
    pairs = (
        (place, before.get(place, MISSING), after.get(place, MISSING)) for place in before | after
    )
    places = {place: None for place, old, new in pairs if old != new and not _are_nan(old, new)}
    return [
        (depth, name)
        for depth, name in places
        if not any((depth, p) in places for p in _parents(name))
    ]


def _are_nan(*values: Any) -> bool:
    return all(value != value for value in values)


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _env_inside(wrapper: Any) -> Any:
    found = (getattr(wrapper, "__dict__", {}).get(name) for name in ("env", "aec_env"))
    return next((x for x in found if hasattr(type(x), "reset") and hasattr(type(x), "step")), None)


def _cached(function: _Function) -> _Function:
    return cast(_Function, functools.lru_cache(maxsize=1024)(cast(Any, function)))


def _package(kind: type) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


@_cached
def _is_readable(kind: type) -> bool:
    """Of the standard library's objects, such as loggers and sockets, few are the env's state."""
    is_standard = _package(kind) in sys.stdlib_module_names
    others: Any = (*_CONTAINERS, *GENERATORS, *_PLAIN, type, np.ndarray, np.generic, EnvSpec)
    return issubclass(kind, _NAMESPACES) or not (is_standard or issubclass(kind, others))


@_cached
def _has_parts(kind: type, packages: frozenset[str]) -> bool:
    """Another library's object is copied whole, since only that library knows how its parts fit."""
    file = str(getattr(sys.modules.get(str(kind.__module__)), "__file__", ""))
    is_envs = _package(kind) in packages or not is_installed(file)
    return issubclass(kind, _NAMESPACES) or (_is_readable(kind) and is_envs)


@_cached
def _names_in_class(kind: type) -> list[str]:
    """Of its slots, and of the data that it shares with its instances."""
    bases = [base for base in kind.__mro__ if _package(base) not in ("gymnasium", "typing")]
    found = {name: inspect.getattr_static(kind, name) for base in bases for name in vars(base)}
    return [
        name
        for name, value in found.items()
        if not name.startswith(("__", "_abc_"))
        and (inspect.ismemberdescriptor(value) or not hasattr(type(value), "__get__"))
    ]


def _values_in(owner: Any) -> dict[str, Any]:
    if isinstance(owner, gym.Space):
        return {"_np_random": getattr(owner, "_np_random", None)}
    kind: Any = type(owner)
    values = {name: getattr(owner, name, MISSING) for name in _names_in_class(kind)}
    own = object.__getattribute__(owner, "__dict__") if kind.__dictoffset__ else {}
    return {name: value for name, value in (values | own).items() if type(name) is str}


def refill(old: Any, new: Any) -> bool:
    """Gives `old` the content of `new`, if that can be done in place."""
    kind: Any = type(old)
    if kind is not type(new):
        return False
    if isinstance(old, np.ndarray) and (old.shape, old.dtype) == (new.shape, new.dtype):
        old[...] = new
    elif isinstance(old, dict | set | list | collections.deque):
        old.clear()
        old.update(new) if isinstance(old, dict | set) else old.extend(new)
    elif _is_readable(kind) and getattr(new, "__dict__", None):
        vars(old).update(vars(new))
    else:
        return False
    return True


class _Hasher(pickle.Pickler):
    """Hashes a value at the pickler's speed. What it cannot look into counts by its identity."""

    def __init__(self, layers: frozenset[int]) -> None:
        super().__init__(types.SimpleNamespace(write=self._write))
        self._layers, self._seen = layers, set[int]()
        self._digest, self._bytes = xxhash.xxh3_64(), 0

    def hash(self, value: Any) -> int:
        self.dump(value)
        return self._digest.intdigest()

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, np.generic):
            return tuple, (value.tobytes(),)
        if is_new := id(value) not in self._seen and id(value) not in self._layers:
            self._seen.add(id(value))
        if len(self._seen) > _MOST_OBJECTS:
            raise OverflowError
        return tuple, ([self._content(value) if is_new else id(value)],)

    def _content(self, value: Any) -> Any:
        kind: Any = type(value)
        if issubclass(kind, np.ndarray):
            if value.nbytes > _MOST_BYTES:
                return id(value)
            return value.shape, xxhash.xxh3_64_intdigest(value.tobytes())
        if issubclass(kind, np.random.Generator):
            return repr(value.bit_generator.state)
        if issubclass(kind, GENERATORS):
            return value.get_state() if kind is np.random.RandomState else hash(value.getstate())
        if issubclass(kind, types.FunctionType):
            return [cell.cell_contents for cell in value.__closure__ or ()]
        if issubclass(kind, _CONTAINERS):
            return list(value.items() if issubclass(kind, dict) else value)
        if hasattr(kind, "detach"):  # a tensor counts its changes
            return id(value), getattr(value, "_version", 0)
        return id(value), list(_values_in(value).values() if _is_readable(kind) else ())

    def _write(self, data: bytes) -> None:
        self._digest.update(data)
        self._bytes += len(data)
        if self._bytes > _MOST_BYTES:
            raise OverflowError
