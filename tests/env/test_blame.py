"""Bad data that is the env's, the policy's, or the caller's."""

import gymnasium as gym
import numpy as np
import pytest

from envpool_mgr import ConfigError
from tests.support import Marked
from tests.support.envs import Puppet, once, raising


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_a_step_that_fails_the_users_check_is_bad_data(make_env, isolation):
    def check(observation, reward, info):
        return (np.asarray(observation) < 100) & (info["frame"] == observation[0]) & (reward == 1)

    env = make_env(Puppet, check=check, isolation=isolation)
    for spoil in (
        lambda env: ([2, 1e30], 1.0, False, False, {"frame": 2}),
        lambda env: (env.observe(), 1.0, True, False, {"frame": 1}),
    ):
        env.reset()
        assert env.step(0)[4] == {"frame": 1}
        assert env.step(spoil)[2:] == (False, True, Marked("bad_data"))
    env.reset()
    with pytest.raises(KeyError, match="frame"):
        env.step(lambda env: (env.observe(), 1.0, False, False, {}))
    with pytest.raises(ConfigError, match="check must be a function of the observation"):
        make_env(Puppet, check=lambda observation: True)


@pytest.mark.filterwarnings("ignore")
def test_bad_data_after_an_action_that_is_not_finite_raises(make_env):
    env = make_env("Pendulum-v1")
    env.reset()
    assert env.step(np.array([np.inf], np.float32))[4] == {}  # which it clips
    env.reset()
    with pytest.raises(ValueError, match=r"action array\(\[nan\].* is not finite.*holds NaN"):
        env.step(np.array([np.nan], np.float32))
    env.reset()
    assert (env.step(np.zeros(1, np.float32))[4], env.last_fault) == ({}, None)


def grow(env):
    return np.zeros(3), {}


def grow_with_its_space(env):
    env.observation_space = gym.spaces.Box(0, 1, (3,))
    return grow(env)


@pytest.mark.parametrize("change", [grow, grow_with_its_space])
def test_options_that_change_the_shape_are_an_error_and_cost_no_env(make_env, change):
    env = make_env(Puppet, warm_spares=0)
    pid = env.reset()[1]["pid"]
    with pytest.raises(ConfigError, match=r"spaces changed.*\(3,\)"):
        env.reset(options={"do": change})
    assert env.reset()[1]["pid"] == pid


def test_one_wrong_shape_in_a_reset_with_options_is_only_a_fault(make_env, tmp_path):
    env = make_env(Puppet, isolation="none")
    env.reset()
    assert env.reset(options={"do": once(tmp_path / "grown", grow)})[0].shape == (2,)
    assert env.last_fault.kind == "bad_data"


def test_a_batch_of_envs_is_refused_at_construction(make_env):
    with pytest.raises(ConfigError, match=r"is a batch of them.*ResilientVectorEnv"):
        make_env(lambda: gym.make_vec("CartPole-v1", 2))


@pytest.mark.parametrize("is_in_charge", [False, True])
def test_the_first_warning_says_what_to_do_unless_somebody_does_it(make_env, caplog, is_in_charge):
    env = make_env(Puppet, isolation="none")
    env.take_charge_of_faults(is_in_charge)
    for _ in range(2):
        env.reset()
        env.step(raising(ConnectionResetError()))
    assert ["is invented" in message for message in caplog.messages] == [not is_in_charge, False]
