"""Reads a file that a user has written, as editors save it."""

from __future__ import annotations

import codecs
from pathlib import Path

from envpool_mgr._errors import ConfigError

_MAX_BYTES = 2**20


def read_text(path: Path, *, if_missing: str) -> str:
    """Raises `ConfigError`, with the advice `if_missing` where there is no such file."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        hint = f" {if_missing}" if isinstance(error, FileNotFoundError) else ""
        raise ConfigError(f"Cannot read {path}: {error.strerror}.{hint}") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB, the limit for such a file.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    # No-break spaces come with text that is pasted from the web.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
