"""Episodes that go on after a fault, in real processes."""

import os
import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from envpool_mgr import (
    FAULT_KEY,
    ConfigError,
    GrpcEnv,
    GrpcServer,
    ResilientEnv,
    ResilientVectorEnv,
    evaluate,
    read_incidents,
)
from envpool_mgr._env.digests import Digester
from tests.support import Marked, freeze, kill, until
from tests.support.envs import Puppet, hang, raising, segfault
from tests.support.pages import scrape
from tests.support.replays import SavingWalk, Troubled, Walk, troubled


def play(env, steps, before_step=lambda number: None):
    env.action_space.seed(0)
    seen = [env.reset(seed=0)[0]]
    for number in range(steps):
        before_step(number)
        *result, info = env.step(env.action_space.sample())
        seen.append((*result, FAULT_KEY in info))
        if np.any(result[2:]) and isinstance(env, ResilientEnv):
            seen.append(env.reset()[0])
    return seen


def normalised(env):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_a_run_with_faults_equals_one_without_and_counts_no_step_twice(
    make_env, tmp_path, isolation
):
    def factory(troubles):
        return lambda: normalised(Troubled(gym.make("CartPole-v1"), tmp_path, troubles))

    def drop():
        raise ConnectionResetError

    options = {"resume": True, "isolation": isolation, "fault_budget": None}
    # The second comes in the replay of the first.
    env = make_env(factory(dict.fromkeys([5, 7, 60, 130], drop)), log_dir=tmp_path, **options)
    assert data_equivalence(play(env, 150), play(make_env(factory({}), **options), 150), exact=True)
    metric = scrape(env.serve_metrics())
    assert (metric("resumes_total", outcome="resumed"), metric("faults_total")) == (3, 4)
    assert (metric("steps_total"), metric("episodes_total", outcome="fault")) == (150, 0)
    env.close()
    assert [i.operation for i in read_incidents(tmp_path)] == ["step", "replay", "step", "step"]


def test_pooled_servers_are_killed_and_frozen(make_pool, make_env):
    pool = make_pool(GrpcServer("CartPole-v1"), size=2, probe_timeout=1)
    env = make_env(GrpcEnv, pool=pool, resume=True, step_timeout="auto", fault_budget=None)
    harms = {5: kill, 100: freeze, 150: kill}

    def harm(number):
        if number in harms:
            pool.wait_ready(60)
            ours = env._guard.envs.env.claim.slot
            harms[number](pool.status().slots[ours].pid)

    calm = play(make_env("CartPole-v1", resume=True), 200)
    assert data_equivalence(play(env, 200, harm), calm, exact=True)
    until(lambda: pool.status().counts.resumes["resumed"] == 3)


def test_a_vector_env_resumes_each_env_by_itself(tmp_path):
    (tmp_path / "other").mkdir()
    factories = [
        troubled("CartPole-v1", tmp_path, crashes=[4, 50]),
        troubled("CartPole-v1", tmp_path / "other", hangs=[4]),
        "CartPole-v1",
    ]
    with (
        ResilientVectorEnv(factories, resume=True, step_timeout=2) as envs,
        ResilientVectorEnv("CartPole-v1", num_envs=3, resume=True) as calm,
    ):
        assert data_equivalence(play(envs, 80), play(calm, 80), exact=True)
        assert [fault and fault.resumed for fault in envs.last_faults] == [True, True, None]


def test_evaluate_needs_no_second_attempt(tmp_path):
    def returns(factory, name, **options):
        result = evaluate(factory, "random", seeds=4, output=tmp_path / name, **options)
        return [(attempt.outcome, attempt.episode_return) for attempt in result.attempts]

    faulty = troubled("CartPole-v1", tmp_path, crashes=[3, 30])
    assert returns(faulty, "a", resume=True, attempts=1) == returns("CartPole-v1", "b")


@pytest.mark.parametrize("kind", [Walk, SavingWalk])
def test_calls_wrappers_and_snapshots(make_env, tmp_path, kind):
    def run(troubles):
        def factory():
            limited = gym.wrappers.TimeLimit(kind(), 2100)
            return normalised(Troubled(limited, tmp_path, troubles))

        env = make_env(factory, resume=True)

        def meddle(number):
            if number in (10, 1995):
                env.set_wrapper_attr("wind", number)
                env.get_wrapper_attr("jump")(number)

        return play(env, 2200, meddle)

    disturbed = run({2000: segfault})
    replayed = (tmp_path / "steps").stat().st_size - 2201
    assert replayed == 1999 if kind is Walk else 0 < replayed < 1900
    assert data_equivalence(disturbed, run({}), exact=True)


class Lottery(Walk):
    """Its hidden chance shows in its second reward alone. Its camera is never the same."""

    observation_space = gym.spaces.Dict(pose=Walk.observation_space, camera=Walk.observation_space)

    def __init__(self, noisy):
        self.noisy = noisy

    def observe(self, pose):
        return {
            "pose": pose,
            "camera": np.array([random.SystemRandom().random() * (self.noisy == "camera")]),
        }

    def reset(self, **kwargs):
        self.steps = 0
        return self.observe(super().reset(**kwargs)[0]), {}

    def step(self, action):
        self.steps += 1
        luck = random.SystemRandom().random() * (self.steps == 2 and self.noisy == "reward")
        pose, _, *rest = super().step(action)
        return self.observe(pose), luck, *rest


@pytest.mark.parametrize(
    ("noisy", "where"), [("reward", "step 2, in reward"), ("camera", "in observation['camera']")]
)
def test_hidden_chance_is_never_resumed(make_env, caplog, noisy, where):
    env = make_env(lambda: Lottery(noisy), resume=True)
    for _ in range(4):
        env.reset()
        *_, info = [env.step(0) for _ in range(9)][-1]
        kill(info["pid"])
        assert env.step(0)[3:] == (True, Marked("crash"))
        assert (env.last_fault.resumed, env.last_fault.reproduced) == (False, None)
    assert caplog.text.count("so no more are resumed") == 1
    assert where in caplog.text


def test_resume_key_picks_what_must_match(make_env):
    env = make_env(lambda: Lottery("camera"), resume=True, resume_key=lambda seen, _: seen["pose"])
    env.reset()
    kill(env.step(0)[4]["pid"])
    assert FAULT_KEY not in env.step(0)[4]
    assert env.last_fault.resumed


def test_only_the_crash_that_the_policy_causes_is_punished(make_env):
    env = make_env(Walk, resume=True, penalty=lambda fault: -100 if fault.reproduced else None)
    env.reset()
    kill(env.step(0)[4]["pid"])
    assert FAULT_KEY not in env.step(0)[4]
    assert env.step(13)[1:] == (-100, True, False, Marked("crash"))


def test_bad_data_that_the_policy_causes_is_reproduced_on_a_pool_with_no_spare(make_pool, make_env):
    pool = make_pool(size=1)
    env = make_env(lambda at: Puppet(), pool=pool, resume=True)
    env.reset()
    assert FAULT_KEY in env.step(raising(ConnectionResetError()))[4]
    assert (env.last_fault.reproduced, pool.status().slots[0].generation) == (True, 2)


def test_a_learned_deadline_finds_a_hang_and_learns_an_honest_pause(make_env):
    env = make_env(Walk, step_timeout="auto", max_step_timeout=3600)
    env.reset()
    pid = [env.step(0) for _ in range(100)][-1][4]["pid"]
    assert env.step(7)[4] == Marked("timeout")
    assert "the learned" in env.last_fault.detail
    env.reset()
    until(lambda: not os.path.exists(f"/proc/{pid}"))
    assert not any(FAULT_KEY in env.step(action)[4] for action in (0, 7))
    assert 3 <= env._reporter.status().counts.slowest_step * 3 < 3600


def test_a_reset_that_was_cut_early_is_not_tried_again_on_the_hung_server(make_pool, make_env):
    pool = make_pool(size=1)
    env = make_env(lambda at: Puppet(), pool=pool, step_timeout="auto")
    for _ in range(4):
        env.reset()
    server = f"/proc/{pool.status().slots[0].pid}"
    env.reset(options={"do": lambda env: hang(env) if os.path.exists(server) else None})
    assert "the learned" in env.last_fault.detail


def test_close_ends_an_env_that_is_being_watched(make_env, tmp_path):
    env = make_env(Puppet, step_timeout="auto", max_step_timeout=3600, log_dir=tmp_path)
    play(env, 60)
    assert env.step(hang)[4] == Marked("timeout")
    env.close()
    assert "in hang" in read_incidents(tmp_path)[0].stack


@pytest.mark.parametrize(
    "options",
    [
        {"resume": "yes"},
        {"resume_key": lambda observation: 0},
        {"resume_timeout": 0},
        {"step_timeout": "Auto"},
        {"max_step_timeout": 5},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        ResilientEnv(Walk, **options)


def test_a_digest_sees_values_and_not_how_they_are_stored():
    digester, grid = Digester(None, is_multi_agent=False), np.arange(6.0).reshape(2, 3)

    def difference(first, second):
        return digester.difference(digester.of((first, 0, 0, 0, {})), (second, 0, 0, 0, {}))

    assert difference([grid, float("nan"), "a"], (np.asfortranarray(grid), np.nan, "a")) is None
    assert difference({"a": (1, grid)}, {"a": (1, grid + 1e-15)}) == "observation['a'][1]"
    assert difference({"a": 1}, {"a": 1, "b": None}) == "observation['b']"
