"""Writes a message's arrays with one copy, where the protobuf library makes four."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from envpool_mgr._rpc import schema
from envpool_mgr._rpc.values import wire_dtype, write_value

# Bytes and arrays, to be joined, and their length.
Pieces = tuple[list[Any], int]


def value_pieces(value: Any, as_text: Callable[[Any], str]) -> Pieces:
    """A serialised `Value`. Messages that are joined are read as one."""
    if type(value) is np.ndarray and (head := _tensor_head(value.dtype, value.shape)):
        return [head, np.ascontiguousarray(value)], len(head) + value.nbytes
    if type(value) is dict and value:
        parts: list[Any] = []
        size = 0
        for key, item in value.items():
            for name, each in (("keys", key), ("values", item)):
                pieces, length = in_field("Entries", name, value_pieces(each, as_text))
                parts += pieces
                size += length
        return in_field("Value", "dict", (parts, size))
    message = schema.Value()
    write_value(value, message, as_text)
    data = message.SerializeToString()
    return [data], len(data)


def in_field(message: str, field: str, inner: Pieces) -> Pieces:
    head = _field_head(message, field, inner[1])
    return [head, *inner[0]], len(head) + inner[1]


@functools.lru_cache(maxsize=1024)
def _tensor_head(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes | None:
    name = wire_dtype(dtype)
    if name is None:
        return None
    size = dtype.itemsize * int(np.prod(shape))
    start: bytes = schema.Tensor(dtype=name, shape=shape).SerializeToString()
    start += _field_head("Tensor", "data", size)
    return _field_head("Value", "tensor", len(start) + size) + start


@functools.lru_cache(maxsize=1024)
def _field_head(message: str, field: str, length: int) -> bytes:
    number = getattr(schema, message).DESCRIPTOR.fields_by_name[field].number
    head = bytearray([number << 3 | 2])
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])
