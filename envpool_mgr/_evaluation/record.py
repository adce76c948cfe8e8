"""The results file: a line of settings, and then a line for each attempt."""

from __future__ import annotations

import codecs
import fcntl
import os
import reprlib
from pathlib import Path
from typing import Any

import msgspec

from envpool_mgr._errors import ConfigError
from envpool_mgr._evaluation.results import Episode, Evaluation
from envpool_mgr._evaluation.settings import OF_CODE, OF_PROOF, doubt_about_policy
from envpool_mgr._forks import after_fork

FORMAT_VERSION = 2
_FORMAT = "envpool-mgr evaluation"


class _Versioned(msgspec.Struct):
    format: str
    version: int


class _Header(_Versioned):
    planned: int
    settings: dict[str, Any]


def read_evaluation(path: str | os.PathLike[str]) -> Evaluation:
    """Reads a results file, finished or not. Raises `ConfigError` for any other file."""
    path = Path(path).expanduser()
    return _parse(path.read_bytes(), path)[0]


def _parse(data: bytes, path: Path) -> tuple[Evaluation, int]:
    """Also gives how many of the bytes are whole. A kill can tear only the last line."""
    first, *lines = data.splitlines(keepends=True) or [b""]
    try:
        first_json = first.removeprefix(codecs.BOM_UTF8)
        if (version := msgspec.json.decode(first_json, type=_Versioned).version) > FORMAT_VERSION:
            raise ConfigError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade envpool-mgr."
            )
        header = msgspec.json.decode(first_json, type=_Header)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ConfigError(f"{path} does not hold the results of an evaluation.") from None
    attempts, whole = [], len(data)
    for number, line in enumerate(lines, 2):
        try:
            if line.strip():
                attempts.append(msgspec.json.decode(line, type=Episode))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if line.endswith((b"\n", b"\r")):
                raise ConfigError(
                    f"Line {number} of {path} is damaged: {error}. Delete that line, and its "
                    "episode is run again."
                ) from None
            whole -= len(line)
    return Evaluation(header.settings, header.planned, tuple(attempts)), whole


class Record:
    """Opens a results file for one writer, and refuses one that has other settings."""

    def __init__(
        self, path: Path, settings: dict[str, Any], planned: int, *, trust_code: bool
    ) -> None:
        self._path, self._trusted = path, OF_CODE if trust_code else ()
        if path.exists() and not path.is_file():
            raise ConfigError(f"The results need a regular file, which {path} is not.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = after_fork(path.open("a+b", buffering=0), lambda file: file.close())
        except OSError as error:
            raise ConfigError(f"Cannot write the results to {path}: {error.strerror}.") from None
        try:
            self.attempts = self._resume(_Header(_FORMAT, FORMAT_VERSION, planned, settings))
        except BaseException:
            self._file.close()
            raise

    def add(self, attempt: Episode) -> None:
        """It is on the disk when this returns."""
        self._write(msgspec.json.encode(attempt) + b"\n")
        self.attempts.append(attempt)

    def close(self) -> None:
        self._file.close()

    def _resume(self, header: _Header) -> list[Episode]:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another evaluation is writing to {self._path}.") from None
        data, first = self._path.read_bytes(), msgspec.json.encode(header) + b"\n"
        if first.startswith(data):
            self._write(first[len(data) :])
            return []
        earlier, whole = _parse(data, self._path)
        if not earlier.attempts:  # nothing is lost, and it was probably a slip of the pen
            self._file.truncate(0)
            self._write(first)
            return []
        for name, now in header.settings.items():
            then = earlier.settings.get(name)
            if name not in (*self._trusted, *OF_PROOF) and then != now:
                unless = ", or if it is the same after all, pass trust_code" * (name in OF_CODE)
                shorten = reprlib.Repr()
                shorten.maxstring = 200
                raise ConfigError(
                    f"{self._path} is from other settings: {name} was {shorten.repr(then)}, and "
                    f"is now {shorten.repr(now)}. Choose another file{unless}."
                )
        if not self._trusted and (doubt := doubt_about_policy(earlier.settings, header.settings)):
            raise ConfigError(
                f"{self._path} may hold another policy's scores: {doubt}. Choose another file, or "
                "if it is the same policy, pass trust_code. An evaluation that has a label from "
                "its start resumes on that label."
            )
        self._file.truncate(whole)
        self._write(b"" if data[:whole].endswith(b"\n") else b"\n")
        return list(earlier.attempts)

    def _write(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]
        os.fsync(self._file.fileno())
