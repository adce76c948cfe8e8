"""Failover in reset, seeds, poisonous input, and factories that cannot work."""

import os
import signal
import threading

import numpy as np
import pytest
from gymnasium import spaces

from envpool_mgr import ConfigError, PoisonInput, PoolUnavailable, ResilientEnv
from tests.support import stub, until
from tests.support.envs import Puppet, hang_with_gil, once, raising, segfault


@pytest.mark.parametrize(
    ("trouble", "kind"),
    [
        (segfault, "crash"),
        (hang_with_gil, "timeout"),
        (raising(ConnectionResetError()), "disconnect"),
        (lambda env: (np.full(2, np.nan), {}), "bad_data"),
    ],
)
def test_reset_fails_over_with_the_same_seed_and_options(make_env, tmp_path, trouble, kind):
    def mark(env):
        return once(tmp_path / "done", trouble)(env) or (env.observe(), {"marked": True})

    env = make_env(Puppet, reset_timeout=1)
    observation, info = env.reset(seed=5, options={"do": mark})
    np.testing.assert_array_equal(observation, Puppet().reset(seed=5)[0])
    assert info == {"marked": True}
    assert (env.last_fault.kind, env.last_fault.operation) == (kind, "reset")


def test_a_reset_may_take_longer_than_a_step_or_than_acquire_timeout(make_env):
    env = make_env(Puppet, step_timeout=0.01, acquire_timeout=0.01)
    env.reset(options={"do": lambda env: threading.Event().wait(0.3) or None})
    assert env.last_fault is None


def test_reset_gives_up_after_acquire_timeout_and_works_again_later(make_env, tmp_path):
    def factory():
        if (tmp_path / "down").exists():
            raise ConnectionRefusedError("no server")
        return Puppet()

    env = make_env(factory, acquire_timeout=0.3, isolation="none")
    env.close()
    (tmp_path / "down").touch()
    with pytest.raises(
        PoolUnavailable, match=r"reset\(seed=None.*acquire_timeout=0.3 s.*no server"
    ):
        env.reset()
    (tmp_path / "down").unlink()
    env.reset()


def test_replacements_get_new_seeds_that_follow_from_the_first(make_env):
    def first_observations(seed):
        env = make_env(Puppet, isolation="none")
        found = [env.reset(seed=seed)[0][1]]
        for _ in range(3):
            env.step(raising(ConnectionError()))
            found += [env.reset()[0][1], env.reset()[0][1]]
        return found

    assert first_observations(1) == first_observations(1)
    assert len({*first_observations(1), *first_observations(2)}) == 14
    assert first_observations(None) != first_observations(None)


@pytest.mark.parametrize(
    ("poison", "named"),
    [({"seed": 13}, "seed=13"), ({"options": {"scenario": 13}}, "'scenario': 13")],
)
def test_an_input_that_crashes_every_server_is_named(make_pool, make_env, poison, named):
    pool = make_pool(size=2)
    env = make_env(stub.Client, pool=pool, isolation="none")
    with pytest.raises(PoisonInput, match=named):
        env.reset(**poison)
    until(lambda: pool.status().restarts == 3)
    env.reset(seed=14)
    assert pool.status().restarts == 3


def test_an_input_that_crashes_the_envs_own_process_is_named(make_env):
    with pytest.raises(PoisonInput, match="SIGSEGV"):
        make_env(Puppet).reset(options={"do": segfault})


def test_an_outage_is_not_blamed_on_the_input(make_pool, make_env, tmp_path, monkeypatch):
    monkeypatch.setattr("envpool_mgr._env.giving_up._HOPELESS_SECONDS", 100)  # on a busy machine
    pool = make_pool(size=2, max_backoff=0.05)
    env = make_env(stub.Client, pool=pool, isolation="none")
    (tmp_path / "outage").touch()

    def mend():
        until(lambda: pool.status().restarts >= 8)
        (tmp_path / "outage").unlink()

    threading.Thread(target=mend).start()
    assert env.reset(seed=1)[0][2] == np.random.default_rng(1).random()


def test_a_seed_of_our_own_making_cannot_end_the_run(make_env):
    seeds = []

    class Picky(Puppet):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            if len(seeds) > 1 and seed == seeds[1]:
                raise ConnectionResetError
            return super().reset(seed=seed)

    env = make_env(Picky, isolation="none")
    env.reset(seed=1)
    env.step(raising(ConnectionError()))
    env.reset()
    assert len(set(seeds)) == len(seeds) == 3


def test_a_process_that_died_between_episodes_costs_none(make_env):
    env = make_env(Puppet)
    os.kill(env.reset()[1]["pid"], signal.SIGKILL)
    env.reset()
    assert env.step(0)[1] == 1
    assert (env.last_fault.kind, env.last_fault.operation) == ("crash", "reset")


@pytest.mark.parametrize(
    ("factory", "error", "text"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: None, ConfigError, "must return a gymnasium.Env"),
        (segfault, ConfigError, "factory cannot build an env.*SIGSEGV"),
        ("NoSuchEnv-v0", ConfigError, "NoSuchEnv"),
        ("tests.support.envs:Muppet", ConfigError, "has no 'Muppet'"),
    ],
)
def test_a_factory_that_cannot_work_is_a_bug(factory, error, text):
    with pytest.raises(error, match=text):
        ResilientEnv(factory)


def test_a_first_observation_that_does_not_fit_is_a_bug(make_env):
    with pytest.raises(ConfigError, match=r"has shape \(2,\), but its space has \(3,\)"):
        make_env(Puppet, observation_space=spaces.Box(0, 1, (3,))).reset()
    with pytest.raises(ConfigError, match="holds NaN"):
        make_env(Puppet).reset(options={"do": lambda env: (np.full(2, np.nan), {})})


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("step_timeout", -1),
        ("reset_timeout", "30"),
        ("acquire_timeout", float("inf")),
        ("pool", "sim"),
        ("observation_space", (3,)),
        ("fault_on", "RuntimeError"),
        ("fault_on", RuntimeError()),
        ("tick", 3),
        ("penalty", -1.0),
        ("isolation", "thread"),
        ("fault_budget", 50),
        ("fault_window", 0),
        ("recycle_episodes", 0),
        ("factory", Puppet()),
        ("factory", lambda endpoint: Puppet()),
        ("factory", lambda lock=threading.Lock(): Puppet()),  # noqa: B008
        ("tick", lambda info, lock=threading.Lock(): 1),  # noqa: B008
    ],
)
def test_a_wrong_option_is_named(option, value):
    with pytest.raises(ConfigError, match=f"^{option} "):
        ResilientEnv(**{"factory": Puppet, option: value})


def test_options_that_do_not_go_with_a_pool_are_named(make_pool):
    pool = make_pool()
    for factory, options, text in (
        (lambda: Puppet(), {}, "one argument, the Endpoint"),
        ("CartPole-v1", {}, "function of the Endpoint"),
        (stub.Client, {"log_dir": "logs"}, "set log_dir on the pool"),
    ):
        with pytest.raises(ConfigError, match=text):
            ResilientEnv(factory, pool=pool, **options)
    with pytest.raises(TypeError, match="Did you mean step_timeout"):
        ResilientEnv(Puppet, step_timout=1)


def test_an_input_that_hangs_every_server_is_named_at_the_third_attempt(make_pool, make_env):
    class Hanging(stub.Client):
        def reset(self, *, seed=None, options=None):
            if seed == 7:
                raise TimeoutError
            return super().reset(seed=seed)

    pool = make_pool()
    with pytest.raises(PoisonInput, match="seed=7"):
        make_env(Hanging, pool=pool, isolation="none").reset(seed=7)
    assert pool.status().counts.faults["timeout"] == 3
