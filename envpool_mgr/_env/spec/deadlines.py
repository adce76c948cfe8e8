"""Tells an env, while it is built, the deadlines of its wrapper."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

from envpool_mgr._options import DEFAULT_TIMEOUTS


@dataclass(frozen=True)
class Deadlines:
    step_timeout: float = DEFAULT_TIMEOUTS["step_timeout"]
    reset_timeout: float = DEFAULT_TIMEOUTS["reset_timeout"]


building: ContextVar[Deadlines] = ContextVar("deadlines")


def current_deadlines() -> Deadlines:
    """Inside a factory, the deadlines of the wrapper that calls it; elsewhere, the defaults.

    A client with time-outs of its own can take these, so that the user sets them once.
    """
    return building.get(Deadlines())
