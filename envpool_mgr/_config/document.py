"""Reads the file as editors save it."""

from __future__ import annotations

import codecs
import sys
from pathlib import Path
from typing import Any

from envpool_mgr._errors import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES = 2**20


def read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        hint = " `envpool-mgr init` writes one." if isinstance(error, FileNotFoundError) else ""
        raise ConfigError(f"Cannot read {path}: {error.strerror}.{hint}") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB, the limit for a pool file.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    text = (
        text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    )  # as pasted from the web
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        is_value = str(error).startswith(("Invalid value", "Expected newline"))
        hint = ' Text, and a value with a unit, need "straight quotes".' * is_value
        raise ConfigError(f"{path} is not TOML: {error}.{hint}") from None
    return document
