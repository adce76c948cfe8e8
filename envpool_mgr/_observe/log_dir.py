"""The folder for logs and the journal. A bad disk costs one warning, and never the run."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import logging
import os
import queue
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path

import msgspec

from envpool_mgr._backends.keeper import TAIL_BYTES
from envpool_mgr._backends.process import Log, last_lines, read_end
from envpool_mgr._core.commands import PLANNED
from envpool_mgr._errors import ConfigError
from envpool_mgr._observe.incidents import EPISODES_FOLDER, FILE_NAME, Incident

DEFAULT_MAX_BYTES = 16 * 2**20
_MAX_BACKLOG = 1000
# Episodes are large, so few may wait for the disk, and only the latest are kept there.
_MAX_EPISODE_BACKLOG, _MAX_EPISODES, _MAX_EPISODE_BYTES = 32, 200, 64 * 2**20
_CLOSE_SECONDS = 2.0
_HEADER = "--- slot {}, generation {} ---"
_SEARCHED_BYTES = 65536
# What Python's faulthandler writes, less its list of extension modules.
_FATAL_ERROR = re.compile(r"Fatal Python error: .*\n(?:(?:|  .*|.*most recent call first\):)\n)+")

logger = logging.getLogger("envpool_mgr.journal")


def checked_path(log_dir: str | os.PathLike[str] | None) -> Path | None:
    if not isinstance(log_dir, str | os.PathLike | None):
        raise ConfigError(f"log_dir must be a path; got {log_dir!r}.")
    return None if log_dir is None else Path(log_dir).expanduser().absolute()


class LogDir:
    """Without a `path` it is a temporary folder, which `close` keeps only after a failure."""

    def __init__(self, name: str, path: Path | None, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._name = name
        self._max_bytes = max_bytes
        self.is_temporary = self._disposable = path is None
        self._warned = threading.Lock()
        self._backlog: queue.Queue[tuple[Incident, Path | None, bytes | None] | None] = (
            queue.Queue()
        )
        self._writer: threading.Thread | None = None
        self.path = path or Path(tempfile.mkdtemp(prefix=f"envpool-mgr-{name}-"))
        self._make()

    def log(self, slot: int, generation: int) -> Log:
        self._make()
        header = _HEADER.format(slot, generation)
        return Log(self.path / f"{self._name}-{slot}.log", self._max_bytes, header, self._complain)

    def record(
        self, incident: Incident, *, tail_from: Path | None = None, episode: bytes | None = None
    ) -> None:
        """Adds to the journal in the background. To be called by one thread at a time."""
        self._disposable = self._disposable and incident.kind in PLANNED
        if self._writer is None:
            writer = threading.Thread(target=self._serve, name="envpool-journal", daemon=True)
            try:
                writer.start()
            except RuntimeError:  # at the limit on processes, which is when a record matters most
                self._write(incident, tail_from, episode)
                return
            self._writer = writer
            atexit.register(self._finish_writing)  # a script may end without closing its env
        if (waiting := self._backlog.qsize()) < _MAX_BACKLOG:
            episode = episode if waiting < _MAX_EPISODE_BACKLOG else None
            self._backlog.put((incident, tail_from, episode))
        else:
            self._complain(f"{_MAX_BACKLOG} incidents are waiting for the disk")

    def close(self) -> None:
        self._finish_writing()
        if self._disposable:
            shutil.rmtree(self.path, ignore_errors=True)

    def _make(self) -> None:
        """Again before each use, in case of a cleaner. The pool restores a temporary one."""
        try:
            if not self.is_temporary:
                self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._complain(str(error))

    def _finish_writing(self) -> None:
        if self._writer is not None:
            self._backlog.put(None)
            self._writer.join(_CLOSE_SECONDS)
            self._writer = None
            atexit.unregister(self._finish_writing)

    def _serve(self) -> None:
        while (item := self._backlog.get()) is not None:
            self._write(*item)

    def _write(self, incident: Incident, tail_from: Path | None, episode: bytes | None) -> None:
        self._make()
        if tail_from is not None:
            _add_from_log(incident, read_end(tail_from, _SEARCHED_BYTES))
        try:
            incident.episode_file = self._keep(episode) if episode else None
        except OSError as error:
            self._complain(str(error))
        try:
            self._append(msgspec.json.encode(incident) + b"\n")
        except (OSError, RecursionError, UnicodeError) as error:
            self._complain(str(error))

    def _keep(self, episode: bytes) -> str:
        (folder := self.path / EPISODES_FOLDER).mkdir(exist_ok=True)
        (new := folder / f"{time.time_ns()}-{os.getpid()}.json").write_bytes(episode)
        ours, total = (p for p in folder.iterdir() if re.fullmatch(r"\d+-\d+\.json", p.name)), 0
        for number, path in enumerate(sorted(ours, reverse=True), 1):
            with contextlib.suppress(FileNotFoundError):  # another writer has been quicker
                total += path.stat().st_size
                if number > _MAX_EPISODES or total > _MAX_EPISODE_BYTES:
                    path.unlink()
        return new.name

    def _append(self, line: bytes) -> None:
        path = self.path / FILE_NAME
        with path.open("a+b", buffering=0) as file:
            # Several pools and envs may share the folder. Forks do not inherit this kind of lock.
            fcntl.lockf(file, fcntl.LOCK_EX)
            status = os.fstat(file.fileno())
            if status.st_size and os.pread(file.fileno(), 1, status.st_size - 1) != b"\n":
                line = b"\n" + line  # or a torn line would spoil this one too
            if file.write(line) < len(line):
                raise OSError(f"{path} took only part of a line")
            full = status.st_size + len(line) >= self._max_bytes
            if full and os.path.samestat(status, path.stat()):
                path.replace(f"{path}.1")

    def _complain(self, problem: str) -> None:
        if self._warned.acquire(blocking=False):
            logger.warning(
                "Cannot write the logs of %r to %s (%s). The run goes on without them.",
                self._name,
                self.path,
                problem,
            )


def _add_from_log(incident: Incident, log: bytes) -> None:
    incident.log_tail = incident.log_tail or last_lines(log[-TAIL_BYTES:])
    own_header = _HEADER.format(incident.slot, incident.generation)
    own = log.decode(errors="replace").rpartition(own_header)[2].partition("--- slot ")[0]
    if fatal := _FATAL_ERROR.search(own):
        incident.stack = f"{fatal[0]}{incident.stack}"
