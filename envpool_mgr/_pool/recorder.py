"""Logs a pool's restarts, and journals incidents with what is known about their instance."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from envpool_mgr._core.commands import PLANNED, NoteRestart
from envpool_mgr._core.rules import Rules
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._observe.log_dir import LogDir
from envpool_mgr._observe.status import RECENT_INCIDENTS
from envpool_mgr._pool.instances import Life

logger = logging.getLogger("envpool_mgr.pool")

# A scheduler stops a job with a signal to each process, and a server may die of its own a moment
# before the owner gets one. So an incident waits this long before it is journalled.
_HOLD_SECONDS = 0.5


class Recorder:
    """All of it runs on the runtime's loop."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        rules: Rules,
        log_dir: LogDir,
        lives: Mapping[int, Life],
    ) -> None:
        self._loop = loop
        self._held: deque[tuple[Incident, Path | None, bytes | None]] = deque()
        self._is_stopping = False
        self._rules = rules
        self._log_dir = log_dir
        self._lives = lives
        # A restart is journalled once its instance is gone, when the exit status is known.
        self._restarts: dict[int, Incident] = {}
        # A holder's report of a fault can arrive after the slot has moved on.
        self._previous: dict[int, Life] = {}
        self.recent: deque[Incident] = deque(maxlen=RECENT_INCIDENTS)
        self.latest: dict[int | None, tuple[float, str]] = {}

    def expect_stop(self) -> None:
        """The owner has been told to stop. What ends with it has not failed."""
        self._is_stopping = True

    def flush(self) -> None:
        while self._held:
            self._write_oldest()

    def restarting(self, note: NoteRestart) -> None:
        if self._is_stopping or note.reason == "used":  # the normal end of a single-use instance
            return
        name = self._rules.name
        # Each failure gets one warning, and a holder that met this one has given it.
        level = logging.INFO if note.witnessed or note.reason in PLANNED else logging.WARNING
        action = "Waiting for it" if self._rules.attached else "Restarting it"
        then = "" if note.reason == "requested" else f" {action}."
        logger.log(level, "Pool %r: slot %d %s.%s", name, note.slot, note.detail, then)
        self._restarts[note.slot] = Incident(
            time=time.time(),
            pool=name,
            event="restart",
            kind=note.reason,
            detail=note.detail,
            slot=note.slot,
            generation=note.generation,
        )

    def record_if_stopped(self, slot: int) -> None:
        if self._lives[slot].stopped:
            self._previous[slot] = self._lives[slot]
            if slot in self._restarts:
                self.record(self._restarts.pop(slot))

    def record(self, incident: Incident, episode: bytes | None = None) -> None:
        log_path = None
        for lives in (self._lives, self._previous):
            life = None if incident.slot is None else lives.get(incident.slot)
            if life is None or life.generation != incident.generation:
                continue
            log_path = life.instance.log_path if life.instance else None
            if life.exit is not None:
                incident.log_tail = life.exit.log_tail
                if incident.exit_code is None:
                    incident.exit_code, incident.exit_signal = life.exit.code, life.exit.signal
        self.recent.append(incident)
        if incident.kind not in PLANNED:
            self.latest[incident.slot] = incident.time, f"{incident.kind}: {incident.detail}"
        self._held.append((incident, log_path, episode))
        self._loop.call_later(_HOLD_SECONDS, self._write_oldest)

    def _write_oldest(self) -> None:
        incident, log_path, episode = self._held.popleft()
        if not self._is_stopping or incident.kind in PLANNED:
            self._log_dir.record(incident, tail_from=log_path, episode=episode)
