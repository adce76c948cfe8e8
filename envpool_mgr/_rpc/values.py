"""Python values to and from the `Value` message. Nothing here is pickled."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

_SIZED = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in ("bool", *_SIZED, "float16", "float32", "float64")
}
_NAMES = {(dtype.kind, dtype.itemsize): name for name, dtype in _DTYPES.items()}


class Malformed(ValueError):
    """A message breaks the rules of env.proto."""


def refuse(value: Any) -> str:
    raise TypeError(
        f"A {type(value).__name__} cannot be sent over gRPC. Use numbers, text, bytes, arrays, "
        "tuples, lists and dicts."
    )


def write_value(value: Any, out: Any, as_text: Callable[[Any], str] = refuse) -> None:
    """Fills the message `out`. `as_text` stands in for a value that has no form of its own."""
    if isinstance(value, np.ndarray | np.generic) and _name_of(value.dtype):
        write_tensor(value, out.tensor if isinstance(value, np.ndarray) else out.scalar)
    elif value is None:
        out.SetInParent()
    elif isinstance(value, bool):
        out.boolean = value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        out.integer = value
    elif isinstance(value, float):
        out.real = value
    elif isinstance(value, str):
        out.text = value
    elif isinstance(value, bytes):
        out.data = value
    elif isinstance(value, Mapping):
        out.dict.SetInParent()
        for key, item in value.items():
            write_value(key, out.dict.keys.add(), as_text)
            write_value(item, out.dict.values.add(), as_text)
    elif isinstance(value, tuple | list):
        is_graph = isinstance(value, GraphInstance)
        values = out.graph if is_graph else out.tuple if isinstance(value, tuple) else out.list
        values.SetInParent()
        for item in value:
            write_value(item, values.items.add(), as_text)
    elif isinstance(value, np.ndarray):  # of text or objects
        write_value(value.tolist(), out, as_text)
    elif hasattr(value, "__array__") and not isinstance(value, np.generic):
        write_value(np.asarray(value), out, as_text)
    else:
        out.text = as_text(value)


def read_value(message: Any) -> Any:
    kind = message.WhichOneof("kind")
    if kind is None:
        return None
    field = getattr(message, kind)
    if kind == "tensor":
        return read_tensor(field)
    if kind == "scalar":
        if field.shape:
            raise Malformed("a scalar has a shape")
        return read_tensor(field)[()]
    if kind == "dict":
        return read_dict(field.keys, [read_value(value) for value in field.values])
    if kind not in ("tuple", "list", "graph"):
        return field
    items = [read_value(item) for item in field.items]
    if kind != "graph":
        return tuple(items) if kind == "tuple" else items
    if len(items) != 3:
        raise Malformed(f"a graph has {len(items)} items instead of 3")
    return GraphInstance(*items)


def read_dict(keys: Any, values: list[Any]) -> dict[Any, Any]:
    if len(keys) != len(values):
        raise Malformed(f"a dict has {len(keys)} keys and {len(values)} values")
    try:
        return dict(zip(map(read_value, keys), values, strict=True))
    except TypeError as error:
        raise Malformed(f"a dict has a key that cannot be one: {error}") from None


def write_tensor(array: np.ndarray[Any, Any] | np.generic, out: Any) -> None:
    out.dtype = name = _name_of(array.dtype) or refuse(array.dtype)
    out.shape.extend(array.shape)
    out.data = array.astype(_DTYPES[name], copy=False).tobytes()


def read_tensor(message: Any) -> np.ndarray[Any, Any]:
    dtype, shape, data = read_dtype(message.dtype), tuple(message.shape[:]), message.data
    if len(shape) > 32:
        raise Malformed(f"a tensor has {len(shape)} dimensions")
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        raise Malformed(f"a {dtype} tensor of shape {shape} needs {needed} bytes, not {len(data)}")
    try:
        return np.ndarray(shape, dtype, data).copy()
    except ValueError as error:
        raise Malformed(f"a tensor cannot have shape {shape}: {error}") from None


def read_dtype(name: str) -> np.dtype[Any]:
    if name not in _DTYPES:
        raise Malformed(f"{name[:40]!r} is not one of the dtypes {', '.join(_DTYPES)}")
    return _DTYPES[name]


def wire_dtype(dtype: np.dtype[Any]) -> str | None:
    """Its name, if its bytes can be sent as they are."""
    name = _name_of(dtype)
    return name if name and dtype == _DTYPES[name] else None


def _name_of(dtype: np.dtype[Any]) -> str | None:
    return _NAMES.get((dtype.kind, dtype.itemsize))
