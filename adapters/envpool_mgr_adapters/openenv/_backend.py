"""Launches an OpenEnv server in each slot of a pool."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from envpool_mgr import Command, ConfigError, HttpProbe


class OpenEnvServer(Command):
    """Runs an env's FastAPI app under uvicorn.

    Args:
        app: As uvicorn takes it, such as `"my_env.server.app:app"`.
        python: The interpreter of the venv that has the env. By default this one.
        options: Those of `Command`.
    """

    def __init__(
        self, app: str, *, python: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        if not (isinstance(app, str) and re.fullmatch(r"[\w.]+:[\w.]+", app)):
            raise ConfigError(f"app must be like 'my_env.server.app:app'; got {app!r}.")
        argv = [python or sys.executable, "-m", "uvicorn", app, "--host={host}", "--port={port}"]
        # Its own pings would end the session of a trainer that is busy, or stopped.
        quiet = ["--no-access-log", "--ws-ping-timeout=86400"]
        super().__init__([*argv, *quiet], **{"probe": HttpProbe("/health"), **options})
