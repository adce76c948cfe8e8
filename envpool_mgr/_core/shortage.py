"""Notices a pool that limps on with slots down."""

from __future__ import annotations

from collections.abc import Callable

from envpool_mgr._core.agenda import Agenda
from envpool_mgr._core.commands import Announce
from envpool_mgr._core.rules import PROBATION_SECONDS, WARN_AFTER_SECONDS, WARN_EVERY_SECONDS, Rules
from envpool_mgr._core.slot import Slot

_LOOK_AGAIN = 1.0


class Shortage:
    """A slot is down from a failure until it is ready again."""

    def __init__(
        self, rules: Rules, agenda: Agenda, slots: list[Slot], give_up: Callable[[str], None]
    ) -> None:
        self._rules = rules
        self._agenda, self._slots = agenda, slots
        self._give_up = give_up
        self._down: dict[Slot, float] = {}
        self._on_probation: set[Slot] = set()
        # How many were down at the last warning. Only more than that is news.
        self._warned_of = 0

    def went_down(self, slot: Slot) -> None:
        self._agenda.cancel(("probation", slot))
        self._down[slot] = self._down.get(slot, self._agenda.now)
        self._on_probation.discard(slot)
        if not (self._agenda.is_set("news") or len(self._down) <= self._warned_of):
            self._agenda.after("news", WARN_AFTER_SECONDS, self._warn)
        if self._too_few(len(self._down)) and not self._agenda.is_set("grace"):
            self._agenda.after("grace", self._rules.min_ready_grace, self._grace_ended)

    def came_up(self, slot: Slot) -> None:
        if slot not in self._down or slot in self._on_probation:
            return
        if slot.failures <= 1:
            self._forget(slot)
        else:
            # In a crash loop it is up for moments, which must not set the clocks back.
            self._on_probation.add(slot)
            self._agenda.after(("probation", slot), PROBATION_SECONDS, lambda: self._forget(slot))

    def excuse(self, slot: Slot) -> None:
        """It is down because somebody wants that."""
        self._agenda.cancel(("probation", slot))
        if slot in self._down:
            self._forget(slot)

    def silence(self) -> None:
        for key in ("news", "reminder", "grace"):
            self._agenda.cancel(key)
        self._warned_of = 0

    def _forget(self, slot: Slot) -> None:
        del self._down[slot]
        self._on_probation.discard(slot)
        if not self._too_few(len(self._down)):
            self._agenda.cancel("grace")
        if not self._down:
            if self._warned_of:
                self._agenda.emit(Announce("info", f"Pool {self._rules.name!r} is whole again."))
            self.silence()
        self._warned_of = min(self._warned_of, len(self._down))

    @property
    def _size(self) -> int:
        return sum(not slot.is_surplus for slot in self._slots)

    def _too_few(self, down: int) -> bool:
        return self._size - down < self._rules.min_ready

    def _really_down(self) -> list[Slot]:
        return [slot for slot in self._down if slot not in self._on_probation]

    def _warn(self) -> None:
        down = self._really_down()
        lasted = self._agenda.now - self._down[down[0]] if down else 0.0
        if lasted < WARN_AFTER_SECONDS - 0.001:  # the slot that set the timer is back
            self._agenda.after("news", min(WARN_AFTER_SECONDS - lasted, _LOOK_AGAIN), self._warn)
            return
        self._warned_of = len(self._down)
        message = (
            f"Pool {self._rules.name!r} is degraded: {len(down)} of {self._size} instances "
            f"are down. Slot {down[0].index}, down for {lasted:.0f} s, {down[0].last_failure}."
        )
        self._agenda.emit(Announce("warning", message))
        self._agenda.after("reminder", WARN_EVERY_SECONDS, self._warn)

    def _grace_ended(self) -> None:
        rules, down = self._rules, len(self._really_down())
        if not self._too_few(down):
            self._agenda.after("grace", _LOOK_AGAIN, self._grace_ended)
            return
        self._give_up(
            f"only {self._size - down} of {self._size} instances were up after "
            f"min_ready_grace={rules.min_ready_grace:g} s, fewer than min_ready={rules.min_ready}"
        )
