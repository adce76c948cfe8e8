"""Without faults the wrapper cannot be told from the bare env."""

import copy
import enum
import os
import threading
import warnings
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from envpool_mgr import ConfigError
from tests.support.envs import SPACES, Echo, Puppet, segfault

ISOLATIONS = pytest.mark.parametrize("isolation", ["process", "none"])
IDS = ["CartPole-v1", "Pendulum-v1", "MountainCarContinuous-v0", "FrozenLake-v1", "Blackjack-v1"]
TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))


def play(env, steps=300):
    env.action_space.seed(1)
    record = [copy.deepcopy(env.reset(seed=2))]
    for _ in range(steps):
        record.append(step := copy.deepcopy(env.step(env.action_space.sample())))
        if step[2] or step[3]:
            record.append(copy.deepcopy(env.reset()))
    return record


def same(first, second):
    """Equal in value, type and dtype, at every depth."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return list(first) == list(second) and same(list(first.values()), list(second.values()))
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(same, first, second))
    return data_equivalence(first, second, exact=True)


@ISOLATIONS
@pytest.mark.parametrize("name", [*IDS, TAXI])
def test_gymnasiums_own_envs_give_the_same_trajectories(make_env, name, isolation):
    env, bare = make_env(name, isolation=isolation), gym.make(name)
    assert (env.observation_space, env.action_space) == (bare.observation_space, bare.action_space)
    assert env.metadata == bare.metadata
    assert same(play(env), play(bare))
    assert env.last_fault is None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check_env(env)


@pytest.mark.parametrize("name", SPACES)
def test_every_kind_of_space_travels_both_ways(make_env, name):
    env = make_env(lambda: Echo(SPACES[name]))
    assert same(play(env, 20), play(Echo(SPACES[name]), 20))


def test_actions_arrive_with_their_type_dtype_and_value(make_env):
    class Gear(enum.IntEnum):
        LOW = 1

    class Reporter(Puppet):
        def step(self, action):
            return self.observe(), 0, False, False, {"got": action}

    env = make_env(Reporter)
    env.reset()
    scalars = [1, True, np.int32(1), np.float32(0.1), 2**70, np.array(3), Gear.LOW, None, "left"]
    arrays = [np.full(3, 1e300), np.full(3, 9, np.float32), np.eye(3)[:, 1], np.zeros((500, 500))]
    mixed = [[0.5, 1], (0.5, 1), {"b": 1, "a": 2}, {"a": 2, "b": 1}, OrderedDict(a=2, b=1)]
    for action in (*scalars, *arrays, *mixed):
        for _ in range(3):  # by the third time its layout has been learned
            assert same(env.step(action)[4]["got"], action)


@ISOLATIONS
def test_the_caller_owns_each_observation(make_env, isolation):
    env = make_env(Puppet, isolation=isolation)
    observations = [env.reset()[0], *(env.step(0)[0] for _ in range(4))]
    assert [observation[0] for observation in observations] == [0, 1, 2, 3, 4]
    assert all(observation.flags.writeable for observation in observations)


def test_values_out_of_bounds_pass_unclipped(make_env):
    env = make_env(Puppet)
    env.reset()
    step = env.step(lambda env: (np.array([-np.inf, np.inf]), np.float32(2), np.True_, False, {}))
    assert same(step, (np.array([-np.inf, np.inf]), np.float32(2), np.True_, False, {}))


@ISOLATIONS
def test_render_and_attributes_reach_the_inner_env(make_env, isolation):
    env = make_env(lambda: gym.wrappers.TimeLimit(Puppet("rgb_array"), 9), isolation=isolation)
    assert (env.render_mode, env.metadata["render_fps"]) == ("rgb_array", 7)
    env.reset()
    env.step(0)
    assert same(env.render(), np.ones((2, 2, 3), np.uint8))
    outer = gym.wrappers.RecordEpisodeStatistics(env)
    assert outer.get_wrapper_attr("_max_episode_steps") == 9
    assert outer.get_wrapper_attr("scale_gravity")(factor=2) == 19.6
    assert outer.get_wrapper_attr("gravity") == 19.6
    assert (env.has_wrapper_attr("gravity"), env.has_wrapper_attr("wind")) == (True, False)
    assert not env.set_wrapper_attr("wind", 1, force=False)
    with pytest.raises(AttributeError, match="wind"):
        env.get_wrapper_attr("wind")


def test_what_was_set_is_set_again_on_a_replacement(make_env):
    env = make_env(Puppet)
    gym.wrappers.RecordEpisodeStatistics(env).set_wrapper_attr("gravity", 1.6)
    env.reset()
    env.step(segfault)
    assert env.get_wrapper_attr("gravity") == 1.6
    env.reset()
    assert env.get_wrapper_attr("gravity") == 1.6


def test_prints_and_warnings_still_show(make_env, capfd):
    def chatter(env):
        print("hello from the env")
        warnings.warn("old map format", DeprecationWarning, stacklevel=1)

    env = make_env(Puppet)
    env.reset()
    with pytest.warns(DeprecationWarning, match="old map format"):
        assert env.step(chatter)[1] == 1
    assert "hello from the env" in capfd.readouterr().out


def test_an_info_that_cannot_travel_is_named_and_the_env_goes_on(make_env):
    env = make_env(Puppet)
    env.reset()
    with pytest.raises(ConfigError, match=r"info\['lock'\] cannot be pickled"):
        env.step(lambda env: (env.observe(), 0, False, False, {"lock": threading.Lock()}))
    assert env.step(0)[0][0] == 2


def looped(env):
    info = {"speed": 3}
    info.update(dict.fromkeys("abcdefgh", info))
    return env.observe(), 0, False, False, info


def test_an_info_that_contains_itself_arrives(make_env):
    env = make_env(Puppet)
    env.reset()
    for _ in range(3):
        info = env.step(looped)[4]
        assert (info["speed"], info["h"] is info) == (3, True)


def test_the_env_and_its_process_last_across_episodes_until_close(make_env, tmp_path):
    class Tidy(Puppet):
        def close(self):
            (tmp_path / "closed").touch(exist_ok=False)

    env = make_env(Tidy)
    [pid] = {env.reset()[1]["pid"] for _ in range(3)}
    assert pid != os.getpid()
    env.close()
    env.close()
    assert (tmp_path / "closed").exists()
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


def test_a_class_that_comes_back_leaves_the_callers_own_alone(make_env):
    class Stats:
        total = 0

    class Counting(Puppet):
        def step(self, action):
            return self.observe(), 0, False, False, {"stats": Stats()}

    env = make_env(Counting)
    env.reset()
    Stats.total = 100
    assert type(env.step(0)[4]["stats"]) is Stats
    assert Stats.total == 100


def test_with_the_spaces_given_the_first_reset_brings_the_render_mode(make_env):
    bare = Puppet()
    spaces = {"observation_space": bare.observation_space, "action_space": bare.action_space}
    env = make_env(lambda: Puppet("rgb_array"), **spaces)
    env.get_wrapper_attr("gravity")
    env.reset()
    assert (env.render_mode, env.metadata["render_fps"]) == ("rgb_array", 7)
