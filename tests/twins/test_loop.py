"""Scripts with one env and a loop of their own."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from tests.support import others
from tests.twins.harness import twins
from tests.twins.loops import evaluate, is_whole, steps_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def costly(*values):
    return pytest.param(*values, marks=[pytest.mark.long, pytest.mark.timeout(400)])


@pytest.mark.parametrize(
    ("package", "name"),
    [
        ("gymnasium", "Blackjack-v1"),
        costly("minigrid", "minigrid:MiniGrid-DoorKey-5x5-v0"),
        costly("gymnasium", "Acrobot-v1"),
        costly("gymnasium", "MountainCarContinuous-v0"),
        costly("highway_env", "highway_env:highway-fast-v0"),
        costly("highway_env", "highway_env:parking-v0"),
        costly("mujoco", "Hopper-v5"),
        costly("ale_py", "ale_py:ALE/Breakout-v5"),
        costly("vizdoom", "vizdoom.gymnasium_wrapper:VizdoomBasic-v1"),
        costly("sumo_rl", None),
    ],
)
def test_an_evaluation(tmp_path, package, name):
    others.needs(package)

    def script(run):
        witness = run.witness
        make = others.crossing if name is None else lambda: gym.make(name)
        env = run.env(lambda: witness(wrappers.TimeLimit(make(), 6)))
        run.setting("spaces", (env.observation_space, env.action_space))
        run.setting("rendering", (env.metadata, env.render_mode))
        evaluate(run, env, range(4))

    twins(script, tmp_path, kills=(2,), readers={"_vizdoom.ini": None})  # it holds the time


def test_q_learning_with_action_masks_and_a_checkpoint(tmp_path):
    def script(run):
        witness, rng = run.witness, np.random.default_rng(0)
        env = run.env(lambda: witness(gym.make("Taxi-v3", max_episode_steps=20)))
        values = np.zeros((env.observation_space.n, env.action_space.n))
        env.reset(seed=0)
        for _ in range(5):
            (state, info), is_over = env.reset(), False
            while not is_over:
                action = rng.choice(np.flatnonzero(info["action_mask"]))
                after, reward, terminated, truncated, info = env.step(action)
                best = values[after, info["action_mask"] == 1].max()
                values[state, action] += 0.1 * (reward + 0.9 * best - values[state, action])
                state, is_over = after, terminated or truncated
        np.save("values.npy", values)
        run.score("values", np.load("values.npy"))

    twins(script, tmp_path, kills=(30,))


def test_planning_on_the_model_of_the_unwrapped_env(tmp_path):
    def script(run):
        witness = run.witness
        env = run.env(lambda: witness(gym.make("FrozenLake-v1")))
        model, values = env.unwrapped.P, np.zeros(env.observation_space.n)

        def worth(state):
            outcomes = model[state].values()
            return [sum(p * (r + 0.9 * values[to]) for p, to, r, _ in each) for each in outcomes]

        for _ in range(10):
            values = np.array([max(worth(state)) for state in model])
        evaluate(run, env, range(4), lambda state, info: int(np.argmax(worth(state))))
        run.setting("map", env.unwrapped.desc)
        run.setting("limit", (env.spec.id, env.spec.max_episode_steps, env.spec.reward_threshold))

    twins(script, tmp_path, kills=(3,))


def write_to_unwrapped(env, gravity):
    env.unwrapped.g = gravity


def write_by_name(env, gravity):
    env.set_wrapper_attr("g", gravity)


@pytest.mark.parametrize("write", [costly(write_by_name), write_to_unwrapped])
def test_a_curriculum(tmp_path, write):
    def script(run):
        witness = run.witness
        env = run.env(lambda: witness(gym.make("Pendulum-v1", max_episode_steps=5)))
        for stage, gravity in enumerate([2.0, 6.0]):
            write(env, gravity)
            evaluate(run, env, range(3 * stage, 3 * stage + 3))
            run.setting("gravity", env.get_wrapper_attr("g"))

    twins(script, tmp_path, kills=(3, 12))


@pytest.mark.long
def test_a_curriculum_that_calls_the_unwrapped_env(tmp_path):
    others.needs("highway_env")

    def script(run):
        witness = run.witness
        env = run.env(lambda: witness(gym.make("highway_env:highway-fast-v0")))
        env.unwrapped.configure({"duration": 3, "vehicles_count": 2})
        evaluate(run, env, range(3))
        env.unwrapped.config["lanes_count"] = 2
        env.unwrapped.config.update({"duration": 4})
        evaluate(run, env, range(3, 6))
        run.setting("lanes", env.unwrapped.config["lanes_count"])

    twins(script, tmp_path, kills=(2, 8))


@pytest.mark.long
def test_domain_randomisation_inside_mujocos_model(tmp_path):
    others.needs("mujoco")

    def script(run):
        witness = run.witness
        env = run.env(lambda: witness(gym.make("Hopper-v5", max_episode_steps=5)))
        run.setting("dt", getattr(env.unwrapped, "dt", None))
        env.unwrapped.model.opt.gravity[2] = -1.6
        env.unwrapped.model.body_mass[1] *= 2
        evaluate(run, env, range(3))

    twins(script, tmp_path, kills=(7,))


@pytest.mark.long
def test_tuning_builds_and_closes_an_env_for_each_trial(tmp_path):
    def script(run):
        witness = run.witness
        for gain in (0.0, 1.0):
            env = run.env(lambda: witness(gym.make("CartPole-v1", max_episode_steps=30)))
            for seed in range(2):
                steps = steps_of(env, seed, lambda o, info, k=gain: int(o[2] + k * o[3] > 0))
                if is_whole(steps):
                    run.seeded((gain, seed), len(steps))
            env.close()

    twins(script, tmp_path, kills=(4,))


def test_a_scripts_mistakes(tmp_path):
    def script(run):
        env = run.env(lambda: gym.make("CartPole-v1"))
        with run.error("a seed below zero"):
            env.reset(seed=-1)
        with run.error("bad options"):
            env.reset(options={"low": 1, "high": 0})
        env.reset(seed=0)
        with run.error("no such action"):
            env.step(7)
        with run.error("no such attribute"):
            env.get_wrapper_attr("gravitas")
        with run.error("no such attribute inside"):
            env.unwrapped.gravitas  # noqa: B018
        evaluate(run, env, [1])

    twins(script, tmp_path)


def test_exploring_starts(tmp_path):
    def script(run):
        witness = run.witness
        env = run.env(lambda: witness(gym.make("MountainCar-v0")))
        for start in (-0.9, -0.5, 0.3):
            env.reset(seed=0)
            env.unwrapped.state = np.array([start, 0.0])
            if is_whole(steps := [env.step(2)]):
                run.seeded(start, (steps, env.unwrapped.state))
        evaluate(run, wrappers.TimeLimit(env, 2), range(2))

    twins(script, tmp_path, kills=(2,))


@pytest.mark.long
def test_a_search_that_goes_back_to_a_saved_state_in_mujoco(tmp_path):
    others.needs("mujoco")

    def script(run):
        env = run.env(lambda: gym.make("Hopper-v5"))
        env.reset(seed=0)
        saved = env.unwrapped.data.qpos.copy(), env.unwrapped.data.qvel.copy()
        for torque in (-1.0, 1.0):
            env.unwrapped.set_state(*saved)
            run.score("step", env.step(np.full(3, torque, np.float32)))
            run.score("height", env.unwrapped.data.body("torso").xpos[2])

    twins(script, tmp_path)


@pytest.mark.long
def test_a_search_that_goes_back_to_a_saved_state_in_atari(tmp_path):
    others.needs("ale_py")

    def script(run):
        env = run.env(lambda: gym.make("ale_py:ALE/Breakout-v5"))
        env.reset(seed=0)
        run.setting("actions", env.unwrapped.get_action_meanings())
        ale = env.unwrapped.ale
        saved = ale.cloneState()
        for action in (2, 3):
            ale.restoreState(saved)
            run.score("steps", [env.step(action) for _ in range(3)])
            run.score("memory", (ale.getRAM(), ale.lives()))

    twins(script, tmp_path)
