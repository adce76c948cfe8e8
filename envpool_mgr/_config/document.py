"""Reads the file's TOML."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from envpool_mgr._errors import ConfigError
from envpool_mgr._text_files import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_document(path: Path) -> dict[str, Any]:
    text = read_text(path, if_missing="`envpool-mgr init` writes one.")
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        is_value = str(error).startswith(("Invalid value", "Expected newline"))
        hint = ' Text, and a value with a unit, need "straight quotes".' * is_value
        raise ConfigError(f"{path} is not TOML: {error}.{hint}") from None
    return document
