"""When the trainer has had a pool's instances paused or updated, as a holder has heard of it."""

from __future__ import annotations

import math
from collections import deque

from envpool_mgr._clock import now
from envpool_mgr._pool.updates import UPDATE_SECONDS

# The reply to a request that a pause has aborted may arrive so long after its end.
_ECHO_SECONDS = 2.0
_MOST_SPANS = 10_000


class Holds:
    """One thread writes, and any may read."""

    def __init__(self) -> None:
        self._spans: deque[tuple[float, float]] = deque(maxlen=_MOST_SPANS)
        self._held_since: float | None = None
        self._aborting_until = -math.inf
        self.has_heard_any = False
        # The instances have released their memory.
        self.is_asleep = False

    def note(self, *, is_held: bool, aborts: bool) -> None:
        self.has_heard_any = True
        if is_held and self._held_since is None:
            self._held_since = now()
        elif not is_held and self._held_since is not None:
            self._spans.append((self._held_since, now()))
            self._held_since = None
        self._aborting_until = math.inf if aborts else min(self._aborting_until, now())

    def seconds_since(self, began: float) -> float:
        """How much of a call's time does not count against it."""
        since = self._held_since
        spans = [*self._spans.copy(), *([] if since is None else [(since, now())])]
        held = sum(end - max(start, began) for start, end in spans if end > began)
        return min(held, UPDATE_SECONDS)

    def may_have_aborted(self, began: float) -> bool:
        """Whether a pause explains the end, just now, of a call that began then."""
        return self._aborting_until > max(began, now() - _ECHO_SECONDS)
