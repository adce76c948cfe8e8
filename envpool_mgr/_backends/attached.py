"""The backend for servers that somebody else runs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable

from envpool_mgr._backends.addresses import AddressFile
from envpool_mgr._backends.aliases import first_names
from envpool_mgr._backends.base import Backend, Instance, Launch
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.host_lists import parse_list
from envpool_mgr._backends.probes import accepts, as_probe
from envpool_mgr._errors import ConfigError
from envpool_mgr._options import MAX_SLOTS, count, optional

Addresses = Iterable[str | Endpoint]


class Attached(Backend):
    """Servers at known addresses, one a slot. The pool probes them, and never ends one.

    A server that fails is withdrawn until it passes its probe again. If `addresses` is a function,
    the pool asks it every `probe_interval`, and servers join and leave as it says.

    An address may name many, as `node[01-04]:8000` does. `port` is for the hosts that name none.
    """

    attached = True

    def __init__(
        self,
        addresses: Iterable[str | Endpoint] | Callable[[], Addresses],
        *,
        probe: Callable[[Endpoint], object],
        port: int | None = None,
    ) -> None:
        self._port = optional(count, "port", port, most=65535)
        self._probe = as_probe(probe)
        if self._probe.defaults:
            self.defaults = {**self._probe.defaults, **self.defaults}
        self._source: Callable[[], Addresses] | None = None
        self.endpoints: list[Endpoint] = []
        if isinstance(addresses, AddressFile):
            addresses = functools.partial(addresses, self._port)
        if callable(addresses):
            if inspect.iscoroutinefunction(addresses) or not accepts(addresses, 0):
                raise ConfigError("addresses must be a list, or a plain function of nothing.")
            self._source = addresses
            return
        self.endpoints = _parsed(addresses, self._port)
        if not self.endpoints:
            raise ConfigError("addresses is empty: name at least one server.")
        firsts = first_names(self.endpoints)
        for index, first in enumerate(firsts):
            if first in firsts[:index]:
                raise ConfigError(
                    f"addresses names one server twice, as {first.address} and as "
                    f"{self.endpoints[index].address}. To share a server, set the pool's capacity."
                )
        self.size = len(self.endpoints)

    def start(self, launch: Launch) -> Instance:
        return Instance(endpoint=launch.endpoint or self.endpoints[launch.slot])

    def probe(self, instance: Instance, timeout: float) -> None:
        self._probe.check(instance.endpoint, timeout)

    def stop(self, instance: Instance, grace: float) -> None:
        """Does nothing: the server is not ours."""


def source_of(backend: Backend) -> Callable[[], list[Endpoint]] | None:
    """What to ask for the backend's addresses, if they change."""
    if (source := getattr(backend, "_source", None)) is None or not isinstance(backend, Attached):
        return None

    def ask() -> list[Endpoint]:
        if len(listed := list(dict.fromkeys(_parsed(source(), backend._port)))) > MAX_SLOTS:
            raise ConfigError(f"addresses has given more than {MAX_SLOTS} servers.")
        return listed

    return ask


def _parsed(addresses: Addresses, port: int | None) -> list[Endpoint]:
    if isinstance(addresses, str | Endpoint):
        addresses = [addresses]
    if not isinstance(addresses, Iterable):
        raise ConfigError(f"addresses must be or give a list; got {addresses!r}.")
    lists = (parse_list(a, port) if isinstance(a, str) else [Endpoint.parse(a)] for a in addresses)
    return [endpoint for listed in lists for endpoint in listed]
