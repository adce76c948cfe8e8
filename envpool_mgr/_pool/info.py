"""What a handle knows about its pool without asking."""

from __future__ import annotations

import functools
import os
import socket
from dataclasses import dataclass

import psutil


@dataclass(frozen=True, kw_only=True)
class PoolInfo:
    name: str
    # What `Backend.describe` says.
    backend: str
    # As the pool began. `Pool.size` and `Pool.max_size` ask how they stand.
    size: int
    max_size: int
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
    # In a cluster, the holder's node. `address` is then a relay there, which comes back by itself
    # unless a file beside it says that the pool is closed.
    node: str | None = None
    times_steps: bool = False
    # A server that is given up can be left running for a while, beside its slot's next.
    may_overlap: bool = False
    # Its attached servers come and go.
    is_elastic: bool = False
    is_log_dir_temporary: bool = False
    # The handle stands for whichever pool is published under `name`.
    follows_name: bool = False

    @property
    def may_come_back(self) -> bool:
        is_relayed = self.node is not None and not os.path.exists(f"{self.address}.closed")
        return is_relayed or self.follows_name

    @property
    def has_own_summary(self) -> bool:
        """Whether this process sums up its faults. For a trainer's workers, the pool does that."""
        if self.follows_name or self.node is not None:
            return self.node is None
        return self.owner_pid == os.getpid() or self.owner_pid not in _ancestors(os.getpid())

    def explain_unreachable(self, error: OSError) -> str:
        if self.node is not None and self.may_come_back:
            return (
                f"Pool {self.name!r} does not answer on this node ({error.strerror}). Its "
                "coordinator is restarting, or its driver has ended."
            )
        if self.node is not None:
            return f"Pool {self.name!r} is closed."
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


@functools.cache
def _ancestors(pid: int) -> list[int]:
    try:
        return [parent.pid for parent in psutil.Process(pid).parents()]
    except (OSError, psutil.Error):  # it is asked in a fault, which may be a lack of descriptors
        return []
