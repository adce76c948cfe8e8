"""The private names that the adapters share. They ship in the same wheel, so these may change."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from envpool_mgr._backends.fault_rules import is_connection_error
from envpool_mgr._backends.gpus import visible as visible_gpus
from envpool_mgr._backends.listening import CHALLENGE, TOKEN_VARIABLE, is_authorized, required_token
from envpool_mgr._backends.loopback import confine_own
from envpool_mgr._backends.ports import is_listening
from envpool_mgr._backends.process import Log, this_machine
from envpool_mgr._config import read_pool
from envpool_mgr._doctor import check_machine
from envpool_mgr._doctor.findings import Finding
from envpool_mgr._doctor.machine import reach as check_reach
from envpool_mgr._env import rows
from envpool_mgr._env.child.bad_rows import MaskOption
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.multi_agent import SavesAgents
from envpool_mgr._env.spec.plan import EnvOptions
from envpool_mgr._env.spec.recipe import Factory
from envpool_mgr._errors import describe_error, require_private
from envpool_mgr._evaluation.replaying import replaying
from envpool_mgr._forks import private as close_in_forks
from envpool_mgr._loop_thread import LoopThread
from envpool_mgr._observe.counts import FAULT_KINDS, FaultKind
from envpool_mgr._observe.lost_time import LostTime, Span
from envpool_mgr._observe.summary import pool_closed as sum_up_pool
from envpool_mgr._options import count, seconds
from envpool_mgr._pickling import pickled
from envpool_mgr._pool.info import PoolInfo
from envpool_mgr._pool.pool import info_of
from envpool_mgr._references import resolve

if TYPE_CHECKING:  # they load aiohttp, so `__getattr__` gets them on first use
    from envpool_mgr._services import Call, StickyServer, UnprovedReply

__all__ = [
    "CHALLENGE",
    "FAULT_KINDS",
    "TOKEN_VARIABLE",
    "Call",
    "EnvOptions",
    "Factory",
    "FaultKind",
    "Finding",
    "Log",
    "LoopThread",
    "LostTime",
    "MaskOption",
    "PoolInfo",
    "SavesAgents",
    "Span",
    "StickyServer",
    "UnprovedReply",
    "check_machine",
    "check_reach",
    "close_in_forks",
    "confine_own",
    "count",
    "describe_error",
    "info_of",
    "is_authorized",
    "is_connection_error",
    "is_listening",
    "is_wrapped_inside",
    "needs_extra",
    "pickled",
    "read_pool",
    "replaying",
    "require_private",
    "required_token",
    "resolve",
    "rows",
    "seconds",
    "sum_up_pool",
    "this_machine",
    "visible_gpus",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("envpool_mgr._services"), name)


def is_wrapped_inside(env: ResilientEnv, kind: type) -> bool:
    """Whether its factory has put a wrapper of that class around the env."""
    return env._run(env._is_wrapped(kind))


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
