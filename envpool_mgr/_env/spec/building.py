"""What a wrapper tells an env while it is built."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from envpool_mgr._options import DEFAULT_TIMEOUTS

if TYPE_CHECKING:
    from envpool_mgr._env.child.carried import Saved


@dataclass(frozen=True)
class Deadlines:
    step_timeout: float = DEFAULT_TIMEOUTS["step_timeout"]
    reset_timeout: float = DEFAULT_TIMEOUTS["reset_timeout"]


@dataclass(frozen=True)
class Briefing:
    deadlines: Deadlines = Deadlines()
    replacement_number: int = 0
    # The pickled attributes that earlier envs pass on.
    carried: Saved | None = None
    # When the wrapper was made, on the clock of files.
    made_at: float = 0.0


briefing: ContextVar[Briefing] = ContextVar("briefing")


def current_deadlines() -> Deadlines:
    """Inside a factory, the deadlines of the wrapper that calls it; elsewhere, the defaults.

    A client with time-outs of its own can take these, so that the user sets them once.
    """
    return briefing.get(Briefing()).deadlines


def replacement_number() -> int:
    """Inside a factory, how many envs its wrapper has had before this one; elsewhere, 0.

    Put it in the names of the env's files, so that a replacement does not overwrite them. An env
    that was never reset, as one that was built only to find out the spaces, does not count.
    """
    return briefing.get(Briefing()).replacement_number
