"""A time-out on somebody else's event loop, whose clock runs on while the job is stopped."""

from __future__ import annotations

import asyncio
import math
from typing import Any

_SLICE_SECONDS = 0.25


async def ends_within(work: asyncio.Future[Any], seconds: float | None) -> bool:
    """Cancels `work` if it is late. It counts slices of time, so a long stop uses up only one."""
    slices = math.ceil(seconds / _SLICE_SECONDS) if seconds else 1
    try:
        for _ in range(slices):
            if (await asyncio.wait([work], timeout=seconds and seconds / slices))[0]:
                return True
        return False
    finally:
        work.cancel()
