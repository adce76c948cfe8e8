"""Makes the env's process behave as the script's would: in its logs, its errors and its exit."""

from __future__ import annotations

import atexit
import gc
import logging
import random
import signal
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from envpool_mgr._env.child.files import flush_all
from envpool_mgr._env.script_settings import Logged, ScriptSettings

_MOST_RECORDS = 10_000
_DESTRUCTOR_SECONDS = 2.0
_PLAIN = (str, int, float, bool, type(None))


class LikeTheScript:
    """There is one for a process, made before the user's modules are imported.

    Attributes:
        logged: The records that the wrapper has yet to get.
    """

    def __init__(self) -> None:
        self.logged = deque[Logged](maxlen=_MOST_RECORDS)
        # The global generators that the env's own code has seeded, which are left to it.
        self._seeded: set[str] = set()
        self._seed = {module.__name__: self._overhear(module) for module in (random, np.random)}
        call_handlers = logging.Logger.callHandlers

        def pass_on(logger: logging.Logger, record: logging.LogRecord) -> None:
            call_handlers(logger, record)
            self.logged.append(_portable(logger, record))

        logging.Logger.callHandlers = pass_on  # type: ignore[method-assign, assignment]
        self._levels: dict[str, int] = {}
        self._errors: dict[str, Any] = dict(np.geterr())
        self._torch_seed: int | None = None

    def follow(self, settings: ScriptSettings) -> None:
        """Only what the script has changed is changed, so that what the factory has set stays."""
        for name, seed in self._seed.items():
            if name not in self._seeded:
                seed(settings.seeds[name] % 2**32)
        torch = sys.modules.get("torch") if "torch" in settings.seeds else None
        if torch is not None and self._torch_seed in (None, torch.initial_seed()):
            self._torch_seed = torch.manual_seed(settings.seeds["torch"] >> 1).initial_seed()
        for name, level in settings.log_levels.items() - self._levels.items():
            logging.getLogger(name).setLevel(level)
        np.seterr(**dict(settings.numpy_errors.items() - self._errors.items()))
        self._levels, self._errors = settings.log_levels, settings.numpy_errors
        if settings.has_log_handlers:
            logging.lastResort = None

    def _overhear(self, module: Any) -> Any:
        seed = module.seed

        def overheard(*args: Any, **kwargs: Any) -> None:
            self._seeded.add(module.__name__)
            seed(*args, **kwargs)

        module.seed = overheard
        return seed


def run_exit_hooks() -> None:
    atexit._run_exitfuncs()
    flush_all()


def run_destructors(drop_env: Callable[[], None]) -> None:
    """Native clients abort or hang in theirs, which then merely ends the process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, _DESTRUCTOR_SECONDS)
    drop_env()
    gc.collect()


def _portable(logger: logging.Logger | None, record: logging.LogRecord) -> Logged:
    handled: set[tuple[str, str]] = set()
    while logger is not None:
        handled |= {(logger.name, type(handler).__name__) for handler in logger.handlers}
        logger = logger.parent
    try:
        message = record.getMessage()
    except Exception:  # its arguments do not fit, which logging does not raise for
        message = str(record.msg)
    trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
    plain = {k: v if type(v) in _PLAIN else str(v) for k, v in vars(record).items() if k != "args"}
    return plain | {"msg": message, "exc_info": None, "exc_text": trace}, handled
