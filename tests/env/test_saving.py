"""`save`, `restore` and `deepcopy`. What goes on from a saved value is compared with bare envs."""

import copy
import itertools
import os
import pickle
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence

from envpool_mgr import (
    FAULT_KEY,
    ConfigError,
    EnvPoolError,
    GrpcEnv,
    GrpcServer,
    ResilientEnv,
    ResilientVectorEnv,
    restore,
    save,
)
from envpool_mgr._env.child.cadence import Cadence
from tests.support.replays import SavingWalk, Walk, troubled

SAMPLE = Path(__file__).parent / "data/saved-v1.pickle"


def guarded(factory=Walk, **options):
    """Most of these tests need no process."""
    return ResilientEnv(factory, **{"resume": True, "isolation": "none"} | options)


def stored(env):
    return pickle.loads(pickle.dumps(save(env)))


def play(env, steps):
    """The observations, rewards and flags, under actions that the env's own space draws."""
    seen = []
    for _ in range(steps):
        seen.append(copy.deepcopy(env.step(env.action_space.sample())[:4]))
        if isinstance(env, gym.Env) and any(seen[-1][2:]):
            seen.append(env.reset()[0])
    return seen


def begin(env, steps):
    env.action_space.seed(0)
    env.reset(seed=0)
    return play(env, steps)


def assert_same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), (ours, theirs)


class Levels(Walk):
    level = 0

    def reset(self, *, seed=None, options=None):
        self.level += 1
        super().reset(seed=seed, options=options)
        self.place = self.place + self.level
        return self.place, {}

    def set_wind(self, wind):
        self.wind = wind


def levels():
    return wrappers.NormalizeObservation(wrappers.TimeLimit(Levels(), 7))


def test_another_wrapper_gets_the_settings_what_is_carried_the_episode_and_the_seeds(make_env):
    first, second = (make_env(levels, resume=True, carry=["level"]) for _ in range(2))
    first.set_wrapper_attr("label", [1])
    begin(first, 9)
    first.get_wrapper_attr("set_wind")(3.0)
    first.get_wrapper_attr("label").append(2)
    *_, (observation, *_) = play(first, 8)
    first.jump(5)
    saved = stored(first)
    for _ in range(2):  # the second time it has gone another way meanwhile
        restored, info = restore(second, saved)
        assert_same(restored, observation)
        assert info["pid"] != os.getpid()
        assert (second.label, second.wind, second.level) == ([1, 2], 3.0, 3)
        later = play(second, 20)
        second.wind, second.label = -1.0, None
    assert_same(later, play(first, 20))


def test_a_restored_episode_resumes_after_a_fault_and_is_saved_again(make_env, tmp_path):
    bare, first = gym.make("Pendulum-v1"), guarded("Pendulum-v1")
    expected = begin(bare, 30)
    begin(first, 10)
    # The first crash meets the replay itself.
    second = make_env(troubled("Pendulum-v1", tmp_path, crashes=[4, 18]), resume=True)
    restore(second, stored(first))
    assert_same(play(second, 10), expected[10:20])
    assert (second.last_fault.resumed, second.last_fault.step) == (True, 13)
    restore(first, stored(second))
    assert_same(play(first, 10), expected[20:])


def test_an_episode_that_a_fault_has_cut_is_saved_as_cut(make_env):
    first, second = make_env(Walk, resume=True), guarded()
    begin(first, 3)
    observation, *_, info = first.step(13)
    assert_same(restore(second, stored(first)), (observation, info))
    with pytest.raises(gym.error.ResetNeeded):
        second.step(0)
    assert_same(second.reset(), first.reset())


def test_before_its_first_reset_an_env_has_only_its_settings():
    first, second = guarded(), guarded()
    first.wind = 2.0
    begin(second, 3)
    assert restore(second, stored(first)) == (None, {})
    assert_same(begin(second, 3), begin(first, 3))


def test_the_seeds_of_standbys_go_on():
    with guarded("CartPole-v1", standby=1) as first:
        begin(first, 60)
        with copy.deepcopy(first) as twin:
            assert_same(play(twin, 60), play(first, 60))
        with pytest.raises(ConfigError, match="standby decides the seeds"):
            restore(guarded("CartPole-v1"), save(first))


class Unseeded(Walk):
    def step(self, action):
        self.place = self.place + np.random.default_rng().normal()
        return super().step(action)


def test_an_env_that_does_not_replay_raises_and_takes_no_step():
    first, second = guarded(Unseeded), guarded(Unseeded)
    first.wind, second.wind = 1.0, 2.0
    begin(first, 3), begin(second, 3)
    with pytest.raises(EnvPoolError, match="differs at step 1, in observation"):
        restore(second, save(first))
    with pytest.raises(gym.error.ResetNeeded):
        second.step(0)
    assert second.wind == 2.0
    with pytest.raises(EnvPoolError, match="differs at step 1"):
        copy.deepcopy(first)


def test_what_is_not_carried_is_named_when_it_is_saved_and_when_it_is_missed(caplog):
    begin(first := guarded(levels), 25)
    saved, _ = save(first), save(first)
    assert caplog.text.count('pass carry=["level"]') == 1
    with pytest.raises(EnvPoolError, match=r'its reset.* pass carry=\["level"\]'):
        restore(guarded(levels), saved)


@pytest.mark.parametrize("use", [save, copy.deepcopy, lambda env: restore(env, save(guarded()))])
def test_without_resume_it_says_so(use):
    with pytest.raises(ConfigError, match="resume=True"):
        use(guarded(resume=False))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: pickle.dumps(saved), "what save.. gave; got a bytes"),
        (lambda saved: saved | {"envpool_mgr_format": 2}, "newer release"),
        (lambda saved: saved | {"envs": [saved["envs"][0][:50]]}, "cannot be read"),
        (lambda saved: save(guarded("CartPole-v1")), "has the observation_space Box"),
        (lambda saved: save(wrappers.TimeLimit(guarded(), 5)), "is TimeLimit around ResilientEnv"),
        (lambda saved: save(Walk()), "A Walk cannot be saved"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_and_the_episode_goes_on(spoil, message):
    env, bare = guarded(), Walk()
    expected = begin(bare, 6)
    begin(env, 3)
    with pytest.raises(ConfigError, match=message):
        restore(env, spoil(save(env)))
    assert_same(play(env, 3), expected[3:])


class Signalled(Walk):
    def step(self, action):
        signal.raise_signal(signal.SIGUSR1)
        return super().step(action)


def test_a_signals_handler_cannot_save_half_a_step():
    (env := guarded(Signalled)).reset(seed=0)
    before = signal.signal(signal.SIGUSR1, lambda *_: save(env))
    try:
        with pytest.raises(EnvPoolError, match="middle of a call"):
            env.step(0)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_an_episode_in_which_a_step_has_raised_is_not_saved():
    begin(env := guarded(), 2)
    with pytest.raises(TypeError):
        env.step(None)
    with pytest.raises(EnvPoolError, match="a call in it has raised"):
        save(env)


def test_a_copy_has_an_instance_of_its_own_as_a_bare_envs_has(make_pool, make_env):
    pool = make_pool(GrpcServer("Pendulum-v1"), size=2)

    def branches(env):
        env = wrappers.FrameStackObservation(env, 3)
        begin(env, 5)
        with copy.deepcopy(env) as twin:
            twin.step(np.ones(1, np.float32))
            return [step[0] for step in play(twin, 5) + play(env, 5)]

    env = make_env(GrpcEnv, pool=pool, resume=True)
    assert_same(branches(env), branches(gym.make("Pendulum-v1")))
    with ResilientVectorEnv(GrpcEnv, num_envs=2, pool=pool, resume=True) as envs:
        env.close()
        envs.reset()
        with pytest.raises(ConfigError, match="room for 2 envs, not 4"):
            copy.deepcopy(envs)


def test_a_copy_of_unwrapped_is_unwrapped():
    begin(env := guarded(lambda: wrappers.OrderEnforcing(Walk())), 3)
    core, twin = copy.deepcopy([env.unwrapped, env])
    assert twin.unwrapped is core is not env.unwrapped
    del twin
    assert_same(core.step(0), env.step(0))


class Counting(gym.Wrapper):
    """It holds what its script holds too, and a file."""

    def __init__(self, env):
        super().__init__(env)
        self.rewards, self.file = [], open(os.devnull, "w")  # noqa: SIM115

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.rewards.append(reward)
        self.file.write("step\n")
        return observation, reward + len(self.rewards) + self.unwrapped.g, *rest

    def close(self):
        self.file.close()


class Doubling(gym.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        observation *= 2
        return observation, *rest


class Noisy(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + self.np_random.normal()


class Shortcut(gym.Wrapper):
    """It reaches the env by other names than `env`."""

    def __init__(self, env):
        super().__init__(env)
        self.core, self.inner = env.unwrapped, env

    def step(self, action):
        observation, *rest = self.inner.step(action)
        return observation * self.core.g, *rest


class Bound(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.advance = env.step

    def step(self, action):
        return self.advance(action)


KNOWN = {
    "shortcut": Shortcut,
    "stack of unknown": lambda env: wrappers.FrameStackObservation(Noisy(env), 2),
    "function": lambda env: wrappers.TransformObservation(
        env, lambda observation: observation * env.unwrapped.g, None
    ),
    "limit": lambda env: wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(env, 9)),
    "stack": lambda env: wrappers.FlattenObservation(wrappers.FrameStackObservation(env, 2)),
    "normal": lambda env: wrappers.NormalizeReward(wrappers.NormalizeObservation(env)),
    "time": lambda env: wrappers.TimeAwareObservation(wrappers.TimeLimit(env, 20)),
    "actions": lambda env: wrappers.StickyAction(wrappers.RescaleAction(env, -1, 1), 0.5),
    "own": lambda env: Doubling(Counting(env)),
}
UNKNOWN = {"delay": lambda env: wrappers.DelayObservation(env, 2), "noise": Noisy, "bound": Bound}


@pytest.mark.parametrize("name", KNOWN | UNKNOWN)
def test_the_users_wrappers_go_on_as_around_a_bare_env(name):
    wrap = (KNOWN | UNKNOWN)[name]
    with (
        wrap(gym.make("Pendulum-v1")) as bare,
        wrap(guarded("Pendulum-v1")) as first,
        wrap(guarded("Pendulum-v1")) as second,
    ):
        expected = begin(bare, 9)[:9]
        begin(first, 5)
        observation, _ = restore(second, stored(first))
        assert_same(observation, expected[4][0] if name in KNOWN else None)
        later = play(second, 20)
        assert_same(later[:4], expected[5:])
        assert_same(later, play(first, 20))


def test_a_gymnasium_vector_env_gives_its_last_observations_whatever_has_made_them():
    first, second = (
        gym.vector.SyncVectorEnv([lambda: Noisy(guarded("Pendulum-v1"))]) for _ in "12"
    )
    last = begin(first, 3)[-1][0]
    assert_same(restore(second, stored(first))[0], last)


def test_a_wrapper_keeps_its_file_and_the_objects_that_the_script_holds():
    with Counting(guarded("Pendulum-v1")) as first, Counting(guarded("Pendulum-v1")) as second:
        begin(first, 3)
        held = second.rewards, second.file, second.action_space
        restore(second, stored(first))
        now = second.rewards, second.file, second.action_space
        assert list(map(id, held)) == list(map(id, now))
        assert second.rewards == first.rewards
        locked = SimpleNamespace(level=3, lock=threading.Lock())
        for first.tasks in ((number for number in itertools.count()), locked):
            with pytest.raises(ConfigError, match=r"Counting\.tasks cannot be pickled"):
                save(first)


class Curriculum:
    def __init__(self):
        self.resets = 0


class Tasks(gym.Wrapper):
    TASKS = ({"start": 1.0}, {"start": 2.0})

    def __init__(self, env, curriculum):
        super().__init__(env)
        self.curriculum, self.task = curriculum, self.TASKS[0]

    def reset(self, *, seed=None, options=None):
        self.curriculum.resets += 1
        self.task = self.TASKS[self.curriculum.resets % 2]
        return self.env.reset(seed=seed, options=self.task)


def test_what_a_wrapper_was_given_is_filled_and_what_it_has_picked_is_not_written_over():
    begin(first := Tasks(guarded(), Curriculum()), 2)
    restore(second := Tasks(guarded(), curriculum := Curriculum()), stored(first))
    assert (curriculum.resets, second.task) == (1, {"start": 2.0})
    assert Tasks.TASKS[0] == {"start": 1.0}


def vector(mode, **options):
    envs = ResilientVectorEnv(
        "CartPole-v1", num_envs=3, autoreset_mode=mode, resume=True, isolation="none", **options
    )
    return wrappers.vector.NormalizeObservation(envs) if mode == "NextStep" else envs


def sync_vector():
    return gym.vector.SyncVectorEnv([lambda: wrappers.TimeLimit(guarded(), 4)] * 2)


@pytest.mark.parametrize(
    "make", [lambda: vector("NextStep"), lambda: vector("SameStep", copy=False), sync_vector]
)
def test_a_vector_env_goes_on_from_a_step_that_has_ended_an_episode(make):
    first, second = make(), make()
    *_, last = begin(first, 1)
    while not (last[2] | last[3]).any():
        [last] = play(first, 1)
    observations, _ = restore(second, stored(first))
    assert_same(observations, last[0])
    twin = copy.deepcopy(first)
    expected = play(first, 50)
    assert_same(play(second, 50), expected)
    assert_same(play(twin, 50), expected)
    for envs in (first, second, twin):
        envs.close()


def test_a_vector_env_is_saved_just_after_a_fault_and_not_while_it_runs_ahead():
    with (
        ResilientVectorEnv(Walk, num_envs=2, resume=True) as first,
        ResilientVectorEnv(Walk, num_envs=2, resume=True, isolation="none") as second,
    ):
        begin(first, 2)
        observations, *_, infos = first.step(np.array([13, 0]))
        assert infos[f"_{FAULT_KEY}"].tolist() == [True, False]
        assert_same(restore(second, stored(first))[0], observations)
        assert_same(play(second, 3), play(first, 3))
        second.async_reset()
        with pytest.raises(ConfigError, match="after async_reset"):
            save(second)


def test_if_one_env_of_a_vector_differs_none_goes_on():
    factories = [Walk, Unseeded]
    with ResilientVectorEnv(factories, resume=True, isolation="none") as envs:
        begin(envs, 2)
        with pytest.raises(EnvPoolError, match="differs"):
            restore(envs, save(envs))
        with pytest.raises(gym.error.ResetNeeded):
            envs.envs[0].step(0)


class Town(Levels, SavingWalk):
    pass


def town():
    return wrappers.NormalizeReward(wrappers.TimeLimit(Town(), 8))


def sample_env():
    return wrappers.TimeLimit(guarded(town, carry=["level"]), 6)


def sample_run(monkeypatch):
    """It leaves every kind of thing that is stored. `SAMPLE` is a pickle of its `save`."""
    monkeypatch.setattr(Cadence, "is_due", lambda self: True)
    env = sample_env()
    env.env.label = [1]
    begin(env, 8)
    env.env.label.append(2)
    env.get_wrapper_attr("set_wind")(3.0)
    play(env, 2)
    env.np_random.normal()
    env.get_wrapper_attr("jump")(5)
    return env


def test_the_first_format_still_opens(monkeypatch):
    restore(env := sample_env(), pickle.loads(SAMPLE.read_bytes()))
    assert env.env.label == [1, 2]
    assert_same(play(env, 20), play(sample_run(monkeypatch), 20))


def test_a_saved_value_names_no_class_of_ours(monkeypatch):
    data = pickle.dumps(save(sample_run(monkeypatch)))
    assert data.count(b"envpool_mgr") == data.count(b"envpool_mgr_format") == 1
