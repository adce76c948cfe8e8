"""Going on from another guard's progress, on a fake clock."""

import pytest

from envpool_mgr import FAULT_KEY, PoolUnavailable
from envpool_mgr._env.bring_up import Differs
from envpool_mgr._env.progress import as_stored, from_stored
from tests.guard.world import asked_of, described, fates


def under_way(fate=lambda what: "ok", **options):
    world = described(fate, resume=True, **options)
    world.call("early")
    world.reset(7)
    world.step(0)
    world.call("late")
    world.step(1)
    return world


def going_on_from(first, fate=lambda what: "ok", **options):
    world = described(fate, resume=True, **options)
    progress = from_stored(as_stored(first.guard.progress()), world.plan.digester)
    world.guard.go_on_from(progress)
    if progress.recording is not None:
        assert not progress.recording.is_in_step
        world.run(world.guard.replay(progress.recording))
    return world


@pytest.mark.parametrize(
    "troubles",
    [{}, {"step": "ok crash"}, {"step": "bad_data"}, {"reset": "hang"}, {"build": "crash"}],
)
def test_a_fault_in_the_replay_brings_another_and_no_call_is_made_twice_on_one_env(troubles):
    first = under_way()
    world = going_on_from(first, fates(**troubles))
    assert asked_of(world.workers[-1]) == asked_of(first.workers[-1])
    assert world.step(2)[0][3] == (7, 0, "late", 1, 2)
    assert (world.guard.episodes.number, world.guard.episodes.steps) == (1, 3)
    assert world.guard.envs.setup.since(first.guard.envs.setup.changes) == ()


def test_a_replay_may_take_longer_than_any_timeout():
    world = going_on_from(under_way(), lambda what: "slow", acquire_timeout=3, resume_timeout=1)
    assert world.time > 5
    assert world.guard.running is not None


@pytest.mark.parametrize(
    ("troubles", "error"),
    [
        ({"step": "ok differs"}, Differs),
        ({"apply": "bug bug"}, Differs),
        ({"lease": "hang"}, PoolUnavailable),
    ],
)
def test_what_cannot_be_replayed_raises(troubles, error):
    with pytest.raises(error):
        going_on_from(under_way(), fates(**troubles))


@pytest.mark.parametrize("standby", [0, 1])
def test_the_seeds_go_on(standby):
    first = under_way(standby=standby)
    first.reset()
    world = going_on_from(first, standby=standby)
    assert [world.reset()[0][3] for _ in range(3)] == [first.reset()[0][3] for _ in range(3)]


def test_a_cut_that_no_step_has_reported_is_reported_by_the_next():
    first = under_way(fates(step="ok ok differs", call_method="ok ok crash"))
    first.call("get masks")
    *_, truncated, info = going_on_from(first).step(2)
    assert (truncated, info[FAULT_KEY]) == (True, "crash")
