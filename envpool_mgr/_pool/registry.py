"""Where the unrelated processes of one user find a pool by its name."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from envpool_mgr._errors import ConfigError, PoolUnavailable
from envpool_mgr._forks import after_fork
from envpool_mgr._options import pool_name
from envpool_mgr._pool.info import PoolInfo

FOLDER_VARIABLE = "ENVPOOL_MGR_RUN_DIR"
_TURN_SECONDS = 60.0


class Entry:
    """A published pool. Its file is locked while the owner lives, so a stale one is known."""

    def __init__(self, info: PoolInfo) -> None:
        """Call it during `turn`, for a name that `look_up` does not find."""
        self._path = _folder() / f"{info.name}.json"
        self._path.unlink(missing_ok=True)
        self._file = _open(self._path, "wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.write(msgspec.json.encode(info))

    def withdraw(self) -> None:
        if not self._file.closed:
            self._path.unlink(missing_ok=True)
            self._file.close()


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """Keeps other processes from reading or adding entries meanwhile."""
    with _open(_folder() / "lock", "ab") as file:
        deadline = time.monotonic() + _TURN_SECONDS
        while not _try_lock(file):
            if time.monotonic() > deadline:
                raise PoolUnavailable(f"Another process has kept {file.name} locked for a minute.")
            time.sleep(0.01)
        yield


def look_up(name: str) -> PoolInfo | None:
    """The live pool of that name. Call it during `turn`."""
    path = _folder() / f"{pool_name(name)}.json"
    try:
        with _open(path, "rb") as file:
            return None if _try_lock(file) else msgspec.json.decode(file.read(), type=PoolInfo)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise ConfigError(f"Pool {name!r} is run by another version: {error}.") from None


def left_behind(name: str) -> PoolInfo | None:
    """The pool of that name whose owner was killed. Call it during `turn`."""
    with (
        contextlib.suppress(FileNotFoundError, msgspec.DecodeError),
        _open(_folder() / f"{pool_name(name)}.json", "rb") as file,
    ):
        return msgspec.json.decode(file.read(), type=PoolInfo) if _try_lock(file) else None
    return None


def live_names() -> list[str]:
    """Call it during `turn`."""
    return sorted(path.stem for path in _folder().glob("*.json") if look_up(path.stem))


def _folder() -> Path:
    # Not TMPDIR or XDG_RUNTIME_DIR: those differ between a shell, a service and a batch job.
    folder = Path(os.environ.get(FOLDER_VARIABLE) or f"/tmp/envpool-mgr-of-{os.getuid()}")
    return own_folder(folder, f"Set {FOLDER_VARIABLE} to a folder of your own.")


def own_folder(folder: Path, remedy: str) -> Path:
    """Makes `folder` if need be. Raises `ConfigError` if another user could put things there."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        facts = folder.lstat()
    except OSError as error:
        raise ConfigError(f"Cannot keep the names of pools: {error}. {remedy}") from None
    if facts.st_uid != os.getuid() or not stat.S_ISDIR(facts.st_mode) or facts.st_mode & 0o022:
        raise ConfigError(f"{folder} must be a folder that only you can write to. {remedy}")
    return folder


def _open(path: Path, mode: str) -> IO[bytes]:
    file = open(path, mode, buffering=0, opener=lambda p, flags: os.open(p, flags, 0o600))  # noqa: SIM115
    return after_fork(file, lambda inherited: inherited.close())  # or the child keeps the lock


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
