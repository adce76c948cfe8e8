"""What a replacement takes over from the last env, and what it must not destroy."""

import os
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

from envpool_mgr import FAULT_KEY, ConfigError, replacement_number
from tests.support import stub
from tests.support.envs import Puppet, raising, segfault

ISOLATIONS = pytest.mark.parametrize("isolation", ["process", "none"])
LOST = raising(ConnectionResetError())


def normalised():
    return RecordEpisodeStatistics(NormalizeReward(NormalizeObservation(Puppet())))


def play(env, seed):
    steps = [env.reset(seed=seed)[:1], *(env.step(0)[:2] for _ in range(5))]
    return [np.hstack(step).tolist() for step in steps]


@ISOLATIONS
@pytest.mark.parametrize("cause", ["recycling", "closing"])
def test_the_wrappers_statistics_go_on_exactly(make_env, isolation, cause):
    options = {"recycle_episodes": 3} if cause == "recycling" else {}
    env, bare = make_env(normalised, isolation=isolation, **options), normalised()
    for seed in range(5):
        if seed == 3 and not options:
            env.close()
        assert play(env, seed) == play(bare, seed)
    assert env.get_wrapper_attr("episode_count") == 5


@pytest.mark.parametrize(
    "trouble", [LOST, lambda env: (np.full(2, np.nan), 1.0, False, False, {})], ids=["lost", "NaN"]
)
def test_after_a_fault_they_are_as_the_cut_episode_found_them(make_env, trouble):
    env, bare = make_env(normalised), normalised()
    assert play(env, 0) == play(bare, 0)
    env.reset(seed=1), bare.reset(seed=1)
    env.step(0)
    assert FAULT_KEY in env.step(trouble)[4]
    assert play(env, 2) == play(bare, 2)


class School(Puppet):
    def __init__(self):
        super().__init__()
        self.curriculum = {"level": 0}

    def step(self, action):
        step = super().step(action)
        self.curriculum["level"] += 1
        return step

    def skip(self, levels):
        self.curriculum["level"] += levels


@ISOLATIONS
def test_a_named_attribute_is_carried_with_whatever_changed_it_last(make_env, isolation):
    env = make_env(School, carry=["curriculum"], isolation=isolation, recycle_episodes=1)

    def level_on_replacement():
        env.reset()
        return env.get_wrapper_attr("curriculum")["level"]

    env.reset()
    env.step(0)
    assert level_on_replacement() == 1  # the caller ended that episode
    env.get_wrapper_attr("skip")(10)
    env.step(LOST)
    assert level_on_replacement() == 11
    env.step(LOST)
    env.set_wrapper_attr("curriculum", {"level": 50})
    assert level_on_replacement() == 50
    stub.finish_episode(env)
    assert level_on_replacement() == 55


def test_what_cannot_be_carried_is_refused_by_name(make_env):
    with pytest.raises(ConfigError, match="carry must be a list of attribute names"):
        make_env(School, carry="curriculum")
    with pytest.raises(ConfigError, match="'syllabus', but the env has no such"):
        make_env(School, carry=["syllabus"], isolation="none").reset()
    env = make_env(School, carry=["curriculum"], isolation="none")
    with pytest.raises(ConfigError, match=r"\['curriculum'\], which must be picklable"):
        env.reset(options={"do": lambda env: env.curriculum.update(lock=threading.Lock())})


class Diary(gym.Wrapper):
    """It never flushes. Its first line is the same for every env, or else it has the env's pid."""

    def __init__(self, env, path, has_pid):
        super().__init__(env)
        self.file = open(path, "w")  # noqa: SIM115
        print("reward", os.getpid() * has_pid, file=self.file)

    def reset(self, **kwargs):
        Path(self.file.name).with_name("latest").write_text("a file that is written anew")
        return super().reset(**kwargs)

    def step(self, action):
        if (step := super().step(action))[2]:
            print("an episode", file=self.file)
        return step


@pytest.mark.parametrize("has_pid", [False, True])
def test_no_line_of_a_finished_episode_is_lost(make_env, tmp_path, has_pid):
    (tmp_path / "diary").write_text("an episode from last week\n")
    os.utime(tmp_path / "diary", (0, 0))
    env = make_env(lambda: Diary(Puppet(), tmp_path / "diary", has_pid))
    for _ in range(3):
        env.reset()
        stub.finish_episode(env)
        env.reset()
        env.step(segfault)
    texts = {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()}
    assert texts.pop("latest")
    if has_pid:
        lines = {name: text.splitlines()[1:] for name, text in texts.items()}
        assert lines == {f"{n}diary": ["an episode"] for n in ("", "earlier-1.", "earlier-2.")}
    else:
        assert texts == {"diary": "reward 0\n" + "an episode\n" * 3}


def test_each_env_knows_its_number(make_env):
    env, numbers = make_env(lambda: Puppet(str(replacement_number()))), []
    for _ in range(3):
        env.reset()
        numbers.append(env.get_wrapper_attr("unwrapped.render_mode"))
        env.step(LOST)
    assert (numbers, replacement_number()) == (["0", "1", "2"], 0)
