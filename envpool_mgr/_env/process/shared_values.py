"""Carries values one way between two processes, through shared memory where it can.

The layout is learned from the values and not from a space, so what arrives is exactly what was
sent: the same containers, key order, scalar types and dtypes. Anything else is pickled.
"""

from __future__ import annotations

import functools
import itertools
import mmap
import os
import struct
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from envpool_mgr._pickling import dumps, loads

# ("scalar",), ("array", dtype, shape, order) or (container type, keys or None, items' layouts).
Layout = tuple[Any, ...]
# A pickled value, and the layout to use from now on if that changes.
Pickled = tuple[bytes, Layout | None]
# The keys and indices that lead to a part of a value.
Path = tuple[Any, ...]
Arrays = dict[Path, np.ndarray[Any, Any]]

# An array of this size can be sent to other memory than a bank.
LARGE_BYTES = 128 * 2**10

_MAX_ITEMS = 256
_MAX_DEPTH = 16
_ALIGN = 64
_FLOAT, _INT = struct.Struct("Bd"), struct.Struct("Bq")
_STEP, _STEP_TAG = struct.Struct("Bd??"), 255
_INTEGERS = (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
# A scalar is stored with its place in this list, so its type may change from step to step.
_SCALARS: list[tuple[Any, struct.Struct]] = [
    *((kind, _FLOAT) for kind in (float, np.float16, np.float32, np.float64)),
    *((kind, _INT) for kind in (int, bool, *_INTEGERS)),
    (np.bool_, struct.Struct("B?")),
]
_SCALAR_TAGS = {kind: (tag, form.pack_into) for tag, (kind, form) in enumerate(_SCALARS)}


@dataclass(frozen=True, slots=True)
class _Cell:
    """`put` returns False, and may have written part, if the value does not fit."""

    put: Callable[[Any], bool]
    get: Callable[[], Any]
    # As `get`, but its arrays are the shared memory itself.
    lend: Callable[[], Any]


class SharedValues:
    """One side calls `put`, and the other passes each result, in order, to `get`.

    Values go into two banks in turn. A writer that dies half way leaves the last value whole.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._banks: list[_Cell] = []
        self._turn = 0
        self._misfit: Layout | None = None
        self._pickled: bytes | None = None
        self._elsewhere: tuple[Arrays, Arrays] = {}, {}

    def aim(self, arrays: Arrays) -> Arrays:
        """Large parts of the next value go into these, if they fit. Both sides must say so.

        It holds for that bank until the dict that it returns is cleared.
        """
        (elsewhere := self._elsewhere[self._turn ^ 1]).update(arrays)
        return elsewhere

    def put(self, value: Any) -> Pickled | None:
        """Returns None if the value is in shared memory."""
        turn = self._turn ^ 1
        if self._banks and self._banks[turn].put(value):
            self._turn = turn
            self._misfit = None
            return None
        data, layout = dumps(value), _layout_of(value)
        # Only a new form that comes twice is worth a new layout.
        settled = not self._banks or layout == self._misfit
        self._misfit = layout
        if layout is None or not settled:
            return data, None
        self._adopt(layout)
        return data, layout

    def get(self, pickled: Pickled | None, borrow: bool = False) -> Any:
        """Returns a value that the caller owns, or, with `borrow`, may read until the next."""
        if pickled is None:
            self._turn = turn = self._turn ^ 1
            self._pickled = None
            return self._banks[turn].lend() if borrow else self._banks[turn].get()
        self._pickled, layout = pickled
        if layout is not None:
            self._adopt(layout)
        return self.get_again()

    def get_again(self) -> Any:
        """Another copy of the last value."""
        if self._pickled is None:
            return self._banks[self._turn].get()
        return loads(self._pickled)

    def close(self) -> None:
        """Unmaps the memory now. An exception's traceback may keep this object for long."""
        self._banks, self._elsewhere = [], ({}, {})

    def _adopt(self, layout: Layout) -> None:
        size = max(_size(layout), _ALIGN)
        if os.fstat(self._fd).st_size < 2 * size:
            os.ftruncate(self._fd, 2 * size)
        memory, self._turn = mmap.mmap(self._fd, 2 * size), 0
        self._banks = [_cell(layout, memory, n * size, self._elsewhere[n]) for n in (0, 1)]


def _layout_of(value: Any, depth: int = _MAX_DEPTH) -> Layout | None:
    kind = type(value)
    if kind in _SCALAR_TAGS:
        return ("scalar",)
    if kind is np.ndarray:
        order = "F" if value.flags.fnc else "C"
        return (
            ("array", value.dtype.str, value.shape, order) if value.dtype.kind in "biuf" else None
        )
    if kind not in (dict, OrderedDict, tuple, list) or len(value) > _MAX_ITEMS or not depth:
        return None
    keys = tuple(value) if isinstance(value, dict) else None
    if keys is not None and not all(type(key) is str for key in keys):
        return None
    # It stops at the first item that has no layout: a value may contain itself many times over.
    found = (_layout_of(item, depth - 1) for item in (value if keys is None else value.values()))
    items = tuple(itertools.takewhile(bool, found))
    return (kind, keys, items) if len(items) == len(value) else None


def _size(layout: Layout) -> int:
    if layout[0] == "scalar":
        return _ALIGN
    if layout[0] == "array":
        exact = np.dtype(layout[1]).itemsize * int(np.prod(layout[2]))
        return (-(-exact // _ALIGN) + (exact >= LARGE_BYTES)) * _ALIGN
    return sum(map(_size, layout[2]))


def _cell(
    layout: Layout, memory: mmap.mmap, offset: int, elsewhere: Arrays, path: Path = ()
) -> _Cell:
    if layout[0] == "scalar":
        return _scalar_cell(memory, offset)
    if layout[0] == "array":
        view = np.ndarray(layout[2], layout[1], memory, offset, order=layout[3])
        if view.nbytes < LARGE_BYTES:
            return _array_cell(view)
        return _large_cell(view, memory, offset + view.nbytes, lambda: elsewhere.get(path))
    cells = []
    for key, item in zip(layout[1] or itertools.count(), layout[2], strict=False):
        cells.append(_cell(item, memory, offset, elsewhere, (*path, key)))
        offset += _size(item)
    container = _container_cell(layout[0], layout[1], cells)
    if layout[0] is tuple and layout[2][1:] == (("scalar",),) * 3:
        return _step_cell(cells[0], container, memory, offset - 3 * _ALIGN)
    return container


def _step_cell(first: _Cell, general: _Cell, memory: mmap.mmap, offset: int) -> _Cell:
    """A short cut for a tuple that ends in a float and two bools, as most steps do."""
    put_first, pack_into, unpack_from = first.put, _STEP.pack_into, _STEP.unpack_from

    def put(value: Any) -> bool:
        if type(value) is tuple and len(value) == 4:
            item, number, one, other = value
            if type(number) is float and type(one) is bool and type(other) is bool:
                pack_into(memory, offset, _STEP_TAG, number, one, other)
                return put_first(item)
        return general.put(value)

    def reader(get_first: Callable[[], Any], otherwise: Callable[[], Any]) -> Callable[[], Any]:
        def get() -> Any:
            tag, number, one, other = unpack_from(memory, offset)
            return (get_first(), number, one, other) if tag == _STEP_TAG else otherwise()

        return get

    return _Cell(put, reader(first.get, general.get), reader(first.lend, general.lend))


def _scalar_cell(memory: mmap.mmap, offset: int) -> _Cell:
    def put(value: Any) -> bool:
        try:
            tag, pack_into = _SCALAR_TAGS[type(value)]
            pack_into(memory, offset, tag, value)
        except (KeyError, struct.error):
            return False
        return True

    def get() -> Any:
        kind, form = _SCALARS[memory[offset]]
        return kind(form.unpack_from(memory, offset)[1])

    return _Cell(put, get, get)


def _array_cell(view: np.ndarray[Any, Any]) -> _Cell:
    dtype, shape = view.dtype, view.shape

    def put(value: Any) -> bool:
        if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
            return False
        view[...] = value
        return True

    copy = functools.partial(view.copy, "F") if view.flags.fnc else view.copy
    return _Cell(put, copy, lambda: view)


def _large_cell(view: Any, memory: mmap.mmap, flag: int, other_place: Callable[[], Any]) -> _Cell:
    """The byte at `flag` says whether the array lies in the other place."""

    def put(value: Any) -> bool:
        other = other_place()
        fits = other is not None and (other.shape, other.dtype) == (view.shape, view.dtype)
        memory[flag] = fits
        return _array_cell(other if fits else view).put(value)

    def lend() -> Any:
        return other_place() if memory[flag] else view

    return _Cell(put, lambda: lend().copy("K"), lend)


def _container_cell(kind: Any, keys: tuple[str, ...] | None, cells: list[_Cell]) -> _Cell:
    puts = [cell.put for cell in cells]

    def put(value: Any) -> bool:
        if type(value) is not kind or len(value) != len(puts):
            return False
        if keys is not None:
            if tuple(value) != keys:
                return False
            value = value.values()
        for put_item, item in zip(puts, value):  # noqa: B905, SIM110  (this is the step path)
            if not put_item(item):
                return False
        return True

    def reader(gets: list[Callable[[], Any]]) -> Callable[[], Any]:
        def get() -> Any:
            items = [get_item() for get_item in gets]
            return kind(items if keys is None else zip(keys, items, strict=True))

        return get

    return _Cell(put, reader([c.get for c in cells]), reader([c.lend for c in cells]))
