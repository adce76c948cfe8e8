"""Keeps the record of updates on the disk, for the next process that serves the same run."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from envpool_mgr._errors import ConfigError
from envpool_mgr._pool import registry
from envpool_mgr._pool.senders import Sender
from envpool_mgr._pool.updates import Record, Replica, Update

VERSION = 1
# The file's time says when its pool last ran. An unknown trainer is taken to end with such a gap.
TOUCH_SECONDS, _LONGEST_GAP = 60.0, 3600.0
_SECRET_IN_QUERY = re.compile(r"(?<=[?&])[^=&]*(key|token|secret|password|auth)=[^&]*&?", re.I)

logger = logging.getLogger("envpool_mgr.pool")


class _Version(msgspec.Struct):
    version: int


class _Effect(msgspec.Struct):
    """An adapter, a pause or a sleep that a server may have."""

    part: str
    update: Update


class _Stored(_Version):
    names: list[str]
    backend: str
    latest: int
    updates: list[Update]
    servers: dict[str, list[_Effect]]
    trainer: Sender | None = None


class UpdateFile:
    """It reads what an earlier process has left, and raises `ConfigError` if it cannot.

    Args:
        names: What the pool serves. A file that shares any of them was written for this pool.
        backend: A file of another backend is from another run.

    Attributes:
        record: What is to be applied.
        replicas: By address, what the attached servers had been sent.
    """

    def __init__(
        self, log_dir: str | os.PathLike[str] | None, names: Collection[str], backend: str = ""
    ) -> None:
        folder = (Path(log_dir).expanduser() if log_dir else registry.run_folder()) / "updates"
        self._names, self._backend = sorted(names), _digest(backend)
        self.path = folder.absolute() / f"{_digest(' '.join(self._names))}.json"
        self._lock, self._has_warned = threading.Lock(), False
        self.record, self.replicas = Record(), dict[str, Replica]()
        if not self.path.exists():
            self.path = next(filter(self._shares_a_name, sorted(folder.glob("*.json"))), self.path)
        if self.path.exists():
            self._take_up(_read(self.path))

    def encode(self, record: Record, replicas: Mapping[str, Replica]) -> bytes:
        servers = {
            address: [_Effect(part, _public(update)) for (_, part), update in replica.has.items()]
            for address, replica in replicas.items()
        }
        updates = [_public(update) for update in record]
        stored = _Stored(
            VERSION, self._names, self._backend, record.latest, updates, servers, record.trainer
        )
        return msgspec.json.encode(stored)

    def write(self, content: bytes) -> None:
        """It blocks. A bad disk costs one warning, and leaves no older record to be applied."""
        new = self.path.with_suffix(".new")
        with self._lock:
            try:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with new.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                new.replace(self.path)
            except OSError as error:
                with contextlib.suppress(OSError):
                    self.path.unlink()
                if not self._has_warned:
                    self._has_warned = True
                    logger.warning("Cannot keep the updates: %s. A restart would lose them.", error)

    def touch(self, *, is_over: bool = False) -> None:
        """Notes that the run goes on, or that its user has ended it."""
        with self._lock, contextlib.suppress(OSError):
            os.utime(self.path, (0, 0) if is_over else None)

    def _shares_a_name(self, path: Path) -> bool:
        with contextlib.suppress(ConfigError):
            return not set(self._names).isdisjoint(_read(path).names)
        return False

    def _why_not_ours(self, stored: _Stored, gap: float) -> str | None:
        if stored.trainer and stored.trainer.is_visible:
            if stored.trainer.has_ended:
                return f"has ended with its trainer, process {stored.trainer.pid}"
        elif gap > _LONGEST_GAP:
            return "was ended"
        return "had other servers" if stored.backend != self._backend else None

    def _take_up(self, stored: _Stored) -> None:
        gap = time.time() - self.path.stat().st_mtime
        if why := self._why_not_ours(stored, gap):
            logger.warning(
                "Not applying the record of updates in %s: its run %s. If that run goes on, have "
                "the trainer send its last update again.",
                *(self.path, why),
            )
            self.path.unlink()
            return
        # With no update at all, nothing would end a first pause that has reached some servers.
        self.record = Record(max(stored.latest, 1), stored.updates)
        self.record.trainer = stored.trainer
        for address, effects in stored.servers.items():
            self.replicas[address] = Replica({(e.update.topic, e.part): e.update for e in effects})
        logger.warning(
            "Going on from update %d of the run that was here %.0f s ago. For a new run, stop this "
            "and remove its record of updates, %s.",
            *(stored.latest, gap, self.path),
        )


def _read(path: Path) -> _Stored:
    try:
        content = path.read_bytes()
        if (version := msgspec.json.decode(content, type=_Version).version) == VERSION:
            return msgspec.json.decode(content, type=_Stored)
        problem = f"it has version {version}, and this release reads version {VERSION}"
    except (OSError, msgspec.DecodeError) as error:
        problem = str(error)
    raise ConfigError(
        f"Cannot read the record of updates in {path}: {problem}. Remove it, and have the trainer "
        "send its last update again."
    )


def _public(update: Update) -> Update:
    target = _SECRET_IN_QUERY.sub("", update.target)
    return msgspec.structs.replace(update, target=target, headers=None)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
