"""What a handle knows about its pool without asking."""

from __future__ import annotations

import socket
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PoolInfo:
    name: str
    size: int
    capacity: int
    address: str
    log_dir: str
    hostname: str
    owner_pid: int
    attached: bool
    single_use: bool
    recycles: bool
    # The default time-outs, with the backend's in place of ours.
    timeouts: dict[str, float]
    # The backend's `fault_on`, pickled: loading it may import the simulator's client.
    fault_on: bytes

    def explain_unreachable(self, error: OSError) -> str:
        if self.hostname != socket.gethostname():
            return (
                f"Pool {self.name!r} runs on {self.hostname}, and a Pool serves only its own "
                "machine. Across machines use RayPool, or a pool of Attached servers on each."
            )
        if isinstance(error, FileNotFoundError | ConnectionError):
            return (
                f"Pool {self.name!r} is gone: it was closed, or its owner, process "
                f"{self.owner_pid}, has died."
            )
        return f"Cannot reach pool {self.name!r} at {self.address}: {error}."
