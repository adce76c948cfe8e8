"""Launches SUMO, and probes it without connecting."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import traci
from traci.exceptions import FatalTraCIError

from envpool_mgr import Command, ConfigError, Endpoint
from envpool_mgr._for_adapters import is_listening
from envpool_mgr.extend import Probe


def find_tool(name: str = "sumo") -> Path:
    """One of SUMO's programs, from `SUMO_HOME`, the `eclipse-sumo` package or the `PATH`."""
    package = importlib.util.find_spec("sumo")
    homes = [os.environ.get("SUMO_HOME"), *((package and package.submodule_search_locations) or ())]
    for candidate in (*(os.path.join(home, "bin", name) for home in homes if home), name):
        if found := shutil.which(candidate):
            return Path(found)
    raise ConfigError(
        f"Cannot find SUMO's {name!r}. Set SUMO_HOME, or install the sumo extra: "
        "pip install 'envpool-mgr[sumo]'."
    )


def connect(endpoint: Endpoint) -> Any:
    """A TraCI connection to a leased SUMO. It tries once, and leaves any retry to the pool."""
    return traci.connection.Connection(endpoint.host, endpoint.port, None, None, False)


class SumoProbe(Probe):
    """Passes while a SUMO on this machine waits for its client.

    It looks for the listening socket. A connection would count as SUMO's one client, and end it.
    """

    def check(self, endpoint: Endpoint, timeout: float) -> None:
        if not is_listening(endpoint.port):
            raise ConnectionError(f"nothing on this machine listens on port {endpoint.port}")


class SumoServer(Command):
    """Runs `sumo ARGS --remote-port PORT` in each slot, and a new one after each lease.

    Args:
        args: SUMO's arguments, such as `["-c", "city.sumocfg"]`.
        binary: The program. By default `find_tool("sumo")`.
        env: As for `Command`, and so is every other option.
    """

    fault_on = (FatalTraCIError,)

    def __init__(
        self,
        args: Sequence[str | os.PathLike[str]],
        *,
        binary: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(args, str | os.PathLike):
            raise ConfigError(f"args must be a list, such as ['-c', {str(args)!r}].")
        if any(str(arg).startswith("--remote-port") for arg in args):
            raise ConfigError("args must not set --remote-port: the pool picks it.")
        program = Path(binary) if binary else find_tool()
        # Without its home SUMO would fetch its XML schemas from the web.
        home = program.resolve().parent.parent
        known = {"SUMO_HOME": str(home)} if (home / "data" / "xsd").is_dir() else {}
        super().__init__(
            [program, *args, "--remote-port", "{port}"],
            env={**known, **(env or {})},
            single_use=True,
            **{"probe": SumoProbe(), **options},
        )
