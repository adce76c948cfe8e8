"""Launches one of our servers in each slot of a pool."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from envpool_mgr import Command, HttpProbe


class ModuleServer(Command):
    """Runs `python -m MODULE`, which finds modules as this process would."""

    def __init__(
        self,
        module: str,
        flags: Mapping[str, object],
        *,
        env: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        given = [f"--{k.replace('_', '-')}={v}" for k, v in flags.items() if v is not None]
        path = os.pathsep.join(dict.fromkeys(map(os.path.abspath, sys.path)))
        super().__init__(
            [sys.executable, "-m", module, "--host={host}", "--port={port}", *given],
            env={"PYTHONPATH": path, **(env or {})},
            **{"probe": HttpProbe("/health"), **options},
        )
