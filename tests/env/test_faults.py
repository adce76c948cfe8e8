"""Faults of the env's own process and data, and the user's bugs."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
import traceback
import urllib.error

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces

from envpool_mgr import (
    ConfigError,
    FaultBudgetExceeded,
    InstanceLost,
    PoolUnavailable,
    read_incidents,
)
from tests.support import Marked, freeze, is_alive, output_of, until
from tests.support.envs import Echo, Puppet, hang, hang_with_gil, raising, segfault, stop_self

REFUSED = raising(ConnectionRefusedError("no server"))


def giving(observation=(1.0, 1.0), reward=0.0, **info):
    return lambda env: (observation, reward, False, False, info)


@pytest.mark.parametrize(
    ("action", "kind", "detail"),
    [
        (segfault, "crash", "SIGSEGV"),
        (lambda env: os.abort(), "crash", "SIGABRT"),
        (lambda env: sys.exit(7), "crash", "code 7"),
        (lambda env: sys.exit("no map"), "crash", "code 1: SystemExit: no map"),
        (hang_with_gil, "timeout", "no answer within 1 s"),
        (stop_self, "timeout", "no answer within 1 s"),
        (REFUSED, "disconnect", "ConnectionRefusedError: no server"),
        (raising(TimeoutError("timed out")), "timeout", "timed out"),
        (giving(frame=1), "stalled", "from 1 to 1"),
        (giving(frame=0), "stalled", "from 1 to 0"),
    ],
)
def test_a_fault_truncates_one_episode_and_the_next_reset_works(
    make_env, caplog, action, kind, detail
):
    env = make_env(Puppet, step_timeout=1, tick="frame")
    pid = env.reset(seed=1)[1]["pid"]
    seen = env.step(0)[0]
    last_good = seen.copy()
    seen[:] = -1
    observation, *rest = env.step(action)
    assert rest == [0.0, False, True, Marked(kind)]
    np.testing.assert_array_equal(observation, last_good)
    fault = env.last_fault
    assert (fault.kind, fault.operation, fault.step, fault.seed) == (kind, "step", 1, 1)
    assert detail in fault.detail
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    assert env.reset()[1]["pid"] != pid
    assert not is_alive(pid)
    assert env.step(0)[1:] == (1.0, False, False, {"frame": 1})
    [line] = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert kind in line
    assert "\n" not in line


def test_faults_leave_no_descriptors_for_the_collector(make_env):
    env, counts = make_env(Puppet, warm_spares=0), set()
    gc.disable()
    try:
        for _ in range(3):
            env.reset()
            env.step(0)
            counts.add(psutil.Process().num_fds())
            env.step(segfault)
    finally:
        gc.enable()
    assert max(counts) == min(counts)


def test_a_late_reply_is_discarded_and_its_step_is_not_sent_again(make_env, tmp_path):
    def slow(env):
        with (tmp_path / "sent").open("a") as sent:
            sent.write("x")
        until((tmp_path / "go").exists)
        return env.observe(), 99.0, False, False, {}

    env = make_env(Puppet, step_timeout=1)
    env.reset()
    assert env.step(slow)[4] == Marked("timeout")
    (tmp_path / "go").touch()
    env.reset()
    assert [env.step(0)[1] for _ in range(3)] == [1.0] * 3
    assert (tmp_path / "sent").read_text() == "x"


def test_a_large_action_to_a_frozen_env_still_meets_the_deadline(make_env):
    env = make_env(Puppet, step_timeout=0.2)
    freeze(env.reset()[1]["pid"])
    assert env.step(b"x" * 2**24)[4] == Marked("timeout")


def test_a_crash_is_seen_although_a_fork_of_the_env_lives_on(make_env):
    env = make_env(Puppet, step_timeout=60)
    env.reset()
    assert env.step(lambda env: segfault() if os.fork() else hang())[4] == Marked("crash")


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_bad_data_never_reaches_the_caller(make_env, isolation):
    env = make_env(Puppet, isolation=isolation, fault_budget=None)
    observations = [np.array([np.inf, np.nan]), [np.nan, 1], None, np.zeros(0), np.zeros((2, 1))]
    oddities = [[None, 1], "12", [[1], 2]]
    for action in (
        *map(giving, (*observations, *oddities)),
        *(giving(reward=reward) for reward in (np.nan, -np.inf, None, np.array([np.nan]))),
    ):
        first, _ = env.reset()
        observation, *rest = env.step(action)
        assert rest == [0.0, False, True, Marked("bad_data")]
        np.testing.assert_array_equal(observation, first)
        env.reset()
        env.step(0)


def test_bad_data_is_found_inside_any_space(make_env):
    box = spaces.Box(0, 1, (2,))
    space = spaces.Dict(camera=box, pair=spaces.Tuple([box, box]), cars=spaces.Sequence(box))
    # The action is a function, since NaN in an action would be the policy's fault.
    unwrapping = gym.wrappers.TransformAction(Echo(space), lambda action: action(), space)
    env, good = make_env(lambda: unwrapping, isolation="none"), space.sample()
    for change, detail in (
        ({"camera": None}, "['camera'] is missing"),
        ({"camera": np.zeros(0)}, "['camera'] has shape (0,)"),
        ({"pair": (np.ones(2), np.full(2, np.nan))}, "['pair'][1] holds NaN"),
        ({"pair": (np.ones(2),)}, "['pair'] is not a tuple of 2"),
        ({"cars": (np.full(2, np.nan),)}, "['cars'] holds NaN"),
    ):
        env.reset()
        assert env.step({**good, **change}.copy)[4] == Marked("bad_data")
        assert detail in env.last_fault.detail


def test_a_first_bad_data_keeps_the_env_and_a_repeat_replaces_it(make_env):
    env, pids = make_env(Puppet), []
    for action in (giving(None), 0, giving(None), giving(None), 0):
        pids.append(env.reset()[1]["pid"])
        env.step(action)
    assert [pid == pids[0] for pid in pids] == [True, True, True, True, False]


def test_tick_may_be_a_function_and_starts_afresh_each_episode(make_env):
    env = make_env(Puppet, tick=lambda info: info["clock"]["t"])
    for _ in range(2):
        env.reset()
        assert [env.step(giving(clock={"t": t}))[3] for t in (0.1, 0.2)] == [False, False]
    assert env.step(giving(clock={"t": 0.2}))[4] == Marked("stalled")


def test_a_misspelt_tick_is_a_bug(make_env):
    env = make_env(Puppet, tick="fram")
    env.reset()
    with pytest.raises(ConfigError, match=r"tick names 'fram'.*\['frame'\]"):
        env.step(0)


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_a_bug_raises_with_its_type_and_traceback(make_env, isolation):
    def read_the_speed(env):
        return {}["speed"]

    env = make_env(Puppet, isolation=isolation)
    env.reset()
    with pytest.raises(KeyError, match="speed") as raised:
        env.step(read_the_speed)
    assert "read_the_speed" in "".join(traceback.format_exception(raised.value))
    assert env.step(0)[0][0] == 2
    with pytest.raises(KeyError, match="speed"):
        env.reset(options={"do": read_the_speed})
    assert env.last_fault is None


def test_an_exception_that_does_not_pickle_keeps_its_type(make_env):
    class Collision(Exception):
        def __init__(self, actor, other):
            super().__init__(f"{actor} hit {other}")
            self.actor, self.lock = actor, threading.Lock()

    class Worded(Exception):
        def __init__(self, thing):
            super().__init__(f"no {thing}")

    def collide(env):
        raise Collision("car", "wall")

    def miss(env):
        raise Worded("map")

    env = make_env(Puppet)
    env.reset()
    with pytest.raises(Collision, match=r"^car hit wall$") as raised:
        env.step(collide)
    assert raised.value.actor == "car"
    with pytest.raises(Worded, match=r"^no map$"):
        env.step(miss)


@pytest.mark.parametrize(
    "rule", [RuntimeError, [OSError, RuntimeError], lambda e: "time" in str(e)]
)
def test_fault_on_names_further_faults(make_env, rule):
    env = make_env(Puppet, fault_on=rule)
    env.reset()
    with pytest.raises(ValueError, match="spawn"):
        env.step(raising(ValueError("spawn collision")))
    assert env.step(raising(RuntimeError("time-out")))[4] == Marked("disconnect")


def test_giving_up_gets_past_the_widest_fault_on(make_env):
    env = make_env(Puppet, fault_on=Exception)
    env.reset()
    with pytest.raises(PoolUnavailable):
        env.step(raising(PoolUnavailable("the rubric's pool gave up")))


def test_a_penalty_makes_the_fault_a_terminated_step(make_env):
    def penalty(fault):
        return -10 if fault.kind == "crash" and fault.recent_actions[-1] is segfault else None

    env = make_env(Puppet, penalty=penalty)
    env.reset()
    assert env.step(segfault)[1:] == (-10.0, True, False, Marked("crash"))
    env.reset()
    assert env.step(REFUSED)[1:] == (0.0, False, True, Marked("disconnect"))


def test_a_penalty_must_be_a_finite_reward(make_env):
    env = make_env(Puppet, penalty=lambda fault: np.nan, isolation="none")
    env.reset()
    with pytest.raises(ConfigError, match="penalty"):
        env.step(REFUSED)


def test_a_budget_of_half_allows_ten_of_twenty_episodes_and_no_more(make_env):
    env = make_env(Puppet, isolation="none", fault_budget=0.5)
    for action in (*[REFUSED] * 10, *[0] * 10, *[REFUSED] * 11):
        env.reset()
        env.step(action)
    for _ in range(2):
        with pytest.raises(FaultBudgetExceeded, match=r"11 of the last 20.*no server"):
            env.reset()


def test_a_fault_between_steps_is_reported_by_the_next_step(make_env):
    env = make_env(lambda: Puppet("rgb_array"))
    first, info = env.reset()
    frame = env.render()
    os.kill(info["pid"], signal.SIGKILL)
    np.testing.assert_array_equal(env.render(), frame)
    assert env.get_wrapper_attr("gravity") == 9.8
    observation, *rest = env.step(0)
    assert rest == [0.0, False, True, Marked("crash")]
    np.testing.assert_array_equal(observation, first)


def test_a_method_that_crashes_the_replacement_too_raises(make_env):
    class Fragile(Puppet):
        def explode(self):
            segfault()

    env = make_env(Fragile)
    with pytest.raises(InstanceLost, match="SIGSEGV"):
        env.get_wrapper_attr("explode")()


def test_after_ctrl_c_in_a_step_the_env_needs_only_a_reset(make_env):
    env, caller = make_env(Puppet), os.getpid()
    env.reset()
    with pytest.raises(KeyboardInterrupt):
        env.step(lambda env: os.kill(caller, signal.SIGINT) or hang())
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    assert (env.step(0)[0][0], env.last_fault) == (1, None)


def test_close_ends_an_env_that_hangs_in_its_own_close(make_env, caplog):
    class Stubborn(Puppet):
        close = hang_with_gil

    env = make_env(Stubborn, step_timeout=0.1)
    pid = env.reset()[1]["pid"]
    env.close()
    assert "killed in its close()" in caplog.text
    assert not is_alive(pid)


def test_an_http_error_with_an_open_body_can_be_printed(make_env):
    def fail(env):
        raise urllib.error.HTTPError("/step", 500, "Oops", {}, open(__file__, "rb"))  # noqa: SIM115

    env = make_env(Puppet)
    env.reset()
    with pytest.raises(urllib.error.HTTPError) as raised:
        env.step(fail)
    assert raised.value.code == 500
    assert "HTTP Error 500: Oops" in traceback.format_exception(raised.value)[-1]


@pytest.mark.parametrize("isolation", ["process", "none"])
@pytest.mark.parametrize("kind", [asyncio.CancelledError, GeneratorExit, StopIteration])
def test_a_bug_raises_even_if_python_gives_its_type_a_meaning(make_env, kind, isolation):
    env = make_env(Puppet, isolation=isolation)
    pid = env.reset()[1]["pid"]
    with pytest.raises(kind, match="mine"):
        env.step(raising(kind("mine")))
    assert (env.reset()[1]["pid"], env.last_fault) == (pid, None)


def test_recent_actions_are_as_they_were_sent(make_env):
    env, action = make_env(Puppet), {"steer": np.zeros(1), "gears": [0]}
    env.reset()
    for _ in range(3):
        action["steer"] += 1
        action["gears"][0] += 1
        env.step(action)
    env.step(segfault)
    sent = [(each["steer"][0], *each["gears"]) for each in env.last_fault.recent_actions[:-1]]
    assert sent == [(1, 1), (2, 2), (3, 3)]


def test_the_interpreter_exits_although_an_inline_env_hangs_in_its_close(tmp_path):
    source = """
        from envpool_mgr import ResilientEnv
        from tests.support.envs import Puppet, hang, raising

        class Stubborn(Puppet):
            close = hang

        env = ResilientEnv(Stubborn, isolation="none", step_timeout=1, log_dir=".")
        env.reset()
        print(env.step(raising(ConnectionResetError()))[4]["envpool_fault"])
    """
    assert output_of(tmp_path, source, cwd=tmp_path) == "disconnect\n"
    assert [incident.kind for incident in read_incidents(tmp_path)] == ["disconnect"]
