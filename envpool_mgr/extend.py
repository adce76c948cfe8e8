"""What the author of a backend, a probe or a trainer's adapter needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from envpool_mgr._backends.base import Backend, FaultRule, Instance, Launch, StartFailed
from envpool_mgr._backends.fault_rules import is_connection_error
from envpool_mgr._backends.listening import TOKEN_VARIABLE, check_exposure, is_authorized
from envpool_mgr._backends.ports import is_listening
from envpool_mgr._backends.probes import Probe
from envpool_mgr._backends.process import Exit, Log, Process, this_machine
from envpool_mgr._config import read_pool
from envpool_mgr._doctor import check_machine
from envpool_mgr._doctor.findings import Finding
from envpool_mgr._doctor.machine import reach as check_reach
from envpool_mgr._env.group import EnvGroup
from envpool_mgr._env.multi_agent import GuardedAgents
from envpool_mgr._env.process.portable import dump_error, load_error
from envpool_mgr._env.spec.building import Deadlines, current_deadlines
from envpool_mgr._env.spec.plan import EnvOptions, EnvPlan
from envpool_mgr._env.spec.recipe import Factory
from envpool_mgr._env.together import run_ahead
from envpool_mgr._errors import describe_error
from envpool_mgr._loop_thread import LoopThread
from envpool_mgr._observe.counts import FAULT_KINDS, FaultKind
from envpool_mgr._options import count, seconds
from envpool_mgr._pickling import pickled
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._pool.pool import info_of
from envpool_mgr._pool.relay import Relay, Switchboard
from envpool_mgr._references import resolve
from envpool_mgr._verbs import HttpVerbs

__all__ = [
    "FAULT_KINDS",
    "TOKEN_VARIABLE",
    "Backend",
    "Deadlines",
    "EnvGroup",
    "EnvOptions",
    "EnvPlan",
    "Exit",
    "Factory",
    "FaultKind",
    "FaultRule",
    "Finding",
    "GuardedAgents",
    "HttpVerbs",
    "Instance",
    "Launch",
    "Log",
    "LoopThread",
    "PoolInfo",
    "Probe",
    "Process",
    "Relay",
    "StartFailed",
    "Switchboard",
    "check_exposure",
    "check_machine",
    "check_reach",
    "count",
    "current_deadlines",
    "describe_error",
    "dump_error",
    "info_of",
    "is_authorized",
    "is_connection_error",
    "is_listening",
    "load_error",
    "needs_extra",
    "pickled",
    "read_pool",
    "resolve",
    "run_ahead",
    "seconds",
    "this_machine",
]


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around an adapter's imports: makes a missing package name the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install the {extra} extra: pip install 'envpool-mgr[{extra}]', or in a "
            f"clone pip install '.[{extra}]'.",
            name=error.name,
        ) from error
