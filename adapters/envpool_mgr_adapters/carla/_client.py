"""Connects the official client safely."""

from __future__ import annotations

import socket
from typing import Any

from envpool_mgr import Endpoint
from envpool_mgr._for_adapters import needs_extra
from envpool_mgr.extend import current_deadlines
from envpool_mgr_adapters.carla._versions import check_versions

# The server takes three in a row. The fourth is for the client's traffic manager.
PORTS = 4


def load_carla() -> Any:
    with needs_extra("carla"):
        import carla
    return carla


def connect(endpoint: Endpoint | str, *, timeout: float | None = None) -> Any:
    """A `carla.Client` of a server of the same release, or `ConfigError`.

    `timeout` is for each of its calls. By default it is the wrapper's `reset_timeout`.
    """
    endpoint = Endpoint.parse(endpoint)
    # Two threads and not one for each core: a machine may run dozens of clients.
    client = load_carla().Client(endpoint.host, endpoint.port, 2)
    client.set_timeout(current_deadlines().reset_timeout if timeout is None else timeout)
    check_versions(client.get_client_version(), client.get_server_version())
    return client


def traffic_manager_port(endpoint: Endpoint) -> int:
    """A port on this machine for `client.get_trafficmanager`, whose default all clients share.

    It is the last of a launched server's four ports, and for an attached server any free one.
    """
    if endpoint.port_count >= PORTS:
        return endpoint.ports[PORTS - 1]
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])
