"""The guard's rules one by one, on a fake clock."""

import threading

import numpy as np
import pytest
from gymnasium import spaces

from envpool_mgr import FAULT_KEY, ConfigError, FaultBudgetExceeded, PoisonInput, PoolUnavailable
from envpool_mgr._env.faults import Symptom
from envpool_mgr._env.recording import copy_of
from envpool_mgr._env.verdict import with_actions
from tests.guard.world import DESCRIPTION, PROBE_TIMEOUT, Bug, World, described, fates


@pytest.mark.parametrize(
    ("troubles", "envs", "outcome"),
    [
        ("crash", 2, "suspect"),
        ("hang", 2, "broken"),
        ("disconnect", 2, "suspect"),
        ("stalled", 2, "suspect"),
        ("elsewhere elsewhere", 1, None),
        ("bad_data", 1, None),
        ("bad_data ok bad_data", 1, None),
        ("bad_data bad_data", 2, "broken"),
    ],
)
def test_what_becomes_of_the_env_and_its_lease(troubles, envs, outcome):
    world = described(fates(step=troubles))
    for number, trouble in enumerate(troubles.split()):
        world.reset()
        assert (FAULT_KEY in world.step(number)[4]) == (trouble != "ok")
    world.reset()
    assert (len(world.workers), world.claims[0].outcome) == (envs, outcome)


def test_a_hung_step_returns_at_its_deadline_while_its_env_is_still_being_ended():
    world = described(fates(step="hang", end="hang"))
    world.reset()
    began = world.time
    world.at(0.5, lambda: seen.append(world.guard.is_in_call))
    seen = []
    assert world.step(0)[4] == {FAULT_KEY: "timeout"}
    assert (world.time - began, world.claims[0].outcome, seen) == (pytest.approx(1), None, [True])


@pytest.mark.parametrize(
    ("probes", "is_bug", "is_kept"),
    [("ok", True, True), ("hang ok", True, False), ("hang hang", False, False)],
)
def test_an_exception_is_a_bug_unless_the_server_fails_two_probes(probes, is_bug, is_kept):
    world = described(fates(step="bug", probe=probes))
    world.reset()
    if is_bug:
        with pytest.raises(Bug):
            world.step(0)
    else:
        began = world.time
        assert world.step(0)[4] == {FAULT_KEY: "disconnect"}
        assert PROBE_TIMEOUT < world.time - began < PROBE_TIMEOUT + 1
    assert world.workers[0].is_ended != is_kept


@pytest.mark.parametrize(("code", "info"), [(None, {}), (0, {}), (-9, {FAULT_KEY: "crash"})])
def test_a_doubted_ending_is_true_unless_the_server_has_crashed(code, info):
    world = described(fates(step="doubted"))
    world.reset()
    world.at(0.12, lambda: code is None or world.claims[0].exit(code))
    assert world.step(0)[2:] == (not info, bool(info), info)


@pytest.mark.parametrize(("fate", "info"), [("slow", {}), ("hang", {FAULT_KEY: "crash"})])
def test_after_a_normal_exit_the_last_answer_gets_a_second(fate, info):
    world = described(fates(step=fate), step_timeout=30)
    world.reset()
    began = world.time
    world.at(0.1, lambda: world.claims[0].exit(0))
    assert world.step(0)[4] == info
    assert world.time - began < 1.2


@pytest.mark.parametrize(("code", "faults"), [(0, 0), (1, 1)])
def test_a_server_that_leaves_normally_after_an_episode_is_no_fault(code, faults):
    world = described(fates(reset="ok disconnect"))
    world.reset()
    world.at(0.05, lambda: world.claims[0].exit(code))
    world.reset()
    assert (len(world.claims), sum(world.reporter.tally.counts.faults.values())) == (2, faults)


class Tensor:
    def detach(self):
        return self

    cpu = detach

    def numpy(self):
        return np.array([np.nan])


@pytest.mark.parametrize("action", [{"wheels": (0, [np.inf]), "say": "go"}, Tensor()])
def test_bad_data_is_the_policys_even_some_steps_after_its_action(action):
    seen = Symptom("bad_data", "NaN")
    assert ", 2 steps earlier, is not finite" in str(with_actions(seen, [action, 1, "go"]).error)
    assert with_actions(seen, [1, "go"]) is seen


def test_options_are_blamed_for_a_shape_only_if_the_env_is_right_without_them():
    world = described(fates(reset="ok misfit misfit"))
    world.reset()
    with pytest.raises(ConfigError, match="spaces changed"):
        world.reset(options={"size": 3})
    world = described(fates(reset="ok misfit", try_reset="misfit"))
    world.reset()
    world.reset(options={"size": 3})
    assert len(world.workers) == 2


def test_a_replacement_is_told_its_number_and_what_is_carried():
    world = described(fates(step="crash crash"))
    for number in range(3):
        world.reset()
        [options] = (commands := dict(world.workers[-1].commands))["build"]
        assert (options.replacement_number, options.needs_new_chance) == (number, number > 0)
        assert commands.get("take_over", (0,)) == (number,)
        world.workers[-1].news |= {"carried": number + 1}
        world.step(number)


@pytest.mark.parametrize(("writes_until", "closes_at"), [(0, 2), (9, 12), (1e9, 3600)])
def test_a_close_is_cut_once_it_has_stopped_writing(writes_until, closes_at):
    world = described(fates(close="hang"))
    world.reset()
    world.written = lambda: min(world.time, writes_until)
    world.run(world.guard.close())
    assert world.time == pytest.approx(closes_at, abs=2.5)


def test_attempts_back_off_and_end_at_acquire_timeout():
    world = described(lambda what: "disconnect" if what == "build" else "ok", acquire_timeout=600)
    with pytest.raises(PoolUnavailable, match="acquire_timeout=600 s.*refused"):  # noqa: RUF043
        world.reset()
    assert 600 <= world.time < 601
    assert 400 < len(world.workers) < 700  # a pause of a second on average


def test_an_input_is_blamed_only_if_another_works_on_the_same_instance():
    with pytest.raises(PoisonInput, match="seed=13"):
        described(fates(reset="crash crash crash")).reset(13)
    assert described(fates(reset="crash " * 4, try_reset="crash")).reset(13)[0][2] == 13


def test_a_reset_of_our_own_may_be_refused():
    assert described(fates(reset="crash crash", try_reset="bug")).reset(13)[0][2] == 13


@pytest.mark.parametrize("probe", ["ok", "hang"])
def test_a_factory_that_crashes_is_hopeless_unless_its_server_is_down(probe):
    world = World(fates(build="crash " * 5, probe=f"{probe} " * 5), acquire_timeout=100)
    if probe == "ok":
        with pytest.raises(ConfigError, match="3 times"):
            world.run(world.guard.describe())
    else:
        world.run(world.guard.describe())
        assert len(world.workers) == 6


def test_no_env_is_built_for_spaces_that_another_wrapper_found_meanwhile():
    world = World(fates(lease="slow"))
    world.at(1, lambda: world.remember(DESCRIPTION))
    world.run(world.guard.describe())
    assert (world.guard.envs.spaces.shown, world.claims[0].outcome) == (DESCRIPTION, "unused")


def test_remembered_spaces_give_way_to_the_first_env_even_in_a_fork():
    stale = DESCRIPTION._replace(observation_space=spaces.Discrete(2))
    parent = World(known=stale)
    parent.run(parent.guard.describe())
    world = World(known=stale, parents=parent.guard)
    world.reset()
    assert world.guard.envs.spaces.shown == world.known == DESCRIPTION
    assert dict(world.workers[0].commands)["build"][0].observation_space is None
    [warning] = world.reporter.warnings
    assert "remembered Discrete(2)" in warning


def test_a_lease_that_is_asked_back_during_an_early_call_goes_back_after_it():
    world = described(fates(call_method="slow"))
    world.at(0.5, lambda: world.claims[0].reclaimed.set())
    world.call("load")
    world.sleep(1)
    assert world.claims[0].outcome == "worked"


def test_an_attribute_that_the_env_refuses_is_not_set_on_replacements():
    world = described()
    assert not world.run(world.requests.set_attribute("absent", 1, False))
    assert world.guard.envs.setup.changes == ()


def test_the_budget_counts_only_the_window():
    world = described(fates(step="elsewhere ok ok elsewhere elsewhere"), fault_window=2)
    for number in range(5):
        world.reset()
        world.step(number)
    with pytest.raises(FaultBudgetExceeded, match="2 of the last 2 episodes"):
        world.reset()


def test_an_env_is_recycled_once_it_holds_too_much_memory():
    world = described(recycle_memory=2**20)
    for world.memory in (0, 0, 2**21):
        world.reset()
    assert [claim.outcome for claim in world.claims] == ["worked", None]


@pytest.mark.parametrize("reward", [np.nan, True, "1"])
def test_a_penalty_must_be_a_finite_number(reward):
    world = described(fates(step="crash"), penalty=lambda fault: reward)
    world.reset()
    with pytest.raises(ConfigError, match="penalty must return"):
        world.step(0)


def test_a_copy_outlasts_changes_and_never_fails():
    action, lock = {"steer": np.zeros(1), "gears": [1]}, threading.Lock()
    kept = copy_of(action)
    action["steer"][0] = action["gears"][0] = 9
    assert (kept, copy_of(lock)) == ({"steer": 0, "gears": [1]}, lock)
