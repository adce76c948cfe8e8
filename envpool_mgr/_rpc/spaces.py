"""Gymnasium's spaces to and from the `Space` message."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envpool_mgr._errors import ConfigError
from envpool_mgr._rpc.values import (
    Malformed,
    read_dict,
    read_dtype,
    read_tensor,
    write_tensor,
    write_value,
)


def write_space(space: Space[Any], out: Any) -> None:
    """Fills the message `out`. Raises `ConfigError` for a space that is not one of Gymnasium's."""
    if isinstance(space, spaces.Box):
        out.box.shape.extend(space.shape)
        for bound, field in ((space.low, out.box.low), (space.high, out.box.high)):
            uniform = bound.size and (bound == bound.flat[0]).all()
            write_tensor(bound.flat[0] if uniform else bound, field)
    elif isinstance(space, spaces.Discrete):
        out.discrete.n, out.discrete.start = int(space.n), int(space.start)
        out.discrete.dtype = str(space.dtype)
    elif isinstance(space, spaces.MultiBinary):
        out.multi_binary.shape.extend(space.shape)
        out.multi_binary.from_sequence = not isinstance(space.n, int)
    elif isinstance(space, spaces.MultiDiscrete):
        write_tensor(space.nvec, out.multi_discrete.nvec)
        write_tensor(space.start, out.multi_discrete.start)
    elif isinstance(space, spaces.Text):
        out.text.min_length, out.text.max_length = space.min_length, space.max_length
        out.text.charset = "".join(space.character_list)
    elif isinstance(space, spaces.Tuple | spaces.OneOf):
        field = out.tuple if isinstance(space, spaces.Tuple) else out.one_of
        field.SetInParent()
        for part in space.spaces:
            write_space(part, field.spaces.add())
    elif isinstance(space, spaces.Dict):
        out.dict.SetInParent()
        for key, part in space.items():
            write_value(key, out.dict.keys.add())
            write_space(part, out.dict.spaces.add())
    elif isinstance(space, spaces.Sequence):
        write_space(space.feature_space, out.sequence.feature)
        out.sequence.stack = space.stack
    elif isinstance(space, spaces.Graph):
        write_space(space.node_space, out.graph.node)
        if space.edge_space is not None:
            write_space(space.edge_space, out.graph.edge)
    else:
        raise ConfigError(f"Only Gymnasium's own spaces can be sent over gRPC; got {space!r}.")


def read_space(message: Any) -> Any:
    kind = message.WhichOneof("kind")
    if kind is None:
        raise Malformed("a space is missing")
    field = getattr(message, kind)
    match kind:
        case "box":
            shape = tuple(field.shape)
            low, high = (
                np.broadcast_to(read_tensor(b), shape).copy() for b in (field.low, field.high)
            )
            return spaces.Box(low, high, shape, low.dtype.type)
        case "discrete":
            dtype = read_dtype(field.dtype or "int64")
            extra: Any = {} if dtype == np.int64 else {"dtype": dtype}
            return spaces.Discrete(field.n, start=field.start, **extra)
        case "multi_binary":
            shape = tuple(field.shape)
            return spaces.MultiBinary(shape if field.from_sequence or len(shape) != 1 else shape[0])
        case "multi_discrete":
            nvec = read_tensor(field.nvec)
            start = read_tensor(field.start) if field.HasField("start") else None
            return spaces.MultiDiscrete(nvec, nvec.dtype.type, start=start)
        case "text":
            return spaces.Text(field.max_length, min_length=field.min_length, charset=field.charset)
        case "sequence":
            return spaces.Sequence(read_space(field.feature), stack=field.stack)
        case "graph":
            edge = read_space(field.edge) if field.HasField("edge") else None
            return spaces.Graph(read_space(field.node), edge)
    parts = [read_space(part) for part in field.spaces]
    if kind == "dict":  # a plain dict would be sorted
        return spaces.Dict(OrderedDict(read_dict(field.keys, parts)))
    return spaces.Tuple(parts) if kind == "tuple" else spaces.OneOf(parts)
