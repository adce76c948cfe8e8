"""Tells whether two addresses name one server."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from collections import Counter
from collections.abc import Sequence

import psutil

from envpool_mgr._backends.endpoint import Endpoint

# A host, a port and a path. Two endpoints that share one are the same server.
Destination = tuple[str, int, str]

_LOOPBACK = "127.0.0.1"
_EVERY_INTERFACE = ("0.0.0.0", "::")


def destinations(endpoint: Endpoint) -> set[Destination]:
    """Where a connection to it may arrive. It blocks, to look the name up."""
    # A proxy may have a server under each path, but /v1 is only how a base URL is written.
    path = endpoint.path.removesuffix("/v1")
    return {(host, endpoint.port, path) for host in _hosts(endpoint)}


def first_names(endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    """For each endpoint, the first of them that names the same server. It blocks."""
    on_port = Counter(endpoint.port for endpoint in set(endpoints))
    owners: dict[Destination, Endpoint] = {}
    firsts: dict[Endpoint, Endpoint] = {}
    for endpoint in dict.fromkeys(endpoints):
        found = sorted(destinations(endpoint)) if on_port[endpoint.port] > 1 else []
        first = firsts[endpoint] = next((owners[at] for at in found if at in owners), endpoint)
        for destination in found:
            owners.setdefault(destination, first)
    return [firsts[endpoint] for endpoint in endpoints]


def _hosts(endpoint: Endpoint) -> set[str]:
    # On the web's own ports, one proxy commonly stands before many servers, each with its name.
    is_by_name = endpoint.scheme == "https" or endpoint.port in (80, 443)
    flags = socket.AI_NUMERICHOST if is_by_name and endpoint.host != "localhost" else 0
    try:
        records = socket.getaddrinfo(endpoint.host, None, type=socket.SOCK_STREAM, flags=flags)
    except (OSError, UnicodeError):
        return {endpoint.host}
    return {_usual_form(str(record[4][0]), endpoint.port) for record in records}


def _usual_form(number: str, port: int) -> str:
    address = ipaddress.ip_address(number)
    address = getattr(address, "ipv4_mapped", None) or address
    if str(address) in (_LOOPBACK, "::1", *_EVERY_INTERFACE):
        return _LOOPBACK
    with contextlib.suppress(psutil.Error, OSError):
        own = {each.address for card in psutil.net_if_addrs().values() for each in card}
        if (address.is_loopback or str(address) in own) and _listens_everywhere(port):
            return _LOOPBACK
    return str(address)


def _listens_everywhere(port: int) -> bool:
    listeners = (each for each in psutil.net_connections("tcp") if each.status == "LISTEN")
    return any(each.laddr in [(host, port) for host in _EVERY_INTERFACE] for each in listeners)
