"""The incident journal's format, and how to read it."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from envpool_mgr._errors import ConfigError

FORMAT_VERSION = 1
FILE_NAME = "incidents.jsonl"
EPISODES_FOLDER = "episodes"

logger = logging.getLogger("envpool_mgr.journal")


class Incident(msgspec.Struct, kw_only=True):
    """One line of the journal: a fault that a holder met, or a restart by the pool."""

    version: int = FORMAT_VERSION
    # Unix time.
    time: float
    pool: str
    event: Literal["fault", "restart"]
    # The kind of a fault, or the reason for a restart.
    kind: str
    detail: str
    slot: int | None = None
    generation: int | None = None
    exit_code: int | None = None
    exit_signal: str | None = None
    log_tail: str = ""
    # The rest is known only for faults.
    holder: str | None = None
    operation: str | None = None
    seed: int | None = None
    episode: int | None = None
    step: int | None = None
    recent_actions: list[Any] = []
    stack: str = ""
    # The name of the file in the folder `episodes` from which it can be reproduced.
    episode_file: str | None = None


class _Versioned(msgspec.Struct):
    version: int


def read_incidents(path: str | os.PathLike[str]) -> list[Incident]:
    """Reads a journal file, or the whole journal of a `log_dir`, oldest first.

    A damaged line, such as a crash leaves at the end, is skipped with a warning. Raises
    `FileNotFoundError` if `path` does not exist, and `ConfigError` for a newer format.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        files = [file for file in (path / f"{FILE_NAME}.1", path / FILE_NAME) if file.exists()]
    else:
        files = [path]
    incidents = []
    for file in files:
        with file.open(encoding="utf-8-sig", errors="replace", newline="\n") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        incidents.append(_parse(line, f"Line {number} of {file}"))
                except msgspec.DecodeError as error:
                    logger.warning("Skipped line %d of %s: %s", number, file, error)
    return incidents


def _parse(line: str, where: str) -> Incident:
    version = msgspec.json.decode(line, type=_Versioned).version
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{where} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade envpool-mgr."
        )
    return msgspec.json.decode(line, type=Incident)
