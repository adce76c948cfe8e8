"""A stand-in for a CARLA server, for tests. It is not CARLA, and needs no GPU.

It speaks the wire protocol of 0.9.15 and 0.9.16 well enough for the official client, on loopback:
one straight road, vehicles, cameras, collisions and the traffic manager. Run it with
`python -m envpool_mgr_adapters.carla.standin --port 2000`.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from pathlib import Path

from envpool_mgr import ConfigError, Endpoint
from envpool_mgr_adapters.carla import _rpc

__all__ = ["inject", "install"]

_FAULTS = (
    "crash",
    "freeze",
    "silent_stream",
    "stuck_game_thread",
    "crash_in_traffic_step",
    "other_release",
    "none",
)


def inject(endpoint: Endpoint | str, fault: str, *, timeout: float = 10.0) -> None:
    """Gives a running stand-in a fault, by its name. `"none"` ends any but a crash or a freeze."""
    if fault not in _FAULTS:
        raise ConfigError(f"fault must be one of {', '.join(_FAULTS)}; got {fault!r}.")
    with contextlib.closing(_rpc.Connection(Endpoint.parse(endpoint), timeout)) as connection:
        connection.call("standin_fault", fault, timeout=timeout)


def install(folder: str | os.PathLike[str]) -> Path:
    """Makes `folder` a `CARLA_ROOT` whose script starts the stand-in, and returns it.

    Like CARLA's own, the script runs the server as its child and does not `exec` it. Raises
    `FileExistsError` rather than replace a script that is there.
    """
    root = Path(folder)
    root.mkdir(parents=True, exist_ok=True)
    script = root / "CarlaUE4.sh"
    with script.open("x") as file:
        file.write(f'#!/bin/sh\n{shlex.quote(sys.executable)} -m {__name__} "$@"\nexit $?\n')
    script.chmod(0o755)
    return root
