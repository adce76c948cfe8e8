"""Which exceptions mean that the instance failed, and not the caller."""

from __future__ import annotations

import errno
import functools
import re
from collections.abc import Callable
from typing import Any

from envpool_mgr._backends.probes import accepts
from envpool_mgr._errors import ConfigError
from envpool_mgr._pickling import loads, pickled

# By top-level package and class name, so that none of them has to be imported.
_CONNECTION_ERRORS = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "http": {"IncompleteRead"},
    "httpx": {"NetworkError", "RemoteProtocolError", "TimeoutException"},
    "httpx2": {"NetworkError", "RemoteProtocolError", "TimeoutException"},
    "openai": {"APIConnectionError"},
    "requests": {"ConnectionError", "ChunkedEncodingError", "Timeout"},
    "ssl": {"SSLEOFError"},
    "urllib3": {"ProtocolError", "TimeoutError"},
    "websockets": {"ConnectionClosed"},
    "zmq": {"Again"},
}
# These only wrap the real cause, which they keep in `reason`.
_WRAPPERS = {("urllib", "URLError"), ("urllib3", "MaxRetryError")}
_UNREACHABLE = {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}
# CARLA's client raises a plain RuntimeError for everything, so only the text can tell.
_CARLA_LOST = re.compile(
    r"time-out of \d+ms while waiting for the simulator|failed to connect to newly created map"
)
_GRPC_CODES = {"UNAVAILABLE", "DEADLINE_EXCEEDED"}


def is_connection_error(error: BaseException) -> bool:
    """Whether a well-known client says that its server is gone or does not answer."""
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if isinstance(error, OSError) and error.errno in _UNREACHABLE:
        return True
    if isinstance(error, RuntimeError) and _CARLA_LOST.search(str(error)):
        return True
    for kind in type(error).__mro__:
        package, name = str(kind.__module__).partition(".")[0], kind.__name__
        if name in _CONNECTION_ERRORS.get(package, ()):
            return True
        if (package, name) in _WRAPPERS:
            reason = getattr(error, "reason", None)
            return isinstance(reason, BaseException) and is_connection_error(reason)
        if (package, name) == ("grpc", "RpcError") and hasattr(error, "code"):
            return error.code().name in _GRPC_CODES
    return False


def is_starved(error: BaseException) -> bool:
    """Whether this process has run out of descriptors, which says nothing about a server."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def as_predicate(rule: Any) -> Callable[[BaseException], bool]:
    """A function for any form of `fault_on`. Raises `ConfigError` if it is none of them."""
    kinds = (rule,) if isinstance(rule, type) else () if rule is None else rule
    if isinstance(kinds, tuple | list | set | frozenset):
        if all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            named = tuple(kinds)
            return functools.partial(_is_named, named)
    elif callable(rule) and accepts(rule, 1):
        return lambda error: bool(rule(error))
    raise ConfigError(
        f"fault_on must be exception types, or a function of the exception; got {rule!r}."
    )


def _is_named(kinds: tuple[type[BaseException], ...], error: BaseException) -> bool:
    """As `isinstance`, but also for a served env's exception, of which only the name arrives."""
    served = getattr(error, "served_type", None)
    return isinstance(error, kinds) or any(
        kind.__name__ == served or (served and _is_named(tuple(kind.__subclasses__()), error))
        for kind in kinds
    )


def dump_rule(rule: Any) -> bytes:
    as_predicate(rule)
    return pickled("fault_on", rule)


def load_rule(data: bytes) -> Callable[[BaseException], bool]:
    return as_predicate(loads(data))
