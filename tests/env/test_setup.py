"""A replacement is as the user last set the env up. The bare env says what that is."""

import functools
import os
import random
import sys
import threading
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from envpool_mgr import FAULT_KEY, Endpoint, ResilientVectorEnv
from tests.support import stub, until
from tests.support.envs import Puppet, raising, segfault

LOST = raising(ConnectionResetError())
ISOLATIONS = pytest.mark.parametrize("isolation", ["process", "none"])


class Task:
    def __init__(self, env):
        self.env, self.lock, self.threshold = env, threading.Lock(), 1.0


class School(Puppet):
    """Each step's info has all that its user can set."""

    tags = []  # noqa: RUF012

    def __init__(self, log=os.devnull):
        super().__init__()
        self.level = self.stage = self.lessons = self._speed = 0
        self.weights, self.task, self.log, self.tags = {}, Task(self), log, []
        self.shared = types.SimpleNamespace(weights=self.weights, mask=np.zeros(3))
        self.config, bonus = None, 0

        def add_bonus(amount):
            nonlocal bonus
            bonus += amount
            return bonus

        self.add_bonus, self.bonus = add_bonus, lambda: bonus
        self.to_level = functools.partial(setattr, self, "level")

    @property
    def speed(self):
        return self._speed

    @speed.setter
    def speed(self, value):
        if value < 0:
            raise ValueError("no negative speed")
        self._speed = value

    def step(self, action):
        *step, _ = super().step(action)
        names = ("level", "stage", "speed", "config", "tags")
        parts = (self.shared.weights, self.shared.mask, self.task.threshold, self.bonus())
        return *step, {"settings": repr(([getattr(self, name) for name in names], parts))}

    def set_level(self, level):
        self.level = level

    def next_stage(self):
        self.stage += 1

    def set_weight(self, name, weight):
        self.weights[name] = weight

    def tighten(self):
        self.task.threshold /= 2
        self.shared.mask[1] += 1
        return self.task.threshold

    def promote_if_good(self):
        self.level += self.steps > 0

    def action_masks(self):
        return np.arange(2) <= self.steps

    def report(self, text):
        with open(self.log, "a") as file:
            print(text, file=file)


def teach(env):
    for name, *args in (
        ("set_level", 5),
        ("next_stage",),
        ("set_weight", "a", 1),
        ("next_stage",),
        ("set_weight", "b", 2),
        ("tighten",),
        ("add_bonus", 3),
        ("to_level", 7),
        ("promote_if_good",),
        ("action_masks",),
    ):
        env.get_wrapper_attr(name)(*args)
    env.set_wrapper_attr("speed", 4)


def limited():
    return gym.wrappers.TimeLimit(School(), 99)


@pytest.mark.parametrize(
    "options",
    [{}, {"isolation": "none"}, {"resume": True}, {"standby": 1}, {"recycle_episodes": 1}],
    ids=str,
)
def test_what_methods_have_changed_is_there_after_every_replacement(make_env, tmp_path, options):
    env, bare = make_env(limited, fault_budget=None, **options), limited()
    for episode in range(4):
        for each in (env, bare):
            each.reset()
            each.step(0)
            if episode < 2:
                teach(each)
        assert env.step(0)[4] == bare.step(0)[4]
        for standby in env._guard.standbys.places if "standby" in options else ():
            until(lambda done=standby.done: done.is_set)
        if "resume" in options:
            os.kill(env._guard.running.worker.pid, 9)
            assert env.step(0)[4] == bare.step(0)[4]
        elif "recycle_episodes" not in options:
            assert FAULT_KEY in env.step(LOST)[4]


def test_each_env_of_a_vector_env_keeps_its_own():
    with ResilientVectorEnv(School, num_envs=2) as envs:
        envs.reset()
        envs.set_attr("stage", [10, 20])
        envs.call("next_stage")
        envs.call("to_level", 3)
        for _ in range(2):
            envs.step(np.array([segfault, segfault]))
        assert (envs.get_attr("stage"), envs.call("level")) == ((11, 21), (3, 3))


@pytest.mark.parametrize("resume", [False, True])
def test_a_read_or_a_report_is_not_kept_and_not_run_again(make_env, tmp_path, resume):
    env = make_env(lambda: School(tmp_path / "log"), resume=resume)
    env.reset()
    for _ in range(50):
        env.get_wrapper_attr("action_masks")()
        env.get_wrapper_attr("report")("once")
    assert (env._guard.envs.setup.changes, env._guard.running.recording.entries) == ((), [])
    env.step(segfault)
    env.reset()
    assert (tmp_path / "log").read_text() == "once\n" * 50


class Weather(stub.Client):
    """Its server counts the steps of a connection. It numbers its requests, as many clients do."""

    requests = 0

    def ask(self, line):
        self.requests += 1
        return super().ask(line)

    def reset(self, **kwargs):
        return self.ask("ping"), {"requests": self.requests}

    def set_weather(self, weather):
        self.ask("step")
        return "ok"

    def advance(self):
        print("advancing")
        self.ask("step")

    def advance_natively(self):
        os.write(self.sock.fileno(), b"step\n")
        os.read(self.sock.fileno(), 100)

    def read(self):
        return self.ask("step")[1]

    def report(self, path):
        Path(path).write_text(str(self.ask("step")))


@pytest.mark.parametrize("is_pooled", [False, True])
def test_orders_to_the_simulator_are_given_again_and_questions_are_not(
    make_env, make_pool, tmp_path, is_pooled
):
    with stub.running(tmp_path) as (_, address):
        pooled = {"factory": Weather, "pool": make_pool()} if is_pooled else {}
        env = make_env(**pooled or {"factory": lambda: Weather(Endpoint.parse(address))})
        env.reset()
        orders = [("set_weather", "rain"), ("advance",), ("advance",)]
        orders += [("advance_natively",)] * is_pooled
        for name, *args in (*orders, ("read",), ("report", tmp_path / "log"), orders[0]):
            env.get_wrapper_attr(name)(*args)
        os.kill(env._guard.running.worker.pid, 9)
        observation, info = env.reset()
        assert (observation[1], info["requests"]) == (len(orders), 4)


class Randomised(School):
    def reset(self, *, seed=None, options=None):
        self.level = (options or {}).get("level", self.level)
        self.weights.update((options or {}).get("weights", {}))
        return super().reset(seed=seed)

    def set_random_mass(self):
        os.environ["MASS"] = str(self.np_random.random() + random.random())

    def mass(self):
        return os.environ["MASS"]

    def get_weights(self):
        return self.weights


def test_stored_options_random_settings_and_edits_of_a_result_outlast_a_fault(make_env):
    env = make_env(Randomised)
    env.reset(options={"level": 4, "weights": {"a": 1}})
    env.set_random_mass()
    env.get_weights()["b"] = 2
    first, second = env.shared, env.shared
    first.mask[0], second.mask[1] = 1, 2
    before = env.step(0)[4], env.mass()
    assert "[4, 0" in before[0]["settings"]
    assert "{'a': 1, 'b': 2}, array([1., 2., 0.])" in before[0]["settings"]
    env.step(segfault)
    env.reset()
    assert (env.step(0)[4], env.mass()) == before


def test_a_replacement_has_the_value_that_the_first_env_got(make_env):
    env, config = make_env(School), {"size": 1}
    env.reset()
    env.set_wrapper_attr("config", config)
    env.get_wrapper_attr("set_level")(config)
    config["size"] = 2
    env.step(segfault)
    assert env.get_wrapper_attr("config") == env.get_wrapper_attr("level") == {"size": 1}


REWARDING = """
import os
from tests.support.envs import Puppet

class Rewarding(Puppet):
    def reset(self, **kwargs):
        import {name}_late as late
        found = {number}, late.NUMBER, os.getcwd(), os.environ["MODE"]
        return super().reset(**kwargs)[0], {{"is": found}}
"""


@pytest.mark.parametrize("warm_spares", [0, 1])
def test_it_has_the_first_envs_variables_folder_and_code(
    make_env, tmp_path, monkeypatch, warm_spares
):
    name = f"rewarding_{warm_spares}"

    def write(number):
        (tmp_path / f"{name}.py").write_text(REWARDING.format(name=name, number=number))
        (tmp_path / f"{name}_late.py").write_text(f"NUMBER = {number}")
        monkeypatch.setenv("MODE", str(number))
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))

    monkeypatch.syspath_prepend(tmp_path)
    write(1)
    env = make_env(f"{name}:Rewarding", warm_spares=warm_spares)
    first = env.reset()[1]
    write(-100)
    assert make_env(f"{name}:Rewarding").reset()[1]["is"][:2] == (-100, -100)
    for is_deleted in (False, False, True, True):
        env.step(segfault)
        if is_deleted:
            (tmp_path / f"{name}.py").unlink(missing_ok=True)
        assert env.reset()[1] == first
    assert name not in sys.modules


def seeded():
    class Drawing(Puppet):
        own = None

        def reset(self, **kwargs):
            draws = self.own.random(), random.random(), np.random.random()
            return super().reset(**kwargs)[0], {"draws": (*draws, self.np_random.random())}

    random.seed(0), np.random.seed(0)
    env = Drawing()
    env.own = np.random.default_rng(0)
    env.reset(seed=0)
    return env


@ISOLATIONS
def test_a_factory_that_seeds_gives_new_episodes_all_the_same(make_env, isolation):
    env, draws = make_env(seeded, isolation=isolation), []
    for _ in range(3):
        draws += [env.reset()[1]["draws"], env.reset()[1]["draws"]]
        env.step(LOST)
    assert draws[0] == seeded().reset()[1]["draws"]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [6] * 4


def test_statistics_are_saved_in_an_episode_that_never_ends(make_env):
    env = make_env(lambda: gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1").unwrapped))
    env.reset(seed=0)
    for _ in range(3000):
        env.step(np.zeros(1))
    os.kill(env._guard.running.worker.pid, 9)
    env.reset()
    assert 1000 < env.get_wrapper_attr("obs_rms").count < 3003


class Advancing(School):
    def reset(self, **kwargs):
        self.level += 1
        self.task.threshold += self.lessons % 3 == 2
        self.goal = random.random()
        return super().reset(**kwargs)[0], {"state": (self.level, self.task.threshold)}

    def step(self, action):
        self.lessons += 1
        return super().step(action)


@pytest.mark.parametrize("carry", [[], ["level"]])
def test_between_a_fault_and_reset_a_read_changes_nothing_and_a_bad_write_raises(make_env, carry):
    def run(meddles):
        env = make_env(Advancing, carry=carry)
        env.reset(seed=0)
        env.step(segfault)
        if meddles:
            assert env.get_wrapper_attr("level") == len(carry)
            assert env.get_wrapper_attr("action_masks")().tolist() == [True, False]
            with pytest.raises(ValueError, match="negative"):
                env.set_wrapper_attr("speed", -1)
        return env.reset()

    assert data_equivalence(run(True), run(False), exact=True)


def test_the_first_replacement_names_what_it_forgot_and_that_line_keeps_it(make_env, caplog):
    def play(env, trouble):
        env.get_wrapper_attr("next_stage")()
        for _ in range(6):
            env.reset()
            env.step(0)
        env.get_wrapper_attr("next_stage")()
        env.reset()
        env.step(trouble)
        env.reset()
        return [env.get_wrapper_attr("task_state")()]

    class Telling(Advancing):
        def task_state(self):
            return self.level, self.task.threshold, self.stage

    env = make_env(Telling)
    assert play(env, segfault) != play(Telling(), 0)
    play(env, segfault)
    [line] = [message for message in caplog.messages if "forgotten" in message]
    carry = eval(line.partition("carry=")[2].rstrip("."))
    assert sorted(carry) == ["lessons", "level", "task.threshold"]
    caplog.clear()
    assert play(make_env(Telling, carry=carry), segfault) == play(Telling(), 0)
    assert "forgotten" not in caplog.text


@pytest.mark.parametrize("factory", ["CartPole-v1", "Blackjack-v1", Puppet])
def test_an_env_that_keeps_nothing_gets_no_such_warning(make_env, caplog, factory):
    env = make_env(factory, isolation="none", recycle_episodes=5)
    for _ in range(30):
        env.reset()
        env.step(0)
    assert "forgotten" not in caplog.text
