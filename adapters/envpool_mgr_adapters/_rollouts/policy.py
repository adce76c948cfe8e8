"""Waits for the model that is being trained."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from envpool_mgr_adapters._deadlines import ends_within

T = TypeVar("T")

logger = logging.getLogger("envpool_mgr.rollouts")

# The gateway's time-out for a replica that hangs, and as long again for the next replica.
MODEL_TIMEOUT = 1200.0
# As long as a rollout waits for an instance of a pool.
OUTAGE_TIMEOUT = 600.0
_SILENT_SECONDS = 30.0
_TRIES = 3


class ModelFailed(Exception):
    """A request may be made again. If the model `is_away`, as often as it takes."""

    def __init__(self, detail: str, *, is_away: bool) -> None:
        super().__init__(detail)
        self.is_away = is_away


class _Silence:
    """One warning serves all rollouts of the process, and none is due while any gets an answer."""

    ended_at = warned_at = -math.inf

    def warn(self, since: float, what: str) -> None:
        now = time.monotonic()
        silent = now - max(since, self.ended_at)
        if silent >= _SILENT_SECONDS and now - self.warned_at >= max(_SILENT_SECONDS, silent / 2):
            self.warned_at = now
            logger.warning("No rollout has had an answer for %.0f s. Waiting for %s.", silent, what)


_silence = _Silence()


async def ask_model(
    request: Callable[[], Awaitable[T]], model: str, *, timeout: float, outage_timeout: float
) -> T:
    """Raises `ModelFailed` if there is no answer to be had."""
    began, failures, last = time.monotonic(), 0, f"which has model_timeout={timeout:g} s"

    async def attempt() -> T:
        nonlocal failures, last
        work = asyncio.ensure_future(request())
        if not await ends_within(work, timeout):
            failures = _TRIES
            raise ModelFailed(f"no answer within model_timeout={timeout:g} s", is_away=False)
        if isinstance(error := work.exception(), ModelFailed):
            failures, last = failures + (not error.is_away), f"which has failed: {error}"
        return work.result()

    async def watch() -> None:
        while True:
            await asyncio.sleep(_SILENT_SECONDS / 4)
            _silence.warn(began, f"the model {model!r}, {last}")

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(ModelFailed),
        stop=lambda _: failures >= _TRIES or time.monotonic() - began >= outage_timeout,
        wait=tenacity.wait_random_exponential(multiplier=0.25, max=5.0),
        reraise=True,
    )
    watching = asyncio.ensure_future(watch())
    try:
        answer: T = await retrying(attempt)
    finally:
        watching.cancel()
    _silence.ended_at = time.monotonic()
    return answer
