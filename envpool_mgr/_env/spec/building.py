"""What a wrapper tells an env while it is built."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._env.script_settings import ScriptSettings
from envpool_mgr._options import DEFAULT_TIMEOUTS


@dataclass(frozen=True)
class Deadlines:
    step_timeout: float = DEFAULT_TIMEOUTS["step_timeout"]
    reset_timeout: float = DEFAULT_TIMEOUTS["reset_timeout"]


@dataclass(frozen=True)
class BuildOptions:
    deadlines: Deadlines = Deadlines()
    replacement_number: int = 0
    # When the wrapper was made, on the clock of files.
    made_at: float = 0.0
    # What observations are checked against, if not the env's own space.
    observation_space: Any = None
    # Whatever the factory has seeded must not give the earlier envs' numbers again.
    needs_new_chance: bool = False
    # Whether to answer with the env's `Description`.
    describes: bool = False
    settings: ScriptSettings | None = None
    endpoint: Endpoint | None = None


being_built: ContextVar[BuildOptions] = ContextVar("being_built")


def current_deadlines() -> Deadlines:
    """Inside a factory, the deadlines of the wrapper that calls it; elsewhere, the defaults.

    A client with time-outs of its own can take these, so that the user sets them once.
    """
    return being_built.get(BuildOptions()).deadlines


def replacement_number() -> int:
    """Inside a factory, how many envs its wrapper has had before this one; elsewhere, 0.

    With it, each env can have files of its own. An env that was never reset,
    as one that was built only to find out the spaces, does not count.
    """
    return being_built.get(BuildOptions()).replacement_number
