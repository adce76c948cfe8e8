"""The backend for servers that somebody else runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from envpool_mgr._backends.base import Backend, Instance, Launch
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.probes import as_probe
from envpool_mgr._errors import ConfigError


class Attached(Backend):
    """Servers at known addresses, one a slot. The pool probes them, and never ends one.

    A server that fails is withdrawn until it passes its probe again.
    """

    attached = True

    def __init__(
        self, addresses: Iterable[str | Endpoint], *, probe: Callable[[Endpoint], object]
    ) -> None:
        if isinstance(addresses, str | Endpoint):
            addresses = [addresses]
        self.endpoints = [Endpoint.parse(address) for address in addresses]
        if not self.endpoints:
            raise ConfigError("addresses is empty: name at least one server.")
        for index, endpoint in enumerate(self.endpoints):
            if endpoint in self.endpoints[:index]:
                raise ConfigError(
                    f"addresses names {endpoint.address} twice. To share a server, set the "
                    "pool's capacity."
                )
        self.size = len(self.endpoints)
        self._probe = as_probe(probe)

    def start(self, launch: Launch) -> Instance:
        return Instance(endpoint=self.endpoints[launch.slot])

    def probe(self, instance: Instance, timeout: float) -> None:
        self._probe.check(instance.endpoint, timeout)

    def stop(self, instance: Instance, grace: float) -> None:
        """Does nothing: the server is not ours."""
