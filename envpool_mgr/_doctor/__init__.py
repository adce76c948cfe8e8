"""Finds the set-up mistakes that look like simulator failures."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from envpool_mgr._doctor import machine, shipping, versions
from envpool_mgr._doctor.findings import Finding


def check_machine(hosts: Sequence[str] = (), *, has_peers: bool = False) -> list[Finding]:
    """What holds for every node. `hosts` are those that it must reach. It contacts nothing."""
    return [
        machine.hostname(has_peers=has_peers),
        machine.shared_memory(),
        machine.descriptors(),
        machine.proxies(os.environ, hosts),
        shipping.registration(os.environ),
        versions.versions(),
    ]


def check_driver() -> list[Finding]:
    """What holds only where a run is started."""
    return [shipping.working_directory(Path.cwd(), os.environ), shipping.uv_hook(os.environ)]
