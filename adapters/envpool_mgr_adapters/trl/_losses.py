"""Tells of a lost row, and makes sure that somebody leaves it out."""

from __future__ import annotations

import logging
from contextvars import ContextVar

from envpool_mgr import PoolUnavailable

logger = logging.getLogger("envpool_mgr.trl")

# While `PooledGRPOTrainer` scores a batch: the rows that its reward functions have lost.
lost_rows: ContextVar[set[int]] = ContextVar("lost_rows")


def note_loss(row: int, why: str) -> None:
    if (rows := lost_rows.get(None)) is None:
        logger.warning(
            "A row was lost: %s. Use PooledGRPOTrainer: beside another reward function, TRL counts "
            "a missing reward as 0.",
            why,
        )
    elif row not in rows:
        rows.add(row)
        logger.warning("Row %d was lost, and is left out: %s", row, why)


class Streak:
    """Gives up loudly, since a run that loses every row goes on and learns nothing."""

    _MOST_BATCHES = 10

    def __init__(self) -> None:
        self._batches = 0

    def note(self, *, has_lost_all: bool) -> None:
        self._batches = self._batches + 1 if has_lost_all else 0
        if self._batches >= self._MOST_BATCHES:
            raise PoolUnavailable(f"Every row of the last {self._batches} batches was lost.")
