"""Ways to ask whether an instance is healthy."""

from __future__ import annotations

import abc
import inspect
import json as jsonlib
import socket
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.exchange import Exchange
from envpool_mgr._backends.keys import Keys, current_keys
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import DEFAULT_TIMEOUTS


class Probe(abc.ABC):
    """A health check that is told the pool's `probe_timeout`."""

    # What its kind of server needs, as in `Backend.defaults`. The backend takes it over.
    defaults: Mapping[str, Any] = MappingProxyType({})

    @abc.abstractmethod
    def check(self, endpoint: Endpoint, timeout: float) -> None:
        """Raises unless the server is healthy. The message ends up in the pool's reports."""

    def __call__(self, endpoint: Endpoint) -> bool:
        """Whether the server is healthy, for use inside a probe function of your own."""
        try:
            self.check(endpoint, DEFAULT_TIMEOUTS["probe_timeout"])
        except Exception:
            return False
        return True


class TcpProbe(Probe):
    """Passes if the port accepts a connection.

    The kernel accepts for a frozen server too, so a freeze shows only when a holder's work hangs.
    """

    def check(self, endpoint: Endpoint, timeout: float) -> None:
        socket.create_connection((endpoint.host, endpoint.port), timeout).close()


class HttpProbe(Probe):
    """Passes if a GET of `path` gives a 2xx status. It ignores proxies and follows no redirect.

    Args:
        json: A body to POST instead, so that the server does some real work.
        expect: Text that the reply must contain, or a function of its text that must be true.
    """

    def __init__(
        self,
        path: str = "/health",
        *,
        headers: Mapping[str, str] | None = None,
        json: Any = None,
        expect: str | Callable[[str], object] = "",
    ) -> None:
        if not isinstance(path, str) or "://" in path or any(c.isspace() for c in path):
            raise ConfigError(f"path must look like '/health'; got {path!r}.")
        self.path = path if path.startswith("/") else f"/{path}"
        if not (isinstance(expect, str) or (callable(expect) and accepts(expect, 1))):
            raise ConfigError(f"expect must be text, or a function of the reply; got {expect!r}.")
        try:
            self._body = None if json is None else jsonlib.dumps(json).encode()
        except (TypeError, ValueError) as error:
            raise ConfigError(f"json must be fit for JSON: {error}.") from None
        kind = {"Content-Type": "application/json"} if self._body else {}
        self._headers, self._expect = [*kind.items(), *dict(headers or {}).items()], expect

    def check(self, endpoint: Endpoint, timeout: float) -> None:
        method, expect = "POST" if self._body else "GET", self._expect
        response = current_keys.get(Keys()).send(
            lambda headers: Exchange(endpoint, timeout).run(method, self.path, headers, self._body),
            self._headers,
        )
        if not 200 <= response.status < 300:
            raise ConnectionError(f"{method} {self.path} gave status {response.status}")
        text = response.body.decode(errors="replace")
        if not (expect in text if isinstance(expect, str) else expect(text)):
            raise ConnectionError(f"{method} {self.path} gave another reply than expected")


class _FunctionProbe(Probe):
    def __init__(self, function: Callable[[Endpoint], object]) -> None:
        self._function = function

    def check(self, endpoint: Endpoint, timeout: float) -> None:
        result = self._function(endpoint)
        if result is not None and not result:
            raise ConnectionError(f"the probe returned {result!r}")


def as_probe(probe: Callable[[Endpoint], object]) -> Probe:
    """A `Probe` for any callable: it fails by raising, or by a false value other than None."""
    if isinstance(probe, Probe):
        return probe
    if isinstance(probe, type) and issubclass(probe, Probe):
        raise ConfigError(f"probe must be an instance: write {probe.__name__}().")
    return _FunctionProbe(endpoint_function("probe", probe))


def endpoint_function(
    option: str, function: Callable[[Endpoint], object]
) -> Callable[[Endpoint], object]:
    """`function`, if the pool can call it with an endpoint."""
    if inspect.iscoroutinefunction(function):
        raise ConfigError(f"{option} must be a plain function, not an async one.")
    if not callable(function) or not accepts(function, 1):
        raise ConfigError(f"{option} must be a callable that takes an Endpoint; got {function!r}.")
    return function


def accepts(function: Callable[..., object], arguments: int) -> bool:
    """Whether `function` can be called with so many arguments, as far as can be told."""
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # written in C, with no signature
        pass
    return True
