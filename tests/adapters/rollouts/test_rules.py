"""When a run gives up, and when a time-out is the policy's doing. No process is started."""

import math
import time

import pytest

from envpool_mgr import PoolUnavailable
from envpool_mgr_adapters._rollouts.losses import Losses, RolloutLost, check_run
from envpool_mgr_adapters._rollouts.stalls import Overrun, Timed


def test_one_outage_that_costs_every_rollout_under_way_does_not_end_the_run():
    losses, began = Losses(), time.monotonic()
    for _ in range(1000):
        losses.ended(began, scored=0, lost=1, why="gone")


@pytest.mark.parametrize(("scored", "batches"), [(0, 10), (1, 10), (8, 100)])
def test_a_run_that_loses_nearly_all_ends_after_ten_rounds(scored, batches):
    losses, done = Losses(), 0
    try:
        while done < 100:
            done += 1
            losses.ended(time.monotonic(), scored=scored, lost=16 - scored, why="gone")
    except PoolUnavailable:
        pass
    assert done == batches


def test_losses_are_counted_for_each_task_and_cause(caplog):
    losses = Losses()
    for task, cause in [(1, "timeout"), (2, "server"), (1, "refused"), (1, "timeout")]:
        losses.note(task, RolloutLost("why", cause), "is left out")
    assert "task '1' so far: 2 timeout, 1 refused." in caplog.messages[-1]


def test_a_short_run_raises_only_if_its_graders_refused_every_row():
    check_run(4, 4, 3, "why")
    with pytest.raises(PoolUnavailable, match="4 of the last 4"):
        check_run(4, 4, 4, "why")


@pytest.mark.parametrize(
    ("requests", "is_the_policys"),
    [
        ([Timed(1, 200, proved=199)], True),
        ([Timed(1, 200, proved=2)], False),  # its server was slow
        ([Timed(1, 200, proved=math.inf)], True),
        ([Timed(n, n + 0.1) for n in range(100)], True),  # it calls tools for ever
        ([Timed(1, 50, proved=49)], False),  # and then the model hung
        ([Timed(1, 20, proved=19)] * 8, False),
        ([], False),
    ],
)
def test_who_has_used_up_the_time(requests, is_the_policys):
    assert Overrun(0, 100, 0.25, "late").is_the_policys(requests) == is_the_policys
