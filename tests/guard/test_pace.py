"""Learned deadlines, on a fake clock."""

import itertools

import pytest

from envpool_mgr import FAULT_KEY
from tests.guard.world import TROUBLES, described, fates


class Run:
    def __init__(self, **options):
        auto = {"step_timeout": "auto", "reset_timeout": None, "acquire_timeout": 600}
        self.world = described(fault_budget=None, **auto | options)
        self.actions = itertools.count(0, 5)
        self.world.reset()

    def warm_up(self, steps=100):
        for _ in range(steps):
            assert self.meet("ok")[0]
        return self

    def meet(self, fate):
        """Whether the step has worked, and how long it took."""
        world, began = self.world, self.world.time
        world.fate = fates(step=fate)
        has_worked = FAULT_KEY not in world.step(next(self.actions))[4]
        took = world.time - began
        if not has_worked:
            world.reset()
        return has_worked, pytest.approx(took, abs=0.05)


def test_a_hang_costs_the_most_at_first_and_little_later():
    run = Run(max_step_timeout=20).warm_up(10)
    assert run.meet("hang") == (False, 20)
    assert run.warm_up().meet("hang") == (False, 0.5)
    run.world.sleep(10)
    assert run.world.claims[1].outcome == "broken"
    assert run.warm_up().meet("hang") == (False, 0.5)
    assert run.world.reporter.tally.counts.step_deadline == 0.5


def test_the_first_step_of_an_env_may_be_slow_and_teaches_nothing():
    run = Run().warm_up()
    run.meet("crash")
    assert run.meet("pause") == (True, 7)
    assert run.meet("hang") == (False, 0.5)


@pytest.mark.parametrize(
    ("pooled", "pause", "cuts"), [(1, "late", 1), (0, "pause", 1), (1, "pause", 4)]
)
def test_honest_pauses_are_soon_learned(pooled, pause, cuts):
    run, cut = Run(pooled=bool(pooled)), 0
    for _ in range(12):
        cut += not run.warm_up(1000).meet(pause)[0]
    assert cut == cuts
    assert len(run.world.reporter.incidents) == cuts


def test_a_slow_step_is_forgotten_and_a_pause_that_was_cut_is_not():
    run = Run().warm_up(10)
    assert run.meet("pause") == (True, 7)
    run.warm_up().world.sleep(10 * 3600)
    assert run.meet("late") == (False, 0.5)
    run.world.sleep(100 * 3600)
    assert (run.world.claims[0].outcome, run.warm_up(1).meet("late")[0]) == ("worked", True)


def test_by_default_nothing_is_cut_until_a_call_has_hung():
    run = Run(step_timeout=None).warm_up()
    assert [run.meet(fate) for fate in ("late", "hang")] == [(True, 1.5), (False, 30)]
    assert run.warm_up(1).meet("hang") == (False, 4.5)
    assert [claim.outcome for claim in run.world.claims[:1]] == ["broken"]


def test_a_deadline_that_the_user_gives_stays_and_proves_nothing():
    run = Run(step_timeout=5).warm_up()
    assert [run.warm_up(1).meet("hang") for _ in range(2)] == [(False, 5)] * 2
    assert not run.world.hangs.are_proved


@pytest.mark.parametrize(("whose", "outcome"), [("workers", "suspect"), ("claims", "broken")])
def test_a_stopped_process_needs_no_deadline_and_is_no_hang(whose, outcome):
    run = Run(step_timeout=None).warm_up()
    run.world.stopped.append(getattr(run.world, whose)[0])
    assert run.meet("hang") == (False, 1.5)
    assert (run.world.claims[0].outcome, run.world.hangs.are_proved) == (outcome, False)


def test_a_stop_that_passes_costs_nothing():
    run = Run(step_timeout=None).warm_up()
    run.world.stopped.append(run.world.claims[0])
    run.world.at(1.2, run.world.stopped.clear)
    assert run.meet("pause") == (True, 7)


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_slow_ending_is_true_unless_the_server_is_stopped(is_stopped):
    run = Run(step_timeout=None)
    run.world.stopped += run.world.claims[:is_stopped]
    assert run.meet("dawdled")[0] != is_stopped


def test_where_servers_may_overlap_the_slot_goes_back_at_once_and_the_watch_is_whole():
    run = Run()
    run.world.info.may_overlap = True
    for _ in range(5):
        assert run.warm_up().meet("hang") == (False, 0.5)
        assert (run.world.claims[-2].outcome, run.world.claims[-2].lingers_for) == ("broken", 30)
    assert run.warm_up().meet("pause") == (False, 0.5)
    run.world.sleep(8)
    assert (run.world.claims[-2].lingers_for, run.warm_up().meet("pause")) == (0, (True, 7))


def test_a_watched_lease_goes_back_at_once_and_the_next_deadline_makes_up_for_it():
    run = Run().warm_up()
    run.meet("late")
    claim = run.world.claims[0]
    assert claim.is_offered
    claim.reclaimed.set()
    run.world.sleep(0.3)
    assert claim.outcome == "suspect"
    assert run.warm_up(1).meet("late") == (True, 1.5)


def test_no_more_than_three_are_watched_and_close_ends_them():
    run = Run(pooled=False)
    for _ in range(5):
        run.warm_up(60).meet("hang")
    assert sum(not worker.is_ended for worker in run.world.workers) == 4
    run.world.run(run.world.guard.close())
    assert all(worker.is_freed for worker in run.world.workers)


@pytest.mark.parametrize("resume", [False, True])
def test_a_late_env_gives_way_if_its_successor_cannot_be_built(resume):
    world = Run(pooled=False, resume=resume).warm_up().world
    late = world.workers[-1]
    hang = fates(step="hang")
    world.fate = lambda op: "bug" if op == "build" and not late.is_freed else hang(op)
    assert (FAULT_KEY not in world.step(1)[4]) == resume
    world.reset()
    assert late.is_freed


@pytest.mark.parametrize(("capacity", "outcome"), [(1, "broken"), (2, "suspect")])
def test_a_slow_reset_is_cut_once_and_is_no_poison(capacity, outcome):
    world = Run().world
    world.info.capacity = capacity
    for seed in range(5):
        world.reset(seed)
    world.fate = lambda operation: "pause" if operation == "reset" else "ok"
    for seed in range(5):
        world.reset(seed)
    assert [claim.outcome for claim in world.claims] == [outcome, None]
    assert "the learned 2 s" in world.guard.last_fault.detail


def test_an_answer_that_has_waited_for_the_caller_teaches_nothing():
    run = Run().warm_up(10)
    run.world.guard.timing.set_learning(False)
    assert run.meet("pause") == (True, 7)
    assert run.warm_up().meet("hang") == (False, 0.5)


def test_a_late_env_that_then_crashes_was_not_merely_slow():
    run = Run().warm_up()
    run.meet("hang")
    run.world.workers[0].answer = TROUBLES["crash"]
    run.world.sleep(1)
    assert (run.world.claims[0].outcome, run.warm_up(1).meet("hang")) == ("suspect", (False, 0.5))


@pytest.mark.parametrize("operation", ["step", "reset"])
def test_a_call_seems_to_hang_once_it_has_taken_far_longer_than_others(operation):
    world, seen = Run(step_timeout=30, reset_timeout=30).warm_up(3).world, []
    world.guard.counts.slowest_step = 0.5
    for moment in (1, 10):
        world.at(moment, lambda: seen.append(world.guard.overdue_seconds))
    world.fate = fates(**{operation: "hang"})
    world.step(1000) if operation == "step" else world.reset()
    assert [*seen, world.guard.overdue_seconds] == [0, pytest.approx(10, abs=0.1), 0]
