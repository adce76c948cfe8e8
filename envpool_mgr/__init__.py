"""Keeps reinforcement-learning runs alive, and their data clean, when simulators fail."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from envpool_mgr._backends.addresses import AddressFile, HostRecords
    from envpool_mgr._backends.attached import Attached
    from envpool_mgr._backends.command import Command
    from envpool_mgr._backends.endpoint import Endpoint
    from envpool_mgr._backends.probes import HttpProbe, TcpProbe
    from envpool_mgr._env.batch_env import ResilientBatchEnv
    from envpool_mgr._env.env import ResilientEnv
    from envpool_mgr._env.faults import FAULT_KEY, Fault
    from envpool_mgr._env.saving.checkpoints import restore, save
    from envpool_mgr._env.spec.building import replacement_number
    from envpool_mgr._env.vector import ResilientVectorEnv
    from envpool_mgr._errors import (
        ConfigError,
        EnvPoolError,
        FaultBudgetExceeded,
        InstanceLost,
        PoisonInput,
        PoolUnavailable,
    )
    from envpool_mgr._evaluation import Episode, Evaluation, evaluate, read_evaluation
    from envpool_mgr._observe.incidents import Incident, read_incidents
    from envpool_mgr._observe.status import PoolStatus, SlotStatus
    from envpool_mgr._pool.lease import Lease
    from envpool_mgr._pool.pool import Pool
    from envpool_mgr._rpc import GrpcEnv, GrpcProbe, GrpcServer, RemoteEnvError
    from envpool_mgr._services import BlockingServicePool, Gateway, Reply, ServicePool

__version__ = "0.2.0"

__all__ = [
    "FAULT_KEY",
    "AddressFile",
    "Attached",
    "BlockingServicePool",
    "Command",
    "ConfigError",
    "Endpoint",
    "EnvPoolError",
    "Episode",
    "Evaluation",
    "Fault",
    "FaultBudgetExceeded",
    "Gateway",
    "GrpcEnv",
    "GrpcProbe",
    "GrpcServer",
    "HostRecords",
    "HttpProbe",
    "Incident",
    "InstanceLost",
    "Lease",
    "PoisonInput",
    "Pool",
    "PoolStatus",
    "PoolUnavailable",
    "RemoteEnvError",
    "Reply",
    "ResilientBatchEnv",
    "ResilientEnv",
    "ResilientVectorEnv",
    "ServicePool",
    "SlotStatus",
    "TcpProbe",
    "evaluate",
    "read_evaluation",
    "read_incidents",
    "replacement_number",
    "restore",
    "save",
]

# Each name is loaded on first use: every env's process imports this package, and needs few of them.
_HOMES = {
    "_backends.addresses": ("AddressFile", "HostRecords"),
    "_backends.attached": ("Attached",),
    "_backends.command": ("Command",),
    "_backends.endpoint": ("Endpoint",),
    "_backends.probes": ("HttpProbe", "TcpProbe"),
    "_env.batch_env": ("ResilientBatchEnv",),
    "_env.env": ("ResilientEnv",),
    "_env.faults": ("FAULT_KEY", "Fault"),
    "_env.saving.checkpoints": ("restore", "save"),
    "_env.spec.building": ("replacement_number",),
    "_env.vector": ("ResilientVectorEnv",),
    "_errors": (
        "ConfigError",
        "EnvPoolError",
        "FaultBudgetExceeded",
        "InstanceLost",
        "PoisonInput",
        "PoolUnavailable",
    ),
    "_evaluation": ("Episode", "Evaluation", "evaluate", "read_evaluation"),
    "_observe.incidents": ("Incident", "read_incidents"),
    "_observe.status": ("PoolStatus", "SlotStatus"),
    "_pool.lease": ("Lease",),
    "_pool.pool": ("Pool",),
    "_rpc": ("GrpcEnv", "GrpcProbe", "GrpcServer", "RemoteEnvError"),
    "_services": ("BlockingServicePool", "Gateway", "Reply", "ServicePool"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
