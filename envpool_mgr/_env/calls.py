"""Calls on several guards at once, on the caller's thread."""

from __future__ import annotations

import contextlib
import errno
import resource
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, TypeVar

from envpool_mgr._env.driver import Driver
from envpool_mgr._env.guard import Guard
from envpool_mgr._env.process.worker import FILES_PER_PROCESS
from envpool_mgr._errors import ConfigError
from envpool_mgr._waiting import Work

T = TypeVar("T")


class Calls(Driver[T]):
    """`submit` and `collect` inside a `with` block, which brings the guards to rest on an error."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        super().__init__()
        self._guards = guards

    def __enter__(self) -> Calls[T]:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None:
            self.abandon(error)

    def abandon(self, error: BaseException | None) -> None:
        """Unless it is Ctrl-C, the calls under way first get to end, which saves their envs."""
        try:
            if isinstance(error, Exception | None):
                with contextlib.suppress(Exception):  # the first is the one to raise
                    self._let_calls_end()
        finally:
            self.close()
            for guard in self._guards:
                guard.settle()
        plan = self._guards[0].plan
        is_ours = plan.isolation == "process" and isinstance(error, OSError) and not error.__cause__
        if is_ours and getattr(error, "errno", None) == errno.EMFILE:
            limit, envs = resource.getrlimit(resource.RLIMIT_NOFILE)[0], len(self._guards)
            needed = FILES_PER_PROCESS * (envs + plan.standby + plan.warm_spares + 1)
            raise ConfigError(
                f"This process may have {limit} open files, and {envs} envs need about {needed} "
                f"beside its others. Raise the limit, as with `ulimit -n {limit + needed}`."
            ) from error

    def _let_calls_end(self) -> None:
        for index, guard in enumerate(self._guards):
            is_stepping = guard.running and guard.running.state == "stepping" and guard.is_in_call
            if is_stepping and index not in self._unfinished:
                step: Work[Any] = guard.finish_step(True)
                self.submit(index, step)
        self.collect()


def run_all(guards: Sequence[Guard], works: Iterable[Work[T]]) -> list[T]:
    """Runs them side by side. When all have ended, it returns their results or the first error."""
    calls: Calls[T] = Calls(guards)
    with calls:
        for key, work in enumerate(works):
            calls.submit(key, work)
        results = calls.collect()
    return [results[key] for key in range(len(results))]
