"""Notices a pool that limps on with slots down."""

from __future__ import annotations

from collections.abc import Callable

from envpool_mgr._core.agenda import Agenda
from envpool_mgr._core.commands import Announce
from envpool_mgr._core.rules import WARN_AFTER_SECONDS, WARN_EVERY_SECONDS, Rules
from envpool_mgr._core.slot import Slot


class Shortage:
    """A slot is down from a failure until it is ready again."""

    def __init__(self, rules: Rules, agenda: Agenda, give_up: Callable[[str], None]) -> None:
        self._rules = rules
        self._agenda = agenda
        self._give_up = give_up
        self._down: dict[Slot, float] = {}
        self._warned = False

    def went_down(self, slot: Slot) -> None:
        if slot in self._down:
            return
        self._down[slot] = self._agenda.now
        if not self._agenda.is_set("news"):
            self._agenda.after("news", WARN_AFTER_SECONDS, self._warn)
        if self._too_few() and not self._agenda.is_set("grace"):
            self._agenda.after("grace", self._rules.min_ready_grace, self._grace_ended)

    def came_up(self, slot: Slot) -> None:
        self._down.pop(slot, None)
        if not self._too_few():
            self._agenda.cancel("grace")
        if not self._down:
            self.silence()
            if self._warned:
                self._warned = False
                self._agenda.emit(Announce("info", f"Pool {self._rules.name!r} is whole again."))

    def silence(self) -> None:
        for key in ("news", "reminder", "grace"):
            self._agenda.cancel(key)

    def _too_few(self) -> bool:
        return self._rules.size - len(self._down) < self._rules.min_ready

    def _warn(self) -> None:
        slot, since = next(iter(self._down.items()))
        lasted = self._agenda.now - since
        if lasted < WARN_AFTER_SECONDS - 0.001:  # the slot that set the timer is back
            self._agenda.after("news", WARN_AFTER_SECONDS - lasted, self._warn)
            return
        self._warned = True
        message = (
            f"Pool {self._rules.name!r} is degraded: {len(self._down)} of {self._rules.size} "
            f"instances are down. Slot {slot.index}, down for {lasted:.0f} s, {slot.last_failure}."
        )
        self._agenda.emit(Announce("warning", message))
        self._agenda.after("reminder", WARN_EVERY_SECONDS, self._warn)

    def _grace_ended(self) -> None:
        rules = self._rules
        self._give_up(
            f"only {rules.size - len(self._down)} of {rules.size} instances were up after "
            f"min_ready_grace={rules.min_ready_grace:g} s, fewer than min_ready={rules.min_ready}"
        )
