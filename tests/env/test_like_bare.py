"""Around `step` and `reset`, a script finds the wrapper as it finds the bare env."""

import atexit
import logging
import os
import random
import tempfile
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, StickyAction

from envpool_mgr import FAULT_KEY, ConfigError, ResilientEnv, ResilientVectorEnv
from tests.support import kill, output_of, stub
from tests.support.envs import Puppet, once, segfault


def test_a_class_is_asked_for_its_spaces(make_env):
    class Base(Puppet):
        observation_space = action_space = gym.spaces.Discrete(7)

    env = make_env(Base)
    assert (env.action_space, env.observation_space) == (
        Base().action_space,
        Base().observation_space,
    )


class Engine:
    def __init__(self):
        self.lock, self.gear = threading.Lock(), 1

    def shift(self):
        self.gear += 1
        return self.gear


class Car(Puppet):
    def __init__(self):
        super().__init__()
        self.config, self.engine = {"level": 0, "map": {"size": 1}}, Engine()

    def step(self, action):
        *step, info = super().step(action)
        return *step, info | {"is": repr((self.config, self.gravity, self.engine.gear))}


def wrapped_car():
    env = gym.wrappers.FlattenObservation(gym.wrappers.TimeLimit(Car(), 9))
    env.gravity = "the wrapper's"
    return env


def test_unwrapped_and_edits_of_copies_reach_the_env_and_its_replacements(make_env):
    def script(env, trouble):
        env.reset()
        env.unwrapped.gravity = 1
        seen = [env.unwrapped.scale_gravity(3), getattr(env.unwrapped, "dt", None)]
        env.get_wrapper_attr("config")["level"] = 3
        held = env.unwrapped.config
        seen += [env.unwrapped.engine.shift(), env.step(0)[4]["is"], env.gravity]
        held["map"]["size"] = 5
        seen.append(env.step(0)[4]["is"])
        env.step(trouble)
        env.reset()
        return [*seen, env.step(0)[4]["is"], env.unwrapped.gravity]

    env = make_env(wrapped_car)
    assert script(env, segfault) == script(wrapped_car(), 0)
    with pytest.raises(ConfigError, match="would pass by FlattenObservation, TimeLimit"):
        env.unwrapped.step(0)


def test_an_edit_of_a_stale_copy_raises_or_is_as_void_as_on_the_bare_env(make_env):
    env = make_env("CartPole-v1")
    assert env.spec.max_episode_steps == env._max_episode_steps == 500
    env.reset(seed=0)
    state = env.unwrapped.state
    env.step(0)
    state[:] = 1
    assert not env.step(0)[2]
    env = make_env(Puppet)
    env.reset()
    buffer = env.buffer
    env.step(0)
    buffer[:] = -1
    with pytest.raises(ConfigError, match="so has the env since you read it"):
        env.step(0)


def test_a_wrapper_outside_draws_from_the_envs_own_generator(make_env):
    def script(env):
        env = StickyAction(env, 0.5)
        seen = [env.reset(seed=0)[0]]
        for number in range(40):
            seen.append((step := env.step(number % 2))[0])
            seen += [env.reset()[0]] if step[2] else []
        return np.array(seen).tolist()

    assert script(make_env("CartPole-v1")) == script(gym.make("CartPole-v1"))


def test_the_invented_step_has_the_keys_of_a_real_one_and_a_mask_is_always_answered(make_env):
    env = make_env(lambda: RecordEpisodeStatistics(Car()))
    env.reset()
    keys = {*env.step(0)[4], FAULT_KEY}
    assert "episode" in stub.finish_episode(env)[4]
    kill(env.reset()[1]["pid"])
    assert env.scale_gravity(1) == 9.8
    assert set(env.step(0)[4]) == keys | {"pid", "seed"}


def test_statistics_outside_leave_a_cut_episode_out(make_env):
    env = RecordEpisodeStatistics(make_env(Puppet))
    for _ in range(2):
        env.reset()
        stub.finish_episode(env)
        env.reset()
        assert "episode" not in env.step(segfault)[4]
    assert (list(env.return_queue), env.episode_count) == ([5, 5], 2)
    with ResilientVectorEnv(Puppet, num_envs=2) as guarded:
        envs = gym.wrappers.vector.RecordEpisodeStatistics(guarded)
        envs.reset()
        *_, info = [envs.step(np.array([action, 0])) for action in (0, 0, 0, 0, segfault)][-1]
    assert (list(envs.return_queue), list(info["_episode"])) == ([5], [False, True])


def test_the_scripts_logging_and_numpy_errors_hold_in_the_env(make_env, caplog):
    def chatter(env):
        logging.getLogger("sim").info("loaded %s", "a map")
        logging.getLogger("sim").debug("too quiet")

    env = make_env(Puppet)
    caplog.set_level(logging.INFO)
    with np.errstate(divide="raise"):
        env.reset()
    for _ in range(2):
        env.step(chatter)
        with pytest.raises(FloatingPointError):
            env.step(lambda env: np.ones(1) / 0)
        env.step(segfault)
        env.reset()
    assert [r.getMessage() for r in caplog.records if r.name == "sim"] == ["loaded a map"] * 2


class Untidy(Puppet):
    def __init__(self, folder):
        super().__init__()
        self.file, self.me = open(Path(folder, "file"), "w"), self  # noqa: SIM115
        self.file.write("a line")
        self.scratch, self.folder = tempfile.TemporaryDirectory(dir=folder), folder
        atexit.register(Path(folder, "hook").touch)

    def __del__(self):
        Path(self.folder, "destructor").touch()


@pytest.mark.parametrize("ending", ["env.close()", "pass"])
def test_files_hooks_and_destructors_are_seen_to_at_close_or_at_exit(tmp_path, ending):
    source = f"""
        from envpool_mgr import ResilientEnv
        from tests.env.test_like_bare import Untidy
        env = ResilientEnv(lambda: Untidy("out"))
        {ending}
    """
    (tmp_path / "out").mkdir()
    output_of(tmp_path, source, cwd=tmp_path)
    found = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert found == {"file": "a line", "hook": "", "destructor": ""}


class Drawing(Puppet):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"plain": random.random(), "numpy": np.random.random()}


def test_global_generators_follow_the_scripts_and_differ_between_envs():
    def run(seed):
        with ResilientVectorEnv(Drawing, num_envs=2, warm_spares=0) as envs:
            random.seed(seed), np.random.seed(seed)
            info = envs.reset()[1]
        assert random.random() == random.Random(seed).random()
        return [*info["plain"], *info["numpy"]]

    first = run(0)
    assert first == run(0)
    assert len({*first, *run(1)}) == 8


def test_envs_that_take_the_next_free_folder_get_them_in_order(tmp_path):
    def factory():
        number = len(os.listdir(tmp_path / "runs"))
        time.sleep(0.1)  # in which another would pick the same
        (tmp_path / "runs" / str(number)).mkdir()
        return Puppet(str(number))

    (tmp_path / "runs").mkdir()
    with ResilientVectorEnv(factory, num_envs=4) as envs:
        assert envs.get_attr("render_mode") == ("0", "1", "2", "3")


def test_a_reset_is_checked_too_but_not_by_its_reward(tmp_path):
    blank = once(tmp_path / "done", lambda env: (np.zeros(2), {}))
    with ResilientEnv(Puppet, check=lambda seen, reward, _: reward > 0 and seen.any()) as env:
        assert env.reset(options={"do": blank})[0].any()
        assert (env.last_fault.kind, env.last_fault.operation) == ("bad_data", "reset")
