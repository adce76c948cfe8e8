"""`ResilientBatchEnv` under faults. Its twins compare it with the bare env."""

import copy
import functools
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from envpool_mgr import FAULT_KEY, ConfigError, FaultBudgetExceeded, ResilientBatchEnv
from tests.support import batches, stub
from tests.support.batches import BAD_REWARD, CRASH, GO, HANG, NAN, Counter, WithoutMask, counters
from tests.support.pages import scrape

MODES = ["NextStep", "SameStep", "Disabled"]


@pytest.fixture
def make_batch():
    made = []

    def make(factory, **options):
        made.append(ResilientBatchEnv(factory, warm_spares=0, **options))
        return made[-1]

    yield make
    for envs in made:
        envs.close()


def play(envs, schedule, steps=14):
    """What a trainer keeps of each row, by its mask: `(before, after, ending)` or "cut"."""
    mode, kept = envs.metadata["autoreset_mode"].value, [[] for _ in range(envs.num_envs)]
    before, ended = envs.reset(seed=0)[0], np.zeros(envs.num_envs, bool)
    for number in range(steps):
        actions = np.array(schedule.get(number, [GO] * envs.num_envs))
        after, rewards, terminated, truncated, info = envs.step(actions)
        invented = info.get("final_info", info).get(f"_{FAULT_KEY}", False) & truncated
        assert np.isfinite(after).all() and np.isfinite(rewards).all()  # noqa: PT018
        for row in np.flatnonzero(~ended):
            is_final = "_final_obs" in info and info["_final_obs"][row]
            step = before[row, 0], (info["final_obs"] if is_final else after)[row][0]
            if invented[row]:
                assert (step[1], rewards[row], terminated[row]) == (step[0], 0, False)
            kept[row].append("cut" if invented[row] else (*step, terminated[row]))
        before, ended = after, (terminated | truncated) & (mode == "NextStep")
        if mode == "Disabled" and (terminated | truncated).any():
            before = envs.reset(options={"reset_mask": terminated | truncated})[0]
    return kept


def episode(steps=5):
    return [(number, number + 1, number == 4) for number in range(steps)]


def begins(kept, expected):
    return kept[: len(expected)] == expected


@pytest.mark.parametrize("mode", MODES)
def test_bad_data_truncates_its_row_and_a_crash_its_batch(make_batch, mode):
    factory = functools.partial(counters, 3, mode)
    envs = make_batch(factory if mode == "NextStep" else [factory] * 2, num_batches=2)
    kept = play(envs, {2: [GO, NAN, GO, CRASH, GO, GO], 4: [GO, GO, BAD_REWARD, GO, GO, GO]})
    assert begins(kept[0], episode() * 2)
    assert begins(kept[1], [*episode(2), "cut", *episode()])
    assert begins(kept[2], [*episode(4), "cut", *episode()])
    assert all(begins(row, [*episode(2), "cut", *episode()]) for row in kept[3:])
    kinds = [fault and fault.kind for fault in envs.last_faults]
    assert kinds == [None, "bad_data", "bad_data", "crash", "crash", "crash"]
    counts = envs._group.status().counts
    assert counts.episodes["fault"] == 5
    assert counts.episodes["terminated"] == sum(row.count((4, 5, True)) for row in kept)
    assert scrape(envs.serve_metrics())("faults_total", kind="bad_data") == 2


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_row_that_cannot_be_reset_alone_is_out_until_its_episode_ends(make_batch, mode):
    envs = make_batch(functools.partial(counters, 3, mode, takes_mask=False), isolation="none")
    kept = play(envs, {1: [GO, NAN, GO]})
    assert begins(kept[0], episode() * 2)
    assert begins([step for step in kept[1] if step != "cut"], [*episode(1), *episode()])
    assert envs._group.status().counts.faults["bad_data"] == 1
    kept = play(envs, {1: [NAN, NAN, GO]})  # with most rows out, the batch begins anew
    assert all(begins(row, [*episode(1), "cut", *episode()]) for row in kept)


@pytest.mark.parametrize("is_dict", [False, True])
def test_final_observations_keep_the_envs_own_form_in_a_fault(make_batch, is_dict):
    def make():
        wrap = batches.in_dict if is_dict else lambda env: env
        return batches.Stacking(counters(3, "SameStep", wrap=wrap))

    envs = make_batch(make, num_batches=2, isolation="none")
    envs.reset(seed=0)
    # All rows end in these steps. NaN in a final observation cuts its row, and in all the batch.
    for last, expected in [
        ([GO] * 6, [5] * 6),
        ([GO, NAN, GO, GO, GO, GO], [5, 4, 5, 5, 5, 5]),
        ([GO, GO, GO, NAN, NAN, NAN], [5, 5, 5, 4, 4, 4]),
    ]:
        for actions in [*[[GO] * 6] * 4, last]:
            info = envs.step(np.array(actions))[4]
        finals = info["final_obs"]["step"] if is_dict else info["final_obs"]
        assert (finals.dtype, finals[:, 0].tolist()) == (np.float32, expected)
        assert np.all(info.get("_final_obs", True))


def test_an_env_that_only_seems_to_take_a_mask_costs_its_batch_and_gives_no_false_step(make_batch):
    class Forgetful(WithoutMask):
        def reset(self, *, seed=None, options=None):
            self.mask = options and options["reset_mask"]
            return super().reset(seed=seed)

    kept = play(make_batch(lambda: Forgetful(counters()), isolation="none"), {1: [GO, NAN, GO]})
    assert all(begins(row, [*episode(1), "cut", *episode()]) for row in kept)


def test_monitors_inside_count_no_cut_episode_and_check_judges_each_row(make_batch):
    def check(observations, rewards, info):
        return (rewards > 0) & (observations[:, 0] != [-1, -1, 3])

    def make():
        return wrappers.vector.RecordEpisodeStatistics(counters())

    envs = make_batch(make, check=check, isolation="none")
    envs.reset()
    lengths = [[], [], []]
    for number in range(13):
        info = envs.step(np.array([GO, NAN if number == 4 else GO, GO]))[4]
        for row in np.flatnonzero(info.get("_episode", [])):
            lengths[row].append(info["episode"]["l"][row])
    assert lengths == [[5, 5], [5], []]


@pytest.mark.long
def test_a_hang_truncates_its_batch(make_batch):
    kept = play(make_batch(counters, num_batches=2, step_timeout=2), {1: [HANG, *[GO] * 5]})
    assert all(begins(row, [*episode(1), "cut", *episode()]) for row in kept[:3])
    assert all(begins(row, episode() * 2) for row in kept[3:])


@pytest.mark.long
@pytest.mark.parametrize("options", [{"resume": True}, {"standby": 1}, {"isolation": "none"}])
def test_the_other_options_hold(make_batch, tmp_path, options):
    class CrashesOnce(gym.Wrapper):
        def step(self, action):
            is_first = action == CRASH and not (tmp_path / "crashed").exists()
            if is_first:
                (tmp_path / "crashed").touch()
            return self.env.step(GO if action == CRASH and not is_first else action)

    envs = make_batch(lambda: counters(mode="Disabled", wrap=CrashesOnce), **options)
    crash = GO if "isolation" in options else CRASH
    kept = play(envs, {1: [GO, NAN, GO], 7: [crash, GO, GO]})
    rest = [*episode(2), "cut", *episode()] if "standby" in options else episode()
    assert begins(kept[0], [*episode(), *rest])
    assert begins(kept[1], [*episode(1), "cut", *episode()])


@pytest.mark.long
def test_on_a_pool_a_batch_is_lost_with_its_server(make_pool, make_batch):
    def make(endpoint):
        return gym.vector.SyncVectorEnv([lambda: stub.Client(endpoint)])

    envs = make_batch(make, num_batches=2, pool=make_pool(size=3))
    servers = envs.reset(seed=0)[0][:, 0]
    os.kill(int(servers[0]), signal.SIGKILL)
    assert envs.step(np.zeros(2))[3].tolist() == [True, False]
    assert (envs.step(np.zeros(2))[0][:, 0] == servers).tolist() == [False, True]


def test_a_crash_in_a_masked_reset_is_told_by_the_next_step(make_batch, tmp_path):
    envs, go = make_batch(functools.partial(counters, 2, "Disabled")), np.array([GO, GO])
    envs.reset()
    envs.step(go)
    envs.reset(options={"reset_mask": np.array([True, False]), "crash_unless": tmp_path / "once"})
    observations, _, _, truncated, info = envs.step(go)
    assert observations.tolist() == [[1], [1]]
    assert truncated.all() and info[FAULT_KEY].tolist() == ["crash"] * 2  # noqa: PT018
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(go)
    for mask in np.eye(2, dtype=bool):
        envs.reset(options={"reset_mask": mask})
    assert envs.step(go)[0].tolist() == [[1], [1]]


def test_it_gives_up_only_if_its_rows_make_no_progress(make_batch):
    envs = make_batch(counters, isolation="none", fault_budget=0.9, fault_window=4)
    play(envs, dict.fromkeys(range(60), (NAN, GO, GO)), steps=60)
    with pytest.raises(FaultBudgetExceeded):
        play(envs, {n: np.roll([NAN, GO, GO], n) for n in range(60)}, steps=60)


def test_an_action_that_is_not_finite_is_the_callers_error(make_batch):
    envs = make_batch(lambda: gym.make_vec("Pendulum-v1", 3), isolation="none")
    envs.reset()
    with pytest.raises(ValueError, match="Has the policy diverged"):
        envs.step(np.array([[0], [np.nan], [0]], np.float32))


@pytest.mark.long
def test_what_each_row_carries_reaches_a_replacement(make_batch):
    class Ageing(gym.Wrapper):
        resets = 0

        def reset(self, **arguments):
            self.resets += 1
            return self.env.reset(**arguments)

    envs = make_batch(lambda: counters(wrap=Ageing), carry=["resets"])
    envs.reset()
    envs.reset()
    envs.step(np.array([CRASH, GO, GO]))
    envs.step(np.array([GO, GO, GO]))
    assert envs.get_attr("resets") == (3, 3, 3)


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES[:2])
def test_tensors_stay_tensors_through_faults(make_batch, mode):
    import torch

    class Tensors(gym.vector.VectorWrapper):
        def reset(self, **arguments):
            return torch.as_tensor(self.env.reset(**arguments)[0]), {}

        def step(self, actions):
            *step, info = self.env.step(actions.numpy())
            return *map(torch.as_tensor, step), info

    envs = make_batch(lambda: Tensors(counters(2, mode)), num_batches=2)
    assert type(envs.reset()[0]) is torch.Tensor
    for actions in ([GO] * 4, [NAN, GO, CRASH, GO], [GO] * 4):
        *step, _ = envs.step(torch.tensor(actions))
        assert [part.dtype for part in step] == [torch.float32, torch.float64, *[torch.bool] * 2]
        assert step[3].tolist() == [NAN in actions, False, *[CRASH in actions] * 2]


def test_wrong_arguments_are_named(make_batch):
    here = functools.partial(make_batch, isolation="none")
    for message, factory, options in [
        ("use ResilientVectorEnv", Counter, {}),
        ("make_vec", "CartPole-v1", {}),
        ("num_batches", counters, {"num_batches": 0}),
        ("2 factories", [counters] * 2, {"num_batches": 3}),
        ("has no penalty", counters, {"penalty": print}),
        ("check must be", counters, {"check": 1}),
        ("one autoreset mode", [counters, lambda: counters(mode="SameStep")], {}),
    ]:
        with pytest.raises(ConfigError, match=message):
            here(factory, **options)
    envs = here(lambda: gym.make_vec("CartPole-v1", 2), num_batches=2)
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(np.zeros(4, int))
    envs.reset()
    with pytest.raises(ConfigError, match="4 envs, but 3 actions"):
        envs.step(np.zeros(3, int))
    with pytest.raises(ConfigError, match="share one 'gravity'"):
        envs.set_attr("gravity", [1, 2, 3, 4])
    envs.set_attr("gravity", [1, 1, 3, 3])
    assert envs.get_attr("gravity") == (1, 1, 3, 3)
    with pytest.raises(AttributeError, match="Use get_attr"):
        _ = envs.gravity
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(envs)
