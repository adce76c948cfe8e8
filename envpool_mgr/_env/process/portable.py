"""Brings exceptions and warnings from the env's process to its wrapper's."""

from __future__ import annotations

import pickle
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from envpool_mgr._errors import describe_error
from envpool_mgr._pickling import dumps, loads


class RemoteTraceback(Exception):
    """The cause of an exception from another process. Its text is that process's traceback."""

    def __str__(self) -> str:
        return f"\n\n{self.args[0].rstrip()}"


def dump_error(error: BaseException) -> bytes:
    """Pickles an exception with its type, even one that does not pickle by itself."""
    state = {name: value if _round_trip(value) else None for name, value in vars(error).items()}
    args = tuple(arg if _round_trip(arg) else repr(arg) for arg in error.args)
    # An __init__ that builds its own message unpickles without failing, but garbled.
    if (copy := _round_trip(error)) and _shown(copy[1]) == _shown(error) is not None:
        return copy[0]
    for kind in type(error).__mro__:
        if (copy := _round_trip(_Rebuilt(_rebuild, (kind, args, state)))) and _shown(
            copy[1]
        ) is not None:
            return copy[0]
    return pickle.dumps(RuntimeError(describe_error(error)))


def portable_error(error: BaseException) -> Any:
    """What unpickles as the exception, with its traceback."""
    stack = "".join(traceback.format_exception(error))
    return _Rebuilt(load_error, (dump_error(error), stack))


def _shown(error: BaseException) -> list[str] | None:
    try:
        return traceback.format_exception_only(error)
    except Exception:
        return None


def load_error(data: bytes, stack: str) -> BaseException:
    try:
        error: BaseException = loads(data)
    except Exception:  # its class is in a module that only the other process can import
        error = RuntimeError(stack.strip().splitlines()[-1])
    error.__cause__ = RemoteTraceback(stack)
    return error


class _Rebuilt(NamedTuple):
    """It unpickles as the function's result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple(self)


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def _round_trip(value: Any) -> tuple[bytes, Any] | None:
    try:
        data = dumps(value)
        return data, loads(data)
    except Exception:
        return None


class Warned(NamedTuple):
    """A warning, to be raised again where the user's filters apply."""

    text: str
    category: bytes
    filename: str
    lineno: int
    module: str | None

    @classmethod
    def of(cls, message: Warning | str, category: type[Warning], file: str, line: int) -> Warned:
        modules = list(sys.modules.items())
        names = (name for name, m in modules if getattr(m, "__dict__", {}).get("__file__") == file)
        pickled = _round_trip(category)
        data = pickled[0] if pickled else pickle.dumps(UserWarning)
        return cls(str(message), data, file, line, next(names, None))

    def warn(self) -> None:
        try:
            category = loads(self.category)
            message = category(self.text)
        except Exception:
            category, message = UserWarning, self.text
        module = self.module or "__main__"
        warnings.warn_explicit(message, category, self.filename, self.lineno, module, _seen)


# What has been shown already, so that a replacement env does not repeat it.
_seen: dict[Any, Any] = {}
