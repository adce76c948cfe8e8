"""A digest of all that a policy's actions can depend on, where all of that can be seen."""

from __future__ import annotations

import builtins
import dis
import functools
import hashlib
import inspect
import random
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from envpool_mgr._errors import describe_error

# Their code keeps no state and only computes, so its name stands for it. Other code is read.
_COMPUTING = re.compile(
    r"_?(abc|bisect|builtins|collections|copy|dataclasses|enum|functools|gymnasium\.spaces|heapq"
    r"|itertools|math|numpy|operator|random|reprlib|statistics|time|torch|types|typing)(\.|$)"
)
# Those of their functions that fetch something from elsewhere.
_FETCHING = re.compile(
    r".*load.*|from_?file|genfromtxt|.*memmap|open|input|eval|exec|getattr|globals|__import__"
)
_PLAIN = (type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes)
_CODE = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.MethodWrapperType, np.ufunc, type(np.argmax)),
)
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class NoFingerprint(Exception):
    """Says which part of the policy cannot be seen into."""


def fingerprint(policy: Any) -> str:
    """Of its code, and of every value that the code can reach. It is the same in every process.

    Raises `NoFingerprint` if the policy may depend on more, such as a file or a server.
    """
    try:
        return _Reader().digest(policy).hex()
    except NoFingerprint:
        raise
    except Exception as error:
        raise NoFingerprint(f"a part of it cannot be read ({describe_error(error)})") from None


class _Reader:
    def __init__(self) -> None:
        # By id. The value is kept too, so that no other gets its id.
        self._read: dict[int, tuple[Any, bytes]] = {}

    def digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            data = value if type(value) is bytes else ascii(value).encode()
            return hashlib.sha256(type(value).__name__.encode() + data).digest()
        if id(value) not in self._read:
            self._read[id(value)] = value, b"itself"
            if type(value) in (set, frozenset):  # their order differs between processes
                parts = sorted(map(self.digest, value))
            else:
                parts = [self.digest(part) for part in _parts_of(value)]
            kind = type(value).__name__.encode()
            self._read[id(value)] = value, hashlib.sha256(b"".join([kind, *parts])).digest()
        return self._read[id(value)][1]


def _parts_of(value: Any) -> Any:
    if type(value) in (list, tuple):
        return value
    if type(value) is dict:
        return value.items()
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return []  # other draws are still the same policy's
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, value.tobytes()]
    if any(
        kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in type(value).__mro__
    ):
        return [str(value.dtype), value.detach().cpu().numpy()]  # its pickle has its address
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, property | functools.cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, types.ModuleType):
        raise NoFingerprint(f"it holds the module {value.__name__}")
    if isinstance(value, _CODE):
        return _parts_of_code(value)
    if isinstance(reduced := value.__reduce_ex__(4), str):
        raise NoFingerprint(f"it uses {reduced}, which does not show what it holds")
    _, arguments, *state = reduced
    state = [list(part) if isinstance(part, Iterator) else part for part in state]
    # A class may leave its weights out of its pickle.
    return [type(value), arguments, state, getattr(value, "__dict__", None)]


def _parts_of_code(code: Any) -> list[Any]:
    owner, held = getattr(code, "__self__", None), []
    owner = None if isinstance(owner, types.ModuleType) else owner
    # A method that is written in C has no module but its class's.
    kind = getattr(code, "__objclass__", type(code if owner is None else owner))
    home = getattr(code, "__module__", None) or kind.__module__
    if inspect.isfunction(code):
        home = code.__globals__.get("__name__", "")  # a decorator copies __module__
        held = [cell.cell_contents for cell in code.__closure__ or ()]
    if _COMPUTING.match(home):
        if not _FETCHING.fullmatch(code.__name__):
            return [home, code.__name__, owner, held]
    elif inspect.isfunction(code):
        used = list(_globals_of(code.__code__, code.__globals__))
        return [code.__code__, code.__defaults__, code.__kwdefaults__, vars(code), held, used]
    elif isinstance(code, type):
        return [code.__bases__, [each for each in vars(code).items() if _is_behaviour(*each)]]
    raise NoFingerprint(f"it uses {home}.{code.__name__}")


def _is_behaviour(name: str, member: Any) -> bool:
    is_bookkeeping = name.startswith(("__", "_abc_")) and not callable(member)
    return not (is_bookkeeping or isinstance(member, _SLOTS))


def _globals_of(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """The global values that it reads. For `module.name`, that is the attribute alone."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            raise NoFingerprint(f"it imports {step.argval} as it runs")
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            value = namespace.get(step.argval, vars(builtins).get(step.argval))
            for then in steps[at + 1 :]:
                if not (inspect.ismodule(value) and then.opname in ("LOAD_ATTR", "LOAD_METHOD")):
                    break
                value = getattr(value, then.argval)
            yield value
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals_of(inner, namespace)
