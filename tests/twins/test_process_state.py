"""Scripts whose env uses more than its own attributes: files, logging, hooks and global state."""

import atexit
import csv
import itertools
import logging
import os
import random
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from envpool_mgr import ResilientEnv
from tests.support import work_for
from tests.twins.harness import twins
from tests.twins.loops import evaluate, steps_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=5)


class CsvLogger(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.file = open("episodes.csv", "w", buffering=1)  # noqa: SIM115
        self.file.write("score\n")

    def reset(self, **arguments):
        self.score = 0.0
        return super().reset(**arguments)

    def step(self, action):
        step = super().step(action)
        self.score += step[1]
        if step[2] or step[3]:
            self.file.write(f"{self.score}\n")
        return step

    def close(self):
        self.file.close()


def test_a_csv_file_that_the_env_writes(tmp_path):
    def script(run):
        witness = run.witness
        env = run.env(lambda: CsvLogger(witness(gym.make("Pendulum-v1", max_episode_steps=4))))
        for seed in range(5):
            steps_of(env, seed)
        env.close()
        for path in run.folder.glob("*.csv"):
            for row in csv.DictReader(path.read_text().splitlines()):
                run.episode(row["score"])

    twins(script, tmp_path, kills=(10,))


def test_the_scripts_logging_and_numpy_errors(tmp_path):
    class Chatty(gym.Wrapper):
        def step(self, action):
            logging.getLogger("simulator").info("action %s", action)
            logging.getLogger("simulator").debug("too fine for the log")
            return super().step(action)

        def speed(self):
            return np.float64(1) / 0

    def script(run):
        logger, handler = logging.getLogger("simulator"), logging.FileHandler("run.log")
        handler.setFormatter(logging.Formatter("%(name)s %(levelname)s %(funcName)s %(message)s"))
        logger.addHandler(run.closing(handler))
        logger.setLevel(logging.INFO)
        try:
            with np.errstate(divide="raise"):
                env = run.env(lambda: Chatty(cartpole()))
                evaluate(run, env, range(2))
                with run.error("division"):
                    env.get_wrapper_attr("speed")()
        finally:
            logger.removeHandler(handler)

    twins(script, tmp_path)


def test_what_an_env_leaves_to_the_end_of_its_process(tmp_path):
    class Careless(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.scratch = tempfile.TemporaryDirectory(dir=".")
            Path(self.scratch.name, "map").touch()
            self.notes = open("notes.txt", "w")  # noqa: SIM115
            self.notes.write("built")

    def make():
        atexit.register(save)
        return Careless(cartpole())

    def save():
        Path("saved.txt").write_text("at exit")

    def script(run):
        env = run.pick(make, lambda: ResilientEnv(make))()
        evaluate(run, env, [0])
        env.close()
        if run.way == "bare":  # this process goes on, so do what its end would
            atexit.unregister(save)
            save()

    twins(script, tmp_path)


def test_envs_that_each_take_the_next_free_folder(tmp_path):
    def make():
        number = next(n for n in itertools.count() if not os.path.exists(f"run-{n}"))
        env = cartpole()
        work_for(0.3)  # a simulator starts
        os.mkdir(f"run-{number}")
        Path(f"run-{number}/settings.txt").write_text(env.spec.id)
        return env

    def script(run):
        run.score("reset", run.vector([make] * 3).reset(seed=0))

    twins(script, tmp_path)


def test_an_env_that_draws_from_the_global_generators(tmp_path):
    class Noisy(gym.ObservationWrapper):
        def observation(self, observation):
            return np.float32([random.random(), np.random.random(), 0, 0])

    def script(run):
        seen = []
        for _ in range(2):
            random.seed(1)
            np.random.seed(1)
            envs = run.vector([lambda: Noisy(cartpole())] * 2)
            seen.append(envs.reset()[0])
            envs.close()
        run.setting("it repeats", seen[0] == seen[1])
        run.setting("the envs differ", seen[0][0] != seen[0][1])

    twins(script, tmp_path)


class Narrow(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}


class Wide(Narrow):
    def __init__(self):
        self.action_space, self.render_mode = gym.spaces.Discrete(5), "ansi"
        self.metadata = {"render_modes": ["ansi"]}


def test_a_class_whose_constructor_changes_its_spaces(tmp_path):
    def script(run):
        env = run.env(Wide)
        run.setting("described", (env.action_space, env.render_mode, env.metadata))

    twins(script, tmp_path)


def test_a_kill_inside_action_masks(tmp_path):
    def script(run):
        witness = run.witness

        class Masked(gym.Wrapper):
            calls = 0

            def action_masks(self):
                self.calls += 1
                if self.calls == 7:
                    witness.kill_once("masks")
                return self.unwrapped.action_mask(self.unwrapped.s)

        def policy(observation, info):
            return int(np.flatnonzero(env.get_wrapper_attr("action_masks")())[0])

        env = run.env(lambda: Masked(gym.make("Taxi-v3", max_episode_steps=5)))
        evaluate(run, env, range(3), policy)

    twins(script, tmp_path, kills=("masks",))
