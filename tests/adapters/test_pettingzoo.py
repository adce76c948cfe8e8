"""The real PettingZoo, on real server processes."""

import contextlib

import numpy as np
import pytest

pytest.importorskip("pettingzoo")

from gymnasium.utils.env_checker import data_equivalence
from pettingzoo.test import parallel_api_test

from envpool_mgr import ConfigError
from envpool_mgr.testing import FaultInjector
from envpool_mgr_adapters.pettingzoo import ResilientParallelEnv
from tests.support import Marked
from tests.support.agents import Trio


def test_a_fault_truncates_every_agent_that_is_left(make_pool):
    pool = make_pool(size=2)
    env = ResilientParallelEnv(lambda at: Trio(at, rate=0), pool=pool, tick="frame")
    with contextlib.closing(env):
        parallel_api_test(env, num_cycles=20)
        env.reset(seed=0)
        for _ in range(4):
            before = env.step(dict.fromkeys(env.agents, 0))[0]
        FaultInjector(pool).kill()
        observations, rewards, terminated, truncated, infos = env.step({"a": 0, "b": 0})
        assert np.array_equal(observations["b"], before["b"])
        assert (rewards, terminated) == ({"a": 0, "b": 0}, {"a": False, "b": False})
        assert (truncated, env.agents) == ({"a": True, "b": True}, [])
        assert infos["a"] == infos["b"] == Marked("crash")
        assert list(env.reset()[0]) == env.agents == ["a", "b", "brief"]


def test_the_single_agent_wrapper_says_what_to_use(make_pool, make_env):
    with pytest.raises(ConfigError, match="ResilientParallelEnv"):
        make_env(Trio, pool=make_pool())


def test_with_resume_all_agents_go_on(make_pool):
    pool, seen = make_pool(size=2), []
    env = ResilientParallelEnv(lambda at: Trio(at, rate=0), pool=pool, resume=True)
    with contextlib.closing(env):
        for kill_at in (None, 5):
            env.reset(seed=0)
            for number in range(8):
                if number == kill_at:
                    FaultInjector(pool).kill()
                step = env.step(dict.fromkeys(env.agents, 0))
            seen.append(step)
        assert env.last_fault.resumed
    assert data_equivalence(*seen, exact=True)
