"""CARLA's health check."""

from __future__ import annotations

import os
import threading
import weakref
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from envpool_mgr import Endpoint
from envpool_mgr.extend import Probe
from envpool_mgr_adapters.carla._rpc import Connection
from envpool_mgr_adapters.carla._versions import check_versions, installed_client


@dataclass
class _Server:
    connection: Connection
    version: str | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class CarlaProbe(Probe):
    """Passes if the server's game thread answers. It never ticks, and needs no `carla` package.

    It keeps one connection to each server, since short ones can crash CARLA. It cannot tell whether
    frames flow: that shows in a holder's steps.

    A pool with this probe defaults to `startup_timeout=600`, `acquire_timeout=1200`,
    `probe_interval=5` and `probe_timeout=10`.

    Args:
        check_version: Refuse a server of another release than the installed `carla` package.
    """

    defaults = MappingProxyType(
        {
            # A first boot compiles shaders for minutes.
            "startup_timeout": 600.0,
            "acquire_timeout": 1200.0,
            "probe_interval": 5.0,
            "probe_timeout": 10.0,
        }
    )

    def __init__(self, *, check_version: bool = True) -> None:
        self._check_version = check_version
        # By process too, since a fork must not read its parent's replies.
        self._servers: dict[tuple[int, Endpoint], _Server] = {}
        weakref.finalize(self, _hang_up, self._servers)

    def check(self, endpoint: Endpoint, timeout: float) -> None:
        server = self._server(endpoint, timeout)
        if not server.lock.acquire(timeout=timeout):
            raise TimeoutError("an earlier probe has had no answer")
        try:
            # `version` is answered off the game thread, so alone it would miss a hang.
            server.connection.call("get_episode_info", timeout=timeout)
            if self._check_version and server.version is None:
                server.version = str(server.connection.call("version", timeout=timeout))
        finally:
            server.lock.release()
        check_versions(installed_client(), server.version)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_servers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        weakref.finalize(self, _hang_up, self._servers)

    def _server(self, endpoint: Endpoint, timeout: float) -> _Server:
        known = self._servers.get(key := (os.getpid(), endpoint))
        if known is not None and not known.connection.has_hung_up:
            return known
        for other, server in list(self._servers.items()):
            if server.connection.has_hung_up:
                self._servers.pop(other, None)
                server.connection.close()
        new = _Server(Connection(endpoint, timeout))
        if (server := self._servers.setdefault(key, new)) is not new:
            new.connection.close()
        return server


def _hang_up(servers: dict[Any, _Server]) -> None:
    for server in list(servers.values()):
        server.connection.close()
