"""Envs of the old Gym API, on the real `gym` package."""

import gymnasium
import numpy as np
import pytest

from envpool_mgr import ConfigError
from tests.support import Marked
from tests.support.envs import segfault

gym = pytest.importorskip("gym")


def spaces_of(module):
    spaces = module.spaces
    parts = [
        ("z", spaces.Box(-1, 1, (2,), np.float64)),
        ("a", spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2), spaces.MultiDiscrete([2])])),
    ]
    return spaces.Dict(parts), spaces.Discrete(29)


def old_env(base, spaces):
    class Old(base):
        metadata = {"render.modes": ["rgb_array"]}  # noqa: RUF012
        observation_space, action_space = spaces_of(spaces)
        weather = "sun"

        def reset(self):
            return {"z": np.random.uniform(size=2), "a": (0, np.zeros(2), np.zeros(1))}

        def step(self, action):
            if action == 4:
                segfault()
            info = {
                "weather": self.weather,
                **({"TimeLimit.truncated": True} if action == 2 else {}),
            }
            return self.reset(), 1.0, action > 0, info

    return Old


@pytest.mark.parametrize(
    ("base", "spaces"),
    [(gym.Env, gym), (gymnasium.Env, gymnasium), (gymnasium.Env, gym), (object, gym)],
    ids=["gym", "half-ported", "old spaces", "no base"],
)
def test_it_has_todays_api_through_the_wrapper(make_env, base, spaces):
    env = make_env(old_env(base, spaces))
    assert (env.observation_space, env.action_space) == spaces_of(gymnasium)
    assert list(env.observation_space) == ["z", "a"]
    assert env.metadata["render_modes"] == ["rgb_array"]
    firsts = [env.reset(seed=seed)[0]["z"][0] for seed in (1, 2, 1)]
    assert firsts[0] == firsts[2] != firsts[1]
    assert [env.step(action)[2:4] for action in (0, 1, 2)] == [(0, 0), (1, 0), (0, 1)]
    env.set_wrapper_attr("weather", "rain")
    assert env.step(4)[4] == Marked("crash")
    env.reset()
    assert env.step(0)[4] == {"weather": "rain"}
    with pytest.raises(ConfigError, match="takes no options"):
        env.reset(options={"town": 1})


def test_a_seed_method_is_used_through_gyms_own_wrappers(make_env):
    class Seeded(old_env(gym.Env, gym)):
        def seed(self, seed):
            self.weather = seed

    env = make_env(lambda: gym.Wrapper(Seeded()), action_space=gym.spaces.Discrete(2))
    env.reset(seed=7)
    assert (env.get_wrapper_attr("weather"), env.action_space.n) == (7, 2)


def test_the_last_gym_with_five_values_works_too(make_env):
    env = make_env(lambda: gym.make("FrozenLake-v1", disable_env_checker=True))
    assert env.observation_space == gymnasium.spaces.Discrete(16)
    assert env.reset(seed=1) == (0, {"prob": 1})
    assert len(env.step(0)) == 5
