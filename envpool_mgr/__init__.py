"""Keeps reinforcement-learning runs alive, and their data clean, when simulators fail."""

from typing import TYPE_CHECKING, Any

from envpool_mgr._backends.attached import Attached
from envpool_mgr._backends.command import Command
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.probes import HttpProbe, TcpProbe
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import FAULT_KEY, Fault
from envpool_mgr._errors import (
    ConfigError,
    EnvPoolError,
    FaultBudgetExceeded,
    InstanceLost,
    PoisonInput,
    PoolUnavailable,
)
from envpool_mgr._observe.incidents import Incident, read_incidents
from envpool_mgr._observe.status import PoolStatus, SlotStatus
from envpool_mgr._pool.lease import Lease
from envpool_mgr._pool.pool import Pool

if TYPE_CHECKING:
    from envpool_mgr._rpc import GrpcEnv, GrpcProbe, GrpcServer, RemoteEnvError

__all__ = [
    "FAULT_KEY",
    "Attached",
    "Command",
    "ConfigError",
    "Endpoint",
    "EnvPoolError",
    "Fault",
    "FaultBudgetExceeded",
    "GrpcEnv",
    "GrpcProbe",
    "GrpcServer",
    "HttpProbe",
    "Incident",
    "InstanceLost",
    "Lease",
    "PoisonInput",
    "Pool",
    "PoolStatus",
    "PoolUnavailable",
    "RemoteEnvError",
    "ResilientEnv",
    "SlotStatus",
    "TcpProbe",
    "read_incidents",
]


def __getattr__(name: str) -> Any:
    # gRPC is loaded on first use: every env's process imports this package, and few need it.
    if name in __all__:
        from envpool_mgr import _rpc

        return getattr(_rpc, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
