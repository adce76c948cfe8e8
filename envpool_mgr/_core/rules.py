"""The numbers that the state machine works with."""

from __future__ import annotations

from dataclasses import dataclass

from envpool_mgr._options import RecycleLimits

# A pool that has never worked gives up when one slot has failed this often, and all at least once.
HOPELESS_STARTS = 3
# An instance that lived this long was no part of a crash loop, so backoff starts afresh.
STABLE_SECONDS = 60.0
# A slot that is down for this long is worth a warning, which repeats at the second interval.
WARN_AFTER_SECONDS = 5.0
WARN_EVERY_SECONDS = 60.0
# So is a request that has waited this long.
LONG_WAIT_SECONDS = 15.0
# A slot that has failed again and again is not counted as back until it has been up this long.
PROBATION_SECONDS = 10.0
# Retries may hold this share of the pool, or a few leases if that is more, and wait at most so
# long for their turn.
RETRY_SHARE, LEAST_RETRIES, MAX_RETRY_DELAY = 0.2, 3, 5.0
# Calls on their last attempt run apart from each other, for so long at most.
MAX_APART_DELAY = 30.0
# The rest of a busy instance that names none doubles between the first two. None is longer than
# the third.
FIRST_REST, LONGEST_OWN_REST, LONGEST_REST = 0.05, 2.0, 300.0
# At most this share of the pool is out for failing what its peers answer.
OUTLIER_SHARE = 0.5
# While its peers serve, an instance that fails its trials stays out for so many `max_backoff`s.
TRIAL_BACKOFFS = 10
# A second opinion waits so long for another instance to come up.
OPINION_SECONDS = 10.0
# A pool that sizes itself keeps an instance for so long after it has last needed it.
IDLE_SECONDS = 180.0


@dataclass(frozen=True, kw_only=True)
class Rules:
    """A pool's options, checked, and what its backend says about itself."""

    name: str
    size: int
    capacity: int
    attached: bool
    single_use: bool
    prepares: bool
    startup_timeout: float
    probe_interval: float
    probe_timeout: float
    probe_misses: int
    max_starting: int
    backoff: float
    max_backoff: float
    lease_timeout: float
    max_waiters: int
    min_ready: int
    min_ready_grace: float
    recycle: RecycleLimits
    # With None the size is fixed, but for `Resized`.
    max_size: int | None = None
    spares: int = 0
    idle_seconds: float = IDLE_SECONDS
