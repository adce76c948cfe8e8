"""`async_reset`, `recv` and `send`, standbys, and calls that run ahead, in real processes."""

import os
import sys
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv

from envpool_mgr import FAULT_KEY, ConfigError, ResilientVectorEnv, replacement_number
from envpool_mgr._env.process.infos import batch_plain
from tests.support import ROOT, cli, stub, until
from tests.support.envs import Puppet, hang, raising, segfault


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_each_env_gives_what_it_would_in_lock_step_and_none_starves(mode):
    rows = defaultdict(list)
    with ResilientVectorEnv("CartPole-v1", num_envs=3, autoreset_mode=mode) as envs:
        envs.async_reset(seed=5)
        envs.send([1] * 3, (first := envs.recv())[4]["env_id"])
        for _ in range(1000):
            *batch, info = envs.recv(2)
            for place, index in enumerate(info["env_id"]):
                final = info["final_obs"][place] if "final_obs" in info else None
                rows[index].append((*(part[place] for part in batch), final))
            envs.send(np.ones(2, int), info["env_id"])
            if min(len(rows[index]) for index in range(3)) >= 30:
                break
        assert np.array_equal(first[0][np.argsort(first[4]["env_id"])], envs.reset(seed=5)[0])
        for number in range(30):
            *batch, info = envs.step(np.ones(3, int))
            for index in range(3):
                final = info["final_obs"][index] if "final_obs" in info else None
                expected = (*(part[index] for part in batch), final)
                assert data_equivalence(rows[index][number], expected, exact=True)


def objects(*items):
    return np.array([*items, None], object)[:-1]


def test_an_env_that_hangs_or_recovers_is_just_not_ready():
    with ResilientVectorEnv(Puppet, num_envs=3, step_timeout=3600) as envs:
        envs.async_reset()
        envs.recv()
        envs.send(objects(hang, segfault, 0), [0, 1, 2])
        seen, faults = [], []
        while seen.count(1) < 3:
            *_, info = envs.recv(1)
            seen += list(info["env_id"])
            faults += [(seen[-1], kind) for kind in info.get(FAULT_KEY, ())]
            envs.send([0], info["env_id"])
        assert (set(seen), faults) == ({1, 2}, [(1, "crash")])
        assert seen.count(2) > 3


def test_misuse_is_named_and_changes_nothing():
    with ResilientVectorEnv(Puppet, num_envs=2) as envs:
        with pytest.raises(gym.error.ResetNeeded, match="async_reset"):
            envs.recv(1)
        envs.async_reset()
        [ours] = envs.recv(1)[4]["env_id"]
        for call, words in (
            (lambda: envs.send([0], [1 - ours]), "wait for an action"),
            (lambda: envs.send([0, 0], [ours, ours]), "each once"),
            (lambda: envs.send([0, 0], [ours]), "2 actions"),
            (lambda: envs.send([0], [0.5]), "env_id must be"),
            (lambda: envs.recv(2), "would wait for ever"),
            (lambda: envs.recv(3), "n must be"),
        ):
            with pytest.raises(ConfigError, match=words):
                call()
        with pytest.raises(gym.error.ResetNeeded, match="send and recv"):
            envs.step(np.zeros(2))
        envs.send([0], [ours])
        envs.set_attr("gravity", 1)
        assert sorted(envs.recv(2)[1]) == [0, 1]
        envs.send(objects(raising(KeyError("speed")), 0), [0, 1])
        with pytest.raises(KeyError, match="speed"):
            envs.recv(2)
        with pytest.raises(gym.error.ResetNeeded, match="has raised"):
            envs.recv(1)
        envs.async_reset()
        assert len(envs.recv(2)[0]) == 2


@pytest.mark.slow
def test_the_example_learns(tmp_path):
    output = cli(tmp_path, ROOT / "examples/first_ready.py", program=[sys.executable])
    assert "The start is worth 0.590" in output


def test_without_copy_a_batch_is_written_over():
    with ResilientVectorEnv(Puppet, num_envs=2, copy=False) as envs:
        envs.reset(seed=0)
        first, second = (envs.step(np.zeros(2))[0] for _ in range(2))
    assert first is second
    assert list(second[:, 0]) == [2, 2]


@pytest.mark.parametrize(
    "infos",
    [[{"a": 1, "b": np.float32(2), "c": True}, {"b": 0.5, "a": 2.7, "c": 3}], [{"a": 1.0}] * 2],
)
def test_plain_infos_are_batched_as_gymnasium_does(infos):
    theirs, expected = SyncVectorEnv([Puppet] * 2), {}
    for index, info in enumerate(infos):
        expected = theirs._add_info(expected, info, index)
    assert data_equivalence(batch_plain(infos), expected, exact=True)
    assert batch_plain([infos[0], {}]) is batch_plain([{"a": "text"}] * 2) is None


class Level(Puppet):
    """Its first observation shows its level."""

    level = 0

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        Path(folder, f"env-{replacement_number()}").touch(exist_ok=False)

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        Path(self.folder, f"reset-{info['seed']}").touch()
        return observation + np.array([self.level, 0]), info


def await_standbys(wrapper):
    for standby in wrapper._guard.standbys.places:
        until(lambda done=standby.done: done.is_set)


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_a_standby_takes_over_and_what_is_set_or_carried_is_honoured(make_env, tmp_path, isolation):
    def factory():
        return gym.wrappers.RecordEpisodeStatistics(Level(tmp_path))

    env = make_env(factory, standby=1, isolation=isolation, carry=["level"])
    env.reset(seed=0)
    levels, traded = [], []
    for episode in range(6):
        if episode == 2:
            env.set_wrapper_attr("level", 3)
        stub.finish_episode(env)
        await_standbys(env)
        ahead = set(tmp_path.glob("reset-*"))
        before = env._guard.envs.env
        observation, info = env.reset()
        levels.append(observation[0])
        traded.append(env._guard.envs.env is not before)
        assert tmp_path / f"reset-{info['seed']}" in ahead
    assert (levels, traded) == ([0, 0, 3, 3, 3, 3], [True, True, False, True, True, True])
    assert env.get_wrapper_attr("episode_count") == 6


def test_a_seeded_run_with_standbys_repeats():
    def run(waits):
        with ResilientVectorEnv("CartPole-v1", num_envs=3, standby=2) as envs:
            seen, pids = [envs.reset(seed=0)[0]], set()
            for _ in range(50):
                if waits:
                    await_standbys(envs._group.envs[0])
                seen.append(envs.step(np.ones(3, int))[:4])
                pids |= {env._guard.envs.env.worker.pid for env in envs._group.envs}
        return seen, pids

    (traded, pids), (hasty, _) = run(True), run(False)
    assert len(pids) == 5
    assert data_equivalence(traded, hasty, exact=True)


def test_on_a_pool_a_standby_covers_a_fault_and_gives_way_to_anybody(make_pool, make_env):
    pool = make_pool(size=2)
    env = make_env(stub.Client, pool=pool, standby=2)
    server = int(env.reset()[0][0])
    await_standbys(env)
    with pool.lease(timeout=30):
        assert env.reset()[0][0] == server
        await_standbys(env)
        assert pool.status().waiters == 0
    env.reset()
    until(lambda: (env.reset(), await_standbys(env), pool.status().leases == 2)[2])
    os.kill(server := int(env.reset()[0][0]), 9)
    assert FAULT_KEY in env.step(0)[4]
    assert env.reset()[0][0] != server
    env.close()
    assert pool.status().leases == 0
