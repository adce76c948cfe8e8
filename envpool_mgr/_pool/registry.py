"""Where the unrelated processes of one user find a pool by its name."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from envpool_mgr._errors import ConfigError, EnvPoolError, PoolUnavailable
from envpool_mgr._forks import after_fork
from envpool_mgr._options import pool_name
from envpool_mgr._pool.info import PoolInfo

FOLDER_VARIABLE = "ENVPOOL_MGR_RUN_DIR"
# How often a pool looks whether a cleaner of /tmp has removed its files.
RESTORE_SECONDS = 0.25
_TURN_SECONDS = 60.0
_REMEDY = f"Set {FOLDER_VARIABLE} to a folder of your own."


class Entry:
    """A published pool. Its file is locked while the owner lives, so a stale one is known."""

    def __init__(self, info: PoolInfo) -> None:
        """Call it during `turn`, for a name that `look_up` does not find."""
        self._info, self._path = info, run_folder() / f"{info.name}.json"
        self._lock, self._withdrawn = threading.Lock(), threading.Event()
        self._file = self._write()
        threading.Thread(target=self._keep, name="envpool-registry", daemon=True).start()

    def withdraw(self) -> None:
        if not self._file.closed:
            self._withdrawn.set()
            with self._lock:
                if self._is_in_place():
                    self._path.unlink(missing_ok=True)
                self._file.close()

    def _write(self) -> IO[bytes]:
        self._path.unlink(missing_ok=True)
        file = _open(self._path, "wb")
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(msgspec.json.encode(self._info))
        return file

    def _is_in_place(self) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        return False

    def _keep(self) -> None:
        """Writes the file again if it is removed, unless another pool has taken the name."""
        while not self._withdrawn.wait(RESTORE_SECONDS):
            with self._lock:
                if self._withdrawn.is_set() or self._is_in_place():
                    continue
                with (
                    contextlib.suppress(OSError, EnvPoolError),
                    _turn_in(own_folder(self._path.parent, _REMEDY), patience=0.0),
                ):
                    if _live_at(self._path) is None:
                        old, self._file = self._file, self._write()
                        old.close()


def turn() -> contextlib.AbstractContextManager[None]:
    """Keeps other processes from reading or adding entries meanwhile."""
    return _turn_in(run_folder(), _TURN_SECONDS)


@contextlib.contextmanager
def _turn_in(folder: Path, patience: float) -> Iterator[None]:
    with _open(folder / "lock", "ab") as file:
        deadline = time.monotonic() + patience
        while not _try_lock(file):
            if time.monotonic() > deadline:
                raise PoolUnavailable(
                    f"Another process has kept {file.name} locked for {patience:g} s."
                )
            time.sleep(0.01)
        yield


def look_up(name: str) -> PoolInfo | None:
    """The live pool of that name. Call it during `turn`."""
    return _live_at(run_folder() / f"{pool_name(name)}.json")


def _live_at(path: Path) -> PoolInfo | None:
    try:
        with _open(path, "rb") as file:
            return None if _try_lock(file) else msgspec.json.decode(file.read(), type=PoolInfo)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise ConfigError(f"Pool {path.stem!r} is run by another version: {error}.") from None


def left_behind(name: str) -> PoolInfo | None:
    """The pool of that name whose owner was killed. Call it during `turn`."""
    with (
        contextlib.suppress(FileNotFoundError, msgspec.DecodeError),
        _open(run_folder() / f"{pool_name(name)}.json", "rb") as file,
    ):
        return msgspec.json.decode(file.read(), type=PoolInfo) if _try_lock(file) else None
    return None


def live_names() -> list[str]:
    """Call it during `turn`."""
    return sorted(path.stem for path in run_folder().glob("*.json") if look_up(path.stem))


def run_folder() -> Path:
    # Not TMPDIR or XDG_RUNTIME_DIR: those differ between a shell, a service and a batch job.
    path = Path(os.environ.get(FOLDER_VARIABLE) or f"/tmp/envpool-mgr-of-{os.getuid()}")
    return own_folder(path, _REMEDY)


def own_folder(folder: Path, remedy: str, *, is_secret: bool = False) -> Path:
    """Makes `folder` if need be. Raises `ConfigError` if another user could put things there.

    With `is_secret`, a folder of ours that is there already is closed to other users.
    """
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_secret and not folder.is_symlink() and folder.stat().st_uid == os.getuid():
            folder.chmod(0o700)
        facts = folder.lstat()
    except OSError as error:
        raise ConfigError(f"Cannot make a folder for pools: {error}. {remedy}") from None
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
