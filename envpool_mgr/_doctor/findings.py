"""The result of one check."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A `fail` will break a run, and a `warn` may."""

    check: str
    level: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str = ""
    node: str | None = None
