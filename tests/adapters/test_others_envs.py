"""Envs from PyPI, unchanged and with default options."""

import copy

import pytest
from gymnasium.utils.env_checker import data_equivalence

from tests.support import Marked, freeze, kill
from tests.support.others import ENVS, needs, simulator_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400), pytest.mark.filterwarnings("ignore")]


def play(env, steps=60, before_step=lambda number: None):
    actions = copy.deepcopy(env.action_space)  # sumo-rl makes a new one at each reset
    actions.seed(1)
    seen = [env.reset(seed=1)]
    for number in range(steps):
        before_step(number)
        seen.append(step := env.step(actions.sample()))
        if step[2] or step[3]:
            seen.append(env.reset())
    return seen


@pytest.mark.parametrize("name", ENVS)
def test_it_equals_the_bare_env_and_each_cut_is_marked(make_env, tmp_path, monkeypatch, name):
    needs(name)
    monkeypatch.chdir(tmp_path)
    env = make_env(ENVS[name])
    with ENVS[name]() as bare:
        expected = play(bare)
    assert data_equivalence(play(env), expected, exact=True)
    assert env.last_fault is None
    for _ in range(2):
        env.reset()
        kill((simulator_of(name) or env._guard.envs.env.worker).pid)
        assert env.step(env.action_space.sample())[2:] == (False, True, Marked("crash"))
        assert env.last_fault.exit_code == -9
    assert data_equivalence(play(env), expected, exact=True)


@pytest.mark.parametrize(("name", "steps"), [("mujoco", 90), ("ale_py", 500), ("sumo_rl", 50)])
def test_with_resume_kills_change_nothing(make_env, tmp_path, monkeypatch, name, steps):
    needs(name)
    monkeypatch.chdir(tmp_path)
    env, episodes = make_env(ENVS[name], resume=True), []

    def strike(number):
        if number in (5, steps - 5):
            kill((simulator_of(name) or env._guard.envs.env.worker).pid)
            episodes.append(env._guard.episodes.number)

    calm, first = play(env, steps), env._guard.episodes.number + 1
    assert data_equivalence(play(env, steps, strike), calm, exact=True)
    assert first == episodes[0] < episodes[1]
    assert env._reporter.status().counts.resumes["resumed"] == 2


class Striker:
    """Kills the SUMO that is running, and freezes the next one."""

    def __init__(self):
        self.left = [freeze, kill]

    def __call__(self):
        if self.left:
            self.left.pop()(simulator_of("sumo_rl").pid)


def test_sumo_rl_trains_under_stable_baselines3():
    needs("sumo_rl")
    from stable_baselines3 import PPO

    from envpool_mgr_adapters.sb3 import FaultCallback, ResilientVecEnv, VecMonitor

    strike, callback = Striker(), FaultCallback()
    envs = VecMonitor(ResilientVecEnv(ENVS["sumo_rl"], num_envs=1))
    try:
        model = PPO("MlpPolicy", envs, n_steps=32, batch_size=32, n_epochs=1)
        for _ in range(3):
            model.learn(32, callback=callback, reset_num_timesteps=False)
            strike()
    finally:
        envs.close()
    assert (callback.faults, model.num_timesteps) == (2, 96)
    assert {episode["l"] for episode in model.ep_info_buffer} == {20}


@pytest.mark.long
def test_sumo_rl_trains_under_rllib(build, caplog):
    needs("sumo_rl")
    from envpool_mgr_adapters.rllib import configure
    from tests.support.training import small

    strike = Striker()
    algorithm = build(configure(small(train_batch_size_per_learner=50), ENVS["sumo_rl"]))
    kinds = []
    for _ in range(3):
        sampled = algorithm.train()["env_runners"]
        kinds += [kind for kind, n in sampled["envpool"]["faults_by_kind"].items() if n]
        assert sampled["envpool"]["episode_len_mean"] == 20
        strike()
    assert kinds == ["crash", "timeout"]
    assert "Fault in" in caplog.text
    assert "is invented" not in caplog.text
