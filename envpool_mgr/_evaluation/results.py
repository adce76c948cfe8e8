"""An evaluation's episodes, and their summary."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

# Student's t for 95%, at the degrees of freedom where the series below is too far off.
_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


class Episode(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One attempt at an episode. A `fault` is run again, and `failed` is the last such attempt."""

    index: int
    seed: int
    scenario: dict[str, Any] | None = None
    outcome: Literal["completed", "fault", "failed"]
    # Unix time.
    time: float
    steps: int
    # Only if it completed: an episode that did not has no score.
    episode_return: float | None = msgspec.field(default=None, name="return")
    terminated: bool | None = None
    fault: str | None = None

    def __post_init__(self) -> None:
        if (self.outcome == "completed") != (self.episode_return is not None):
            raise ValueError("an episode has a return if, and only if, it has completed")


@dataclass(frozen=True)
class Evaluation:
    """`attempts` are in the order in which they ended."""

    settings: dict[str, Any]
    planned: int
    attempts: tuple[Episode, ...]

    @property
    def episodes(self) -> list[Episode]:
        """The last attempt at each episode that has completed or failed, by index."""
        last = {attempt.index: attempt for attempt in self.attempts}
        return [last[index] for index in sorted(last) if last[index].outcome != "fault"]

    @property
    def returns(self) -> list[float]:
        return [e.episode_return for e in self.episodes if e.episode_return is not None]

    @property
    def attempted(self) -> int:
        return len({attempt.index for attempt in self.attempts})

    @property
    def completed(self) -> int:
        return len(self.returns)

    @property
    def rerun(self) -> int:
        """How many episodes took more than one attempt."""
        cut = {attempt.index for attempt in self.attempts if attempt.outcome == "fault"}
        return len(cut)

    @property
    def failed(self) -> int:
        return len(self.episodes) - self.completed

    @property
    def missing(self) -> int:
        """How many of those planned have no score, the failed ones included."""
        return self.planned - self.completed

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of the mean, by Student's t."""
        if len(returns := self.returns) < 2:
            return None
        n, z = len(returns) - 1, statistics.NormalDist().inv_cdf(0.975)
        t = z + (z**3 + z) / (4 * n) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * n**2)
        t += (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * n**3)
        half = _T.get(n, t) * statistics.stdev(returns) / math.sqrt(len(returns))
        return statistics.fmean(returns) - half, statistics.fmean(returns) + half

    def summary(self) -> dict[str, Any]:
        counts = ("planned", "attempted", "completed", "rerun", "failed", "missing")
        return {name: getattr(self, name) for name in (*counts, "mean_return", "interval")}

    def __str__(self) -> str:
        mean, interval = self.mean_return, self.interval
        lines = [
            f"Episodes:    {self.planned} planned, {self.attempted} attempted, {self.completed} "
            f"completed, {self.rerun} rerun, {self.failed} failed",
            f"Mean return: {'none' if mean is None else f'{mean:.6g}'}"
            + (f" (95% interval {interval[0]:.6g} to {interval[1]:.6g})" if interval else "")
            + (f", with {self.failed} of {self.planned} failed" if self.failed else ""),
        ]
        if cut := sum(episode.steps == self.settings.get("max_steps") for episode in self.episodes):
            lines.append(f"Truncated:   {cut} reached max_steps.")
        if self.missing:
            lines.append(f"INCOMPLETE:  {self.missing} have no score, and are not in that mean.")
        failed = [episode for episode in self.episodes if episode.outcome == "failed"]
        lines += [f"  episode {e.index}, seed {e.seed}: {e.fault}" for e in failed[:10]]
        return "\n".join(lines)
