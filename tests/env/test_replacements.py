"""What a replacement takes over from the last env, and what it must not destroy."""

import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

from envpool_mgr import FAULT_KEY, ConfigError, replacement_number
from tests.support import stub
from tests.support.envs import Puppet, raising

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
    def __init__(self, env, path):
        super().__init__(env)
        self.file = open(path, "w", buffering=1)  # noqa: SIM115

    def reset(self, **kwargs):
        self.file.write("an episode\n")
        return super().reset(**kwargs)


@pytest.mark.parametrize("is_numbered", [False, True])
def test_overwriting_gets_one_warning_and_numbered_files_none(
    make_pool, make_env, tmp_path, caplog, is_numbered
):
    (tmp_path / "0.diary").write_text("from last week\n")

    def factory(endpoint):
        number = replacement_number() * is_numbered
        return Diary(stub.Steerable(endpoint), tmp_path / f"{number}.diary")

    env = make_env(factory, pool=make_pool(size=2))
    for _ in range(3):
        env.reset()
        env.step(LOST)
    warnings = [message for message in caplog.messages if "overwritten" in message]
    if is_numbered:
        diaries = [(tmp_path / f"{number}.diary").read_text() for number in range(3)]
        assert (diaries, warnings) == (["an episode\n"] * 3, [])
    else:
        [warning] = warnings
        assert "0.diary" in warning
        assert "replacement_number()" in warning
    assert replacement_number() == 0
