"""What a fault is, and what is seen of one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._backends.process import Exit
from envpool_mgr._errors import ConfigError
from envpool_mgr._observe.counts import FaultKind

if TYPE_CHECKING:
    from envpool_mgr._pool.client import Claim

FAULT_KEY = "envpool_fault"
# Observation, reward, terminated, truncated, info.
Step = tuple[Any, Any, Any, Any, dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A failure of an env's process or of its server.

    Attributes:
        kind: `timeout`, `crash`, `disconnect`, `stalled` or `bad_data`.
        detail: What happened, in one line.
        operation: What was asked of the env: `step`, `reset`, `build`, `render` and so on.
        time: Unix time.
        episode: How many episodes this wrapper has begun.
        step: How many steps of the episode had succeeded.
        seed: The last seed that the inner env was given.
        recent_actions: The episode's last actions. In a `step`, the last one met the fault.
        slot: The leased slot. Like `generation` and `endpoint`, it is None without a pool.
        exit_code: How the process ended whose death this is: the env's own, a simulator that the
            env has started, or the leased server. A negative one is a signal. None if none has.
        resumed: Whether its episode was replayed on another env, and has gone on.
        reproduced: Whether its step has failed again on a fresh instance. None if it was not tried.
    """

    kind: FaultKind
    detail: str
    operation: str
    time: float
    episode: int
    step: int
    seed: int | None
    recent_actions: tuple[Any, ...]
    slot: int | None
    generation: int | None
    endpoint: Endpoint | None
    exit_code: int | None = None
    resumed: bool = False
    reproduced: bool | None = None

    def __str__(self) -> str:
        where = "" if self.slot is None else f" on slot {self.slot}"
        return f"{self.kind} in {self.operation}{where}: {self.detail.rstrip('.')}"


@dataclass(frozen=True)
class Symptom:
    """What was seen of a call that has failed."""

    # None if the env raised `error`, which is the user's bug unless the server proves dead.
    kind: FaultKind | None
    detail: str
    stack: str = ""
    error: BaseException | None = None
    # It was some other service that failed, and neither this env nor its server.
    is_elsewhere: bool = False
    # The observation has the wrong form, and not merely a NaN.
    is_misfit: bool = False
    # How the env's own process ended, or a simulator that it has started.
    exit: Exit | None = None
    # The step has ended its episode, and was slow, or no open connection shows that the server is
    # still alive. The env holds that step back until the guard asks for it.
    doubted_ending: Literal["hung up", "unconnected", "slow"] | None = None
    # It was cut by a learned deadline, and may only be slow.
    is_hasty: bool = False
    # Whose process a signal has stopped. "env" includes the simulators that it has started.
    stopped: Literal["env", "server"] | None = None
    # The states of the generators that a reset draws from, as this one has found them.
    chance: dict[Any, Any] | None = None
    # A process that the env has started ended during this reset, and nobody knows how.
    child_has_ended: bool = False


@dataclass(eq=False)
class Faulted(Exception):
    """Ends an attempt that has met a fault. It never reaches the caller."""

    symptom: Symptom
    claim: Claim | None = None
    fails_probe: bool = False
    # False if its server has merely left after an episode, which is no failure.
    is_reported: bool = True


@dataclass(eq=False)
class Raised(Exception):
    """Carries the user's exception out of our coroutines, which would alter a `StopIteration`."""

    error: BaseException
    # What was seen, in which operation, if it is an exception of the env's own code.
    symptom: Symptom | None = None
    operation: str = ""

    def is_like(self, other: Raised) -> bool:
        """Whether both are of one type, from one line, in one operation."""
        stacks = (each.symptom.stack if each.symptom else "" for each in (self, other))
        ours, theirs = (stack.rpartition('  File "')[2].partition("\n")[0] for stack in stacks)
        is_same_place = (self.operation, ours) == (other.operation, theirs)
        return is_same_place and type(self.error) is type(other.error)


class OutOfTime(Exception):
    """Ends a replay at its `resume_timeout`. It never reaches the caller."""


def spaces_changed(evidence: str) -> ConfigError:
    return ConfigError(
        f"The env's spaces changed: {evidence}. They must stay the same for a wrapper's whole "
        "life, so pad the observation, or make one wrapper for each shape."
    )
