"""An exception is a fault only if the same call works in a fresh process."""

import contextlib

import pytest

from envpool_mgr import FAULT_KEY, FaultBudgetExceeded
from tests.guard.world import Bug, asked_of, described, fates


def started(troubles, **options):
    world = described(fates(**troubles), **options)
    world.reset(7)
    return world


def faults(world):
    return [(incident.operation, incident.stack) for incident in world.reporter.incidents]


@pytest.mark.parametrize(("seed", "before"), [(3, []), (None, [("restore_chance", {"random": 1})])])
def test_a_reset_is_tried_with_the_same_chance_and_its_traceback_is_told(seed, before):
    world = started({"reset": "ok raise"})
    assert world.reset(seed)[0][0] == 1
    assert asked_of(world.workers[1]) == [*before, ("reset", seed)]
    assert faults(world) == [("reset", '  File "env.py", line 1')]
    assert "env.py" in world.reporter.warnings[0]
    world.sleep(1)
    assert world.claims[0].outcome == "suspect"


def test_a_bug_in_reset_raises_and_costs_the_env_nothing():
    world = started({"reset": "ok raise raise"})
    with pytest.raises(Bug):
        world.reset()
    assert (world.reset()[0][0], faults(world), world.guard.last_fault) == (0, [], None)


@pytest.mark.parametrize(
    "troubles", [{"reset": "ok raise other"}, {"reset": "ok raise", "build": "ok other"}]
)
def test_the_suspect_gives_way_if_the_fresh_env_fails_otherwise(troubles):
    world = started(troubles)
    assert (world.reset()[0][0], world.workers[0].is_freed) == (2, True)


def test_an_env_that_has_never_worked_or_has_no_process_raises_at_once():
    for world in (
        described(fates(reset="raise")),
        started({"reset": "ok raise"}, isolation="none"),
    ):
        with pytest.raises(Bug):
            world.reset()
        assert len(world.workers) == 1


@pytest.mark.parametrize("is_bug", [False, True])
def test_the_constructor_of_a_replacement_is_tried_again(is_bug):
    world = started({"step": "crash", "build": "ok raise " + "raise" * is_bug})
    world.step(0)
    with pytest.raises(Bug) if is_bug else contextlib.nullcontext():
        world.reset()
    assert [operation for operation, _ in faults(world)] == ["step"] + ["build"] * (not is_bug)


def test_with_resume_a_step_is_tried_again():
    world = started({"step": "ok raise"}, resume=True)
    world.step(0)
    assert world.step(1)[0][::3] == (1, (7, 0, 1))
    assert (world.guard.last_fault.resumed, world.guard.last_fault.step) == (True, 1)


@pytest.mark.parametrize("sequel", ["ok raise", "differs", "ok crash"])
def test_a_step_that_is_not_shown_to_work_raises(sequel):
    world = started({"step": f"ok raise {sequel}"}, resume=True)
    world.step(0)
    with pytest.raises(Bug):
        world.step(1)
    assert world.step(2)[0][0] == 0


def test_without_resume_a_step_raises():
    world = started({"step": "raise"})
    with pytest.raises(Bug):
        world.step(0)
    assert len(world.workers) == 1


@pytest.mark.parametrize(("trouble", "outcome"), [("crash", "worked"), ("disconnect", "worn")])
def test_an_env_that_survives_no_second_reset_is_soon_replaced_before_it(trouble, outcome):
    world = described()
    world.fate = lambda op: trouble if op == "reset" and world.guard.envs.env.episodes else "ok"
    for number in range(100):
        world.reset()
        assert FAULT_KEY not in world.step(number)[4]
    assert (len(faults(world)), world.claims[-2].outcome) == (4, outcome)
    world.fate = fates()
    assert len({world.reset()[0][0] for _ in range(100)}) < 10


@pytest.mark.parametrize(("whole_in", "ends_at"), [(10, None), (1000, 49)])
def test_the_budget_ends_only_a_run_in_which_hardly_an_episode_is_whole(whole_in, ends_at):
    world, ended_at = described(), None
    for number in range(300):
        world.fate = fates(step="elsewhere" if number % whole_in else "ok")
        try:
            world.reset()
        except FaultBudgetExceeded:
            ended_at = ended_at or number
        else:
            world.step(number)
    assert ended_at == ends_at


@pytest.mark.parametrize("sequel", ["ok", "raise"])
def test_with_no_server_to_spare_the_suspect_gives_up_its_own(sequel):
    world = started({"reset": f"ok raise {sequel}"})
    world.at(0.05, world.claims[0].reclaimed.set)
    with pytest.raises(Bug) if sequel == "raise" else contextlib.nullcontext():
        world.reset()
    world.sleep(1)
    assert (world.reset()[0][0], world.claims[0].outcome) == (1, "worked")


def test_a_task_that_never_ends_is_not_given_up_while_it_gets_far():
    world = described(fault_window=2)
    for _ in range(5):
        world.reset()
        world.guard.counts.steps += 1000
        world.fate, world.sent = fates(step="crash"), set()
        assert FAULT_KEY in world.step(0)[4]
