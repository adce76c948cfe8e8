"""Checks of the operating system's set-up."""

from __future__ import annotations

import os
import resource
import shutil
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._doctor.findings import Finding

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
_REACH_SECONDS = 5.0


def hostname(*, has_peers: bool, hosts_file: Path = Path("/etc/hosts")) -> Finding:
    name = socket.gethostname()
    text = hosts_file.read_text(errors="replace") if hosts_file.exists() else ""
    rows = (line.partition("#")[0].lower().split() for line in text.splitlines())
    # The file, and not the resolver, which would ask a name server.
    address = next((row[0] for row in rows if name.lower() in row[1:]), None)
    if address is None or not (address.startswith("127.") or address == "::1"):
        return Finding("hostname", "ok", f"{name} is not a loopback address in /etc/hosts.")
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return Finding("hostname", "ok", f"{name} is {address}, but GLOO_SOCKET_IFNAME is set.")
    return Finding(
        "hostname",
        "fail" if has_peers else "warn",
        f"{name} resolves to {address}, so Gloo gets 'connection refused' from other nodes.",
        "Give it the machine's network address in /etc/hosts, or set GLOO_SOCKET_IFNAME.",
    )


def shared_memory(path: str = "/dev/shm") -> Finding:
    free = shutil.disk_usage(path).free if os.path.isdir(path) else 0
    detail = f"/dev/shm has {free / 2**20:.0f} MiB free."
    if free >= 2**30:
        return Finding("shared-memory", "ok", detail)
    return Finding(
        "shared-memory",
        "fail" if free < 2**27 else "warn",
        f"{detail} Ray's object store and simulators die with SIGBUS when it is full.",
        "Start the container with --shm-size=8g, or run: mount -o remount,size=8G /dev/shm",
    )


def descriptors() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    detail = f"A process may have {limit} files open."
    if limit >= 4096:
        return Finding("descriptors", "ok", detail)
    return Finding(
        "descriptors",
        "fail" if limit < 1024 else "warn",
        f"{detail} Each guarded env takes about 15, and new connections fail when none is left.",
        "Run ulimit -n 65536 before the run, and before `ray start`.",
    )


def proxies(environ: Mapping[str, str], hosts: Sequence[str]) -> Finding:
    names = [name for name in environ if name.lower() in _PROXY_VARIABLES and environ[name]]
    exempt = environ.get("no_proxy", environ.get("NO_PROXY", "")).lower().split(",")
    exempt = [entry.strip().lstrip(".") for entry in exempt if entry.strip()]
    captured = [
        host
        for host in dict.fromkeys(["127.0.0.1", *hosts])
        # Python's own clients know no address ranges.
        if not any(entry in ("*", host) or host.endswith(f".{entry}") for entry in exempt)
    ]
    if not (names and captured):
        return Finding("proxy", "ok", "No proxy captures the pool's addresses.")
    return Finding(  # without the values, which may hold a password
        "proxy",
        "fail",
        f"With {', '.join(names)} set, clients send calls for {', '.join(captured)} to the proxy.",
        f"Add {','.join(captured)} to both no_proxy and NO_PROXY.",
    )


def reach(endpoint: Endpoint) -> Finding:
    try:
        socket.create_connection((endpoint.host, endpoint.port), _REACH_SECONDS).close()
    except OSError as error:
        remedy = "Check that it listens on that address, and that no firewall is in between."
        return Finding("reach", "fail", f"Cannot reach {endpoint.address}: {error}.", remedy)
    return Finding("reach", "ok", f"{endpoint.address} accepts a connection.")
