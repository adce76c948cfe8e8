"""What a backend is, and what it is handed."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.process import Exit, Log, tree_memory

# Exception types, or a function that says whether an exception is a fault.
FaultRule = type[BaseException] | Sequence[type[BaseException]] | Callable[[BaseException], bool]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Which instance to start, and how it talks back to the pool."""

    slot: int
    generation: int
    host: str
    log: Log
    # Call this, from any thread, as soon as the instance ends by itself.
    on_exit: Callable[[Exit], None]
    # The devices that a cluster has set aside for it.
    gpus: tuple[str, ...] = ()
    # A folder that goes with the pool, for the instance's temporary one.
    folder: str | None = None
    # Of an attached server whose address has come from a function.
    endpoint: Endpoint | None = None


@dataclass(kw_only=True)
class Instance:
    """A started server. Subclass it to keep what `probe` and `stop` need."""

    endpoint: Endpoint
    # The root of its process tree on this machine, for memory limits and fault injection.
    pid: int | None = None
    log_path: Path | None = None
    # In a cluster: its node, and `this_machine()` there.
    node: str | None = None
    machine: str | None = None


class StartFailed(Exception):
    """Raised by `Backend.probe` when a starting instance can never become ready."""


class Backend(abc.ABC):
    """Starts, probes and stops instances.

    The pool calls each method from a thread of its own, so it may block, and calls for different
    slots overlap. Keep an instance's state on the `Instance`: one backend may serve several pools.
    """

    # The only size that a pool on this backend can have, if there is one.
    size: int | None = None
    # Somebody else runs the servers: `stop` ends nothing, and a pool waits for them without limit.
    attached: bool = False
    # An instance serves one client, and is replaced after each lease.
    single_use: bool = False
    # Exceptions of this simulator's client that are faults. It must survive pickling.
    fault_on: FaultRule = ()
    # Better defaults for the time-outs, `max_starting` and the `recycle_*` limits, by name.
    defaults: Mapping[str, Any] = MappingProxyType({})
    # A slot's next instance can start while the last one still runs, since they share nothing.
    _may_overlap: bool = False
    # The commands that serve set this: the `UpdateFile` in which the pool keeps its updates.
    _update_file: Any = None

    @abc.abstractmethod
    def start(self, launch: Launch) -> Instance:
        """Launches an instance without waiting for it to be ready. If it raises, none runs."""

    @abc.abstractmethod
    def probe(self, instance: Instance, timeout: float) -> None:
        """Raises unless the instance is healthy. It must not advance the simulation.

        `ConfigError` says that no restart will help, so a pool that has never worked gives up.
        """

    @abc.abstractmethod
    def stop(self, instance: Instance, grace: float) -> None:
        """Ends the instance, by force after `grace` seconds, and returns once nothing is left.

        It may be dead or frozen, or have been stopped already. If this raises it is called again.
        """

    def _knock(self, instance: Instance, timeout: float) -> None:
        """As `probe`, but of an instance that has yet to be prepared or given its updates."""
        self.probe(instance, timeout)

    def describe(self) -> str:
        """What it serves, the same in every run, with no secret. An evaluation records it."""
        return type(self).__name__

    def memory(self, instance: Instance) -> int:
        """The bytes that `recycle_memory` is compared with."""
        return tree_memory(instance.pid) if instance.pid else 0
