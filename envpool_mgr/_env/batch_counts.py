"""Counts the episodes of a batch by rows, where its guard sees only one that never ends."""

from __future__ import annotations

import numpy as np

from envpool_mgr._env.child.bad_rows import CutRows
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import Fault, Step, Symptom
from envpool_mgr._env.giving_up import FaultBudget
from envpool_mgr._env.rows import Mask, as_numpy
from envpool_mgr._env.spec.plan import EnvPlan


class BatchCounts:
    """Each method raises `FaultBudgetExceeded` if the rows make no progress."""

    def __init__(self, env: ResilientEnv, size: int, budget: EnvPlan) -> None:
        """The plan's `fault_window` holds for each row."""
        self._env, self._size, self._enough_steps = env, size, budget.enough_steps
        self._window = budget.fault_window * size
        self._budget = FaultBudget(budget.fault_budget, self._window)
        # How many whole episodes the budget has not heard of, and at which step each row was cut.
        self._whole, self._cut_at = 0, np.zeros(size, int)
        self._row_faults = np.full(size, None)

    def last_faults(self) -> list[Fault | None]:
        shared = self._env.last_fault
        return [
            own if own and not (shared and shared.time > own.time) else shared
            for own in self._row_faults
        ]

    def stepped(self, step: Step, cut: CutRows | None) -> None:
        terminated, truncated = as_numpy(step[2]), as_numpy(step[3])
        whole = np.count_nonzero(np.logical_or(terminated, truncated))
        if whole := whole - (0 if cut is None else np.count_nonzero(cut.invented)):
            episodes = self._env._guard.counts.episodes
            episodes["terminated"] += (number := int(np.count_nonzero(terminated)))
            episodes["truncated"] += int(whole) - number
            self._whole += int(whole)
        if cut is not None and cut.new.any():
            self._row_faults[cut.new] = fault = self._report(cut.detail)
            self._count_cut(cut.new, fault)

    def lost(self) -> None:
        """For a fault of the whole batch, which the guard has reported."""
        self._count_cut(np.ones(self._size, bool), self._env.last_fault)

    def _report(self, detail: str) -> Fault:
        guard = self._env._guard
        env = guard.running
        assert env is not None
        fault, journal = self._env._reporter.fault(
            Symptom("bad_data", detail),
            "step",
            env.claim,
            None,
            seed=env.seed,
            is_lost=True,
            episode=guard.episodes.number,
            step=guard.episodes.steps - 1,
        )
        journal("")
        return fault  # type: ignore[no-any-return]

    def _count_cut(self, mask: Mask, fault: Fault | None) -> None:
        counts = self._env._guard.counts
        counts.episodes["fault"] += int(np.count_nonzero(mask)) - 1  # the report has counted one
        are_short = counts.steps - self._cut_at[mask] < self._enough_steps
        for is_cut in [False] * min(self._whole, self._window) + are_short.tolist():
            self._budget.record(is_cut=is_cut)
        self._whole, self._cut_at[mask] = 0, counts.steps
        self._budget.check(self._env._plan.name, fault)
