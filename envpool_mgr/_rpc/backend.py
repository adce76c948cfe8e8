"""The backend that launches `serve-env`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from envpool_mgr._backends.command import Command, Word
from envpool_mgr._errors import ConfigError
from envpool_mgr._rpc.probe import GrpcProbe


class GrpcServer(Command):
    """Runs `envpool-mgr serve-env TARGET` in each slot. Its client is `GrpcEnv`.

    Args:
        target: A Gymnasium id, or `module:factory`. The module is found as this process would.
        args: Further arguments of `serve-env`, such as `["--render-mode", "rgb_array"]`.
        env: As for `Command`, and so is every other option.
    """

    def __init__(
        self,
        target: str,
        *,
        args: Sequence[Word] = (),
        env: Mapping[str, Word] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(target, str) or not target or target.startswith(("-", "__main__:")):
            raise ConfigError(
                "target must be a Gymnasium id, or 'module:factory' with a module that another "
                f"process can import; got {target!r}."
            )
        self._target = target
        path = os.pathsep.join(dict.fromkeys(map(os.path.abspath, sys.path)))
        serve = [sys.executable, "-m", "envpool_mgr", "serve-env", target]
        super().__init__(
            [*serve, "--host", "{host}", "--port", "{port}", *args],
            env={"PYTHONPATH": path, **(env or {})},
            **{"probe": GrpcProbe(), **options},
        )

    def describe(self) -> str:
        return f"serve-env {self._target}"
