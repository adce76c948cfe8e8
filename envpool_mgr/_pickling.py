"""Pickles the user's code and data for another process of ours."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

import cloudpickle

from envpool_mgr._errors import ConfigError, describe_error, require_private

require_private(cloudpickle.cloudpickle, "_class_setstate", "cloudpickle")

# Classes that this process has whole.
_known: weakref.WeakSet[type] = weakref.WeakSet()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    refused: Sequence[object]

    def reducer_override(self, obj: Any) -> Any:
        if self.refused and any(obj is each for each in self.refused):
            raise pickle.PicklingError(f"it refers to {obj!r}")
        if isinstance(obj, type | types.FunctionType) and isinstance(obj.__module__, str):
            _send_by_value_unless_importable(obj.__module__)
        if isinstance(obj, type):
            _known.add(obj)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    known: Sequence[object]

    def persistent_load(self, place: int) -> object:
        return self.known[place]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_fill_once, found) if name == "_class_setstate" else found


def _fill_once(fill: Any, kind: type, state: Any) -> type:
    # A class that was sent by value comes back as the same class, and cloudpickle would then
    # overwrite its attributes and methods with the other process's copies.
    if kind not in _known:
        fill(kind, state)
        _known.add(kind)
    return kind


@functools.lru_cache(maxsize=4096)
def _send_by_value_unless_importable(name: str) -> None:
    # cloudpickle knows this only of __main__. It holds too for the user's script as a spawned
    # worker sees it (__mp_main__), and for a module that was loaded from a path.
    module = sys.modules.get(name)
    if name == "__main__" or not str(getattr(module, "__file__", "")).endswith(".py"):
        return
    package = name.partition(".")[0]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    if not any(finder.find_spec(package, None) for finder in finders):
        cloudpickle.register_pickle_by_value(module)


def dumps(value: object, *, known: Sequence[object] = (), refused: Sequence[object] = ()) -> bytes:
    """The `known` objects are not copied: `loads` puts its own in their places.

    Raises if the value refers to one of the `refused`.
    """
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.refused = refused
    if known:
        places = {id(each): place for place, each in enumerate(known)}
        pickler.persistent_id = lambda each: places.get(id(each))
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes | bytearray, *, known: Sequence[object] = ()) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.known = known
    return unpickler.load()


def pickled(option: str, value: object) -> bytes:
    """As `dumps`, but raises a `ConfigError` that names the option."""
    try:
        return dumps(value)
    except Exception as error:
        raise ConfigError(
            f"{option} cannot be pickled, and another process needs it: {describe_error(error)}. "
            "Create such objects inside the function, not outside it."
        ) from error
