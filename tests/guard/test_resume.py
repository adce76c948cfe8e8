"""Resuming an episode, on a fake clock."""

import numpy as np
import pytest

from envpool_mgr import FAULT_KEY
from envpool_mgr._env import recording
from envpool_mgr._env.recording import Snapshot
from tests.guard.world import Bug, asked_of, described, fates


def resuming(fate=lambda what: "ok", **options):
    world = described(fate, resume=True, **options)
    world.reset(7)
    return world


def outcomes(world):
    return {name: n for name, n in world.reporter.tally.counts.resumes.items() if n}


@pytest.mark.parametrize("trouble", ["crash", "hang", "bad_data", "elsewhere"])
def test_every_call_is_replayed_in_order_and_the_step_is_real(trouble):
    world = described(fates(step=f"ok ok {trouble}"), resume=True)
    world.call("early")
    world.reset(7)
    world.step(0)
    world.set("x", 1)
    world.call("late")
    world.call("get masks")
    world.step(1)
    observation, *rest = world.step(2)
    assert (observation[3], rest) == ((7, 0, "late", 1, 2), [1.0, False, False, {}])
    assert asked_of(world.workers[1]) == [
        ("call_method", "early"),
        *(("reset", 7), ("step", 0), ("set_attr", "x"), ("call_method", "late")),
        *(("step", 1), ("step", 2)),
    ]
    fault, counts = world.guard.last_fault, world.reporter.tally.counts
    assert (fault.resumed, fault.reproduced) == (True, False)
    assert (counts.steps, counts.episodes["fault"], outcomes(world)) == (3, 0, {"resumed": 1})
    assert len(world.reporter.incidents) == 1


@pytest.mark.parametrize(
    ("troubles", "outcome", "reproduced", "envs"),
    [
        ({"step": "ok crash ok crash"}, "reproduced", True, 2),
        ({"step": "ok bad_data ok bad_data"}, "reproduced", True, 2),
        ({"step": "ok elsewhere ok elsewhere"}, "failed", None, 2),
        ({"step": "ok crash crash crash crash"}, "failed", None, 4),
        ({"step": "ok crash", "build": "ok bug bug"}, "failed", None, 3),
        ({"step": "ok crash differs"}, "differed", None, 2),
        ({"step": "ok crash bug"}, "differed", None, 2),
        ({"step": "ok crash", "reset": "ok differs"}, "differed", None, 2),
        ({"step": "ok crash", "lease": "ok hang"}, "timeout", None, 2),
        ({"step": "ok crash", "load": "ok hang"}, "timeout", None, 2),
    ],
)
def test_an_episode_that_cannot_resume_is_cut_as_usual(troubles, outcome, reproduced, envs):
    world = resuming(fates(**troubles), penalty=lambda fault: -9 if fault.reproduced else None)
    last, began = world.step(0)[0], world.time
    observation, reward, terminated, _, info = world.step(1)
    fault = world.guard.last_fault
    assert (observation, info, fault.step, fault.seed) == (last, {FAULT_KEY: fault.kind}, 1, 7)
    assert (reward, terminated) == ((-9, True) if reproduced else (0, False))
    assert (fault.resumed, fault.reproduced, outcomes(world)) == (False, reproduced, {outcome: 1})
    assert (len(world.workers), world.reporter.tally.counts.episodes["fault"]) == (envs, 1)
    assert world.time - began < 121
    world.reset()
    assert FAULT_KEY not in world.step(2)[4]


def test_a_second_failure_on_the_same_server_proves_nothing():
    world = resuming(fates(step="crash crash"))
    lease = world.lease

    async def same_at_first(timeout):
        claim = await lease(timeout)
        if len(world.claims) == 2:
            claim.generation = world.claims[0].generation
        return claim

    world.lease = same_at_first
    assert FAULT_KEY not in world.step(0)[4]
    assert world.guard.last_fault.reproduced is False


def test_the_users_bug_in_the_step_that_had_failed_raises():
    world = resuming(fates(step="crash bug crash"))
    with pytest.raises(Bug):
        world.step(0)
    assert FAULT_KEY in world.step(1)[4]
    assert outcomes(world) == {"resumed": 1, "skipped": 1}


def test_a_resume_key_that_raises_is_the_users_bug():
    world = resuming(fates(step="ok crash"), resume_key=lambda observation, _: 1 / observation[2])
    with pytest.raises(ZeroDivisionError):
        world.step(0)
    assert FAULT_KEY in world.step(1)[4]


def test_a_fault_in_a_method_is_resumed_too():
    world = resuming(fates(call_method="crash"))
    assert world.call("m") == "m"
    assert world.step(0)[0][3] == (7, "m", 0)
    assert (world.guard.last_fault.resumed, world.guard.last_fault.reproduced) == (True, None)


def test_an_env_that_never_replays_is_given_up_on_and_named_once():
    world = resuming(fates(step="ok crash differs " * 3 + "ok crash"), fault_budget=None)
    for number in range(0, 40, 10):
        world.step(number)
        assert FAULT_KEY in world.step(number + 1)[4]
        world.reset()
    assert outcomes(world) == {"differed": 3, "skipped": 1}
    [warning] = world.reporter.warnings
    assert "differs at step 1, in resume_key" in warning


def test_a_run_in_which_every_episode_resumes_goes_on():
    world = resuming(fates(step="crash ok " * 100))
    for number in range(100):
        assert FAULT_KEY not in world.step(number)[4]
        world.reset()
    assert outcomes(world) == {"resumed": 100}


def test_every_reset_has_a_seed_which_an_outage_does_not_change():
    def seeds(fate, first):
        world = described(fate, resume=True)
        return [world.reset(seed)[0][2] for seed in (first, None, None, None)]

    calm = seeds(fates(), 7)
    assert len(set(calm) - {None}) == 4
    assert seeds(fates(reset="ok crash ok crash hang"), 7) == calm
    assert not set(seeds(fates(), None)) & {None, *seeds(fates(), None)}


@pytest.mark.parametrize("has_snapshots", [False, True])
def test_past_its_limit_an_episode_resumes_only_from_a_snapshot(monkeypatch, has_snapshots):
    monkeypatch.setattr(recording, "MOST_STEPS", 20)
    monkeypatch.setattr(recording, "_LOOK_ENTRIES", 2)
    world = resuming(fates(step="ok " * 58 + "crash"))
    world.set("x", 1)
    world.call("m")
    for number in range(58):
        if has_snapshots and number % 5 == 0:
            world.workers[0].news["snapshot"] = Snapshot(number, world.workers[0].history)
        world.step(number)
        assert len(world.guard.episodes.recording.entries) <= 22
    assert (FAULT_KEY not in world.step(58)[4]) == has_snapshots
    if has_snapshots:
        operations = [operation for operation, _ in asked_of(world.workers[1])]
        assert operations == ["reset", "set_attr", "call_method", "restore", *["step"] * 4]


def test_large_actions_count_against_the_limit():
    world = resuming()
    record, action = world.guard.episodes.recording, {"image": np.zeros(2**20, np.uint8)}
    for _ in range(33):
        record.entries.append(action)
        record.add_result((np.zeros(4), 0, 0, 0, {}), None)
    assert (len(record.entries), "MiB" in record.gap) == (10, True)


def test_a_pool_that_has_closed_is_no_time_out(caplog):
    caplog.set_level("INFO", "envpool_mgr")
    world = resuming(fates(step="crash", lease="ok refused"))
    assert FAULT_KEY in world.step(0)[4]
    assert (outcomes(world), "is cut: no instance" in caplog.text) == ({"failed": 1}, True)


def test_a_method_that_draws_is_replayed_and_is_no_part_of_the_setup():
    world = resuming(fates(step="crash"))
    world.call("get any")
    world.step(0)
    assert asked_of(world.workers[1])[1] == ("call_method", "get any")
    assert world.guard.envs.setup.changes == ()


def test_a_change_that_the_replay_refuses_is_a_difference():
    world = resuming(fates(step="crash", apply="bug"))
    world.call("m")
    assert FAULT_KEY in world.step(0)[4]
    assert outcomes(world) == {"differed": 1}
