"""A lost rollout, and the count of such losses that ends a run which learns nothing."""

from __future__ import annotations

import contextlib
import logging
import math
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_args

from envpool_mgr import InstanceLost, PoolUnavailable

logger = logging.getLogger("envpool_mgr.rollouts")

Cause = Literal["server", "unavailable", "declared", "model", "timeout", "refused", "no_score"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
# The metric that counts how often a rollout was lost. `envpool_lost/CAUSE` counts each cause.
LOST_METRIC = "envpool_lost"

_NEARLY_ALL = 0.9
_MOST_ROUNDS = 10
# Fewer losses than these may be one bad task.
_ENOUGH_LOSSES = 20


class RolloutLost(InstanceLost):
    """A server, or the time, ran out under the rollout. It must not be scored."""

    def __init__(self, why: str = "", cause: Cause = "declared") -> None:
        super().__init__(why)
        self.cause = cause

    @property
    def is_outage(self) -> bool:
        """If not, the answer may be the cause, and a new one would escape its reward."""
        return self.cause not in ("refused", "no_score")


def metrics_of(losses: Iterable[RolloutLost]) -> dict[str, float]:
    causes = Counter(loss.cause for loss in losses)
    by_cause = {f"{LOST_METRIC}/{cause}": float(causes[cause]) for cause in CAUSES}
    return {LOST_METRIC: float(causes.total()), **by_cause}


class Losses:
    """Those of one run.

    One outage can cost all rollouts that are under way, and is no reason to give up. So losses
    count in rounds: a new one starts with a lost rollout that began after the last had started.
    """

    def __init__(self) -> None:
        self._by_task = defaultdict[str, Counter[str]](Counter)
        self._rounds = self._lost = self._scored = 0
        self._round_began = -math.inf

    def note(self, task: object, loss: RolloutLost, then: str) -> None:
        own = self._by_task[name := str(task)]
        own[loss.cause] += 1
        message = "A rollout was lost, and %s: %s (The losses of task %r so far: %s.)"
        logger.warning(message, then, loss, name, _listed(own))

    def ended(self, began: float, *, scored: int, lost: int, why: object) -> None:
        """For one rollout or a batch. Raises `PoolUnavailable` if there is no progress."""
        self._scored, self._lost = self._scored + scored, self._lost + lost
        if self._lost < _NEARLY_ALL * (self._lost + self._scored):
            self._rounds = self._lost = self._scored = 0
        elif lost and began >= self._round_began:
            self._rounds, self._round_began = self._rounds + 1, time.monotonic()
        if lost and self._rounds >= _MOST_ROUNDS:
            causes = _listed(sum(self._by_task.values(), Counter()))
            why = f"{why} (All losses: {causes}.)" if causes else why
            check_run(self._lost + self._scored, self._lost, 0, why)


# For loops of the user's own, by the pool or its name: the losses since a server last came.
_outages = defaultdict[object, Losses](Losses)


@contextlib.contextmanager
def giving_up_in_outage(pool: object, began: float) -> Iterator[None]:
    """Raises `PoolUnavailable` in place of `RolloutLost`, once no server has come for many rounds.

    A loop that skips lost rollouts would otherwise use up its tasks on a pool that has given up.
    """
    key, goes_on = pool if isinstance(pool, str) else id(pool), False
    try:
        yield
    except RolloutLost as loss:
        if loss.cause == "unavailable":
            _outages[key].ended(began, scored=0, lost=1, why=loss)
            goes_on = True
        raise
    finally:
        if not goes_on:
            _outages.pop(key, None)


def check_run(total: int, lost: int, refused: int, why: object) -> None:
    """Raises `PoolUnavailable` if nearly all were lost, or if the graders have refused all."""
    if 1 < total == refused or lost >= max(_ENOUGH_LOSSES, _NEARLY_ALL * total):
        raise PoolUnavailable(f"{lost} of the last {total} rollouts were lost. The last: {why}")


def task_of(prompt: Any) -> str:
    """A name for a task that has none: the start of its last message, and a hash of the whole."""
    last = prompt[-1] if isinstance(prompt, list) and prompt else prompt
    text = str(last.get("content") if isinstance(last, dict) else last)
    return f"{text[:60]} #{zlib.crc32(repr(prompt).encode(errors='replace')):08x}"


def _listed(causes: Counter[str]) -> str:
    return ", ".join(f"{number} {cause}" for cause, number in causes.most_common())
