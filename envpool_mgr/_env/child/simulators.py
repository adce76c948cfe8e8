"""Tells whether an exception, or the end of an episode, came from the death of a simulator.

It did if a process that the env has started was just killed by a signal, or exited with an error. A
step that works after such a death is a fault too, if the simulator was killed or had a socket. A
helper that exits with 0 or that the env ends itself is no fault, nor is a command whose exit code
is its answer. A bug that makes the env hang up, so that its simulator exits with an error, cannot
be told from a crash. That is why the fault's text names the env's exception.
"""

from __future__ import annotations

import resource
import time
from collections.abc import Callable

from envpool_mgr._backends.out_of_memory import Kills
from envpool_mgr._backends.process import Exit
from envpool_mgr._env.child.offspring import Death, offspring
from envpool_mgr._errors import describe_error

# A launcher takes a moment to pass on its child's status, and a script to exit after it hangs up.
PATIENCE_SECONDS = 0.25
# A scheduler stops a job one process at a time.
_STOPPED_SECONDS = 1.0


class SimulatorLost(ConnectionError):
    """A process that the env has started has died. It travels over gRPC too."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class OwnSimulators:
    """For one env that may start processes. Deaths are told by their `Death.number`."""

    def __init__(self, patience: float = PATIENCE_SECONDS) -> None:
        self._offspring, self._patience = offspring(), patience
        self.glance, self._kills = self._offspring.glance, Kills()
        self._offspring.look()
        self._outlived = self._before_call = self._before_episode = self._offspring.count
        self._collected = _work_of_collected_children()

    def call_begins(self) -> None:
        """A death is old news once a whole step or reset has worked after it."""
        self._offspring.glance()
        self._outlived, self._before_call = self._before_call, self._offspring.count

    def reset_begins(self) -> None:
        self.call_begins()
        self._collected = _work_of_collected_children()

    def has_collected_in_reset(self) -> bool:
        """Native code can start a simulator and collect its exit, with no look in between."""
        return _work_of_collected_children() != self._collected

    def step_worked(self) -> SimulatorLost | None:
        """After a `glance` that has looked. An env may catch its simulator's death, and step on."""
        offspring = self._offspring
        self._outlived, self._before_call = self._before_call, offspring.count
        if self._outlived != self._before_call:
            offspring.look_soon()
        for death in offspring.deaths.copy():
            if death.number > self._before_episode and _is_loss(death):
                return self.cause_of_result("the env went on")
        return None

    def stopped_simulator(self) -> str | None:
        """The name of one that a signal has stopped, at the last look and for a second more."""
        deadline = time.monotonic() + _STOPPED_SECONDS
        while True:
            simulators = (
                each for each in list(self._offspring.living.values()) if each.is_simulator
            )
            name = next((s.name for s in simulators if s.is_stopped and not s.is_pausable), None)
            if name is None or time.monotonic() >= deadline:
                return name
            time.sleep(0.05)
            self._offspring.look()

    def episode_began(self) -> None:
        self._offspring.look()
        if self._offspring.living:
            self._kills.look()
            self._offspring.note_lasting()
        if any(process.is_simulator for process in list(self._offspring.living.values())):
            self._before_episode = self._offspring.count

    def cause_of_error(
        self, error: BaseException, *, in_step: bool = False
    ) -> SimulatorLost | None:
        """In a step, the mere exit code of a command that began after the reset is its answer."""

        def counts(death: Death) -> bool:
            may_matter = not in_step or death.has_lasted or (death.code or 0) <= 0
            return death.number > self._outlived and may_matter

        return self._await(counts, f"the env raised {describe_error(error)}", is_expected=True)

    def cause_of_result(self, sequel: str = "the env ended its episode") -> SimulatorLost | None:
        """An env may hide a lost simulator for many steps, so that counts for the episode."""

        def counts(death: Death) -> bool:
            is_fresh = death.is_simulator and death.number > self._outlived
            return death.number > self._before_episode and (is_fresh or _is_loss(death))

        return self._await(counts, sequel, is_expected=False)

    def _await(
        self, counts: Callable[[Death], bool], sequel: str, *, is_expected: bool
    ) -> SimulatorLost | None:
        deadline = time.monotonic() + self._patience
        while True:
            self._offspring.look()
            deaths = [death for death in self._offspring.deaths.copy() if counts(death)]
            if known := [(death.code, death.name) for death in deaths if death.code is not None]:
                code, name = min(known)  # a signal says more than what a launcher makes of it
                ending = Exit(code, out_of_memory=code in (-9, 137) and self._kills.are_recent())
                return SimulatorLost(f"the simulator ({name}) {ending}, and {sequel}", code)
            is_undecided = is_expected or deaths or self._offspring.ending
            may_follow = is_undecided and self._offspring.living
            if not may_follow or time.monotonic() >= deadline:
                return None
            time.sleep(0.005)


def _work_of_collected_children() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def _is_loss(death: Death) -> bool:
    """Whether no later step can be real. A helper may fail, and the episode go on."""
    return death.is_simulator and death.code is not None and (death.code < 0 or death.is_server)
