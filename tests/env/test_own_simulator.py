"""An env that starts its simulator itself, and an env that hides a simulator's death."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys

import gymnasium as gym
import pytest

from envpool_mgr import Attached, ConfigError
from tests.support import Marked, is_alive, kill, stub, until
from tests.support.envs import Puppet, raising
from tests.support.owning import Hider, Owner, Redialler, clean_up_and_hide, hide, reap_and_raise

TELLS_ANY_EXIT = tuple(map(int, os.uname().release.split("-")[0].split(".")[:2])) >= (6, 15)
NEW_KERNEL = pytest.mark.skipif(not TELLS_ANY_EXIT, reason="it needs Linux 6.15")


@pytest.fixture
def make_env(make_env):
    return lambda factory, **options: make_env(factory, warm_spares=0, **options)


def as_before_linux_6_15():
    from envpool_mgr._env.child import offspring

    offspring._PIDFD_GET_INFO = 0


@pytest.mark.parametrize(
    "launcher",
    ["direct", "shell", *(pytest.param(n, marks=NEW_KERNEL) for n in ("careless shell", "daemon"))],
)
def test_its_death_is_a_crash_whatever_the_env_makes_of_it(make_env, launcher):
    env = make_env(lambda: Owner(launcher))
    for then in (None, hide):
        env.set_wrapper_attr("then", then)
        env.reset()
        last = env.step(0)[0]
        kill(int(last[0]))
        observation, *rest = env.step(0)
        assert (list(observation), rest) == (list(last), [0.0, False, True, Marked("crash")])
        assert env.last_fault.exit_code in (-9, 137)


@pytest.mark.parametrize(
    ("launcher", "then"),
    [("direct", reap_and_raise), ("direct", clean_up_and_hide), ("shell", hide)],
)
def test_on_an_older_kernel_too_though_the_process_has_been_reaped(make_env, launcher, then):
    env = make_env(lambda: as_before_linux_6_15() or Owner(launcher, then))
    kill(int(env.reset()[0][0]))
    assert env.step(0)[4] == Marked("crash")
    assert env.last_fault.exit_code in (-9, 137)


def test_a_death_between_episodes_costs_none(make_env):
    env = make_env(Owner)
    env.reset()
    kill(pid := int(stub.finish_episode(env)[0][0]))
    assert env.reset()[0][0] != pid
    assert (env.last_fault.operation, env.last_fault.exit_code) == ("reset", -9)
    assert "SIGKILL, and the env raised Severed" in env.last_fault.detail


@pytest.mark.parametrize("is_bug", [False, True])
def test_a_first_reset_is_tried_again_if_native_code_has_lost_the_simulator(
    make_env, tmp_path, is_bug
):
    """As when two copies of ViZDoom both find that their folder is missing, and make it."""
    command = b"exit 1" if is_bug else f"! mkdir {tmp_path}/made".encode()

    class Launcher(gym.Wrapper):
        def reset(self, **given):
            if ctypes.CDLL(None).system(command):
                raise RuntimeError("the game has exited")
            return super().reset(**given)

    env = make_env(lambda: Launcher(gym.make("CartPole-v1")))
    with pytest.raises(RuntimeError, match="has exited") if is_bug else contextlib.nullcontext():
        assert list(env.reset(seed=3)[0]) == list(gym.make("CartPole-v1").reset(seed=3)[0])
    assert (env.last_fault is None) == is_bug


def test_a_death_that_is_hidden_is_found_by_the_end_of_the_episode(make_env):
    env = make_env(Owner)
    kill(int(env.reset()[0][0]))
    for is_last in (False, False, False, True):
        if info := env.step(lambda env, ends=is_last: ([0, 0, 0], 0.0, False, ends, {}))[4]:
            break
    assert info == Marked("crash")


def run_helper(code, *, wait):
    def action(env):
        env.helper = subprocess.Popen(["sh", "-c", f"exit {code}"])
        env.helper.wait() if wait else until(lambda: not is_alive(env.helper.pid))

    return action


def test_a_bug_beside_a_healthy_simulator_and_finished_helpers_raises(make_env):
    env = make_env(Owner)
    env.reset()

    def end_it_myself(env):
        env.process.kill()
        env.process.wait()

    for before in (
        *(run_helper(n, wait=False) for n in (0, 1)),
        run_helper(1, wait=True),
        end_it_myself,
    ):
        with pytest.raises(KeyError):
            env.step(lambda env, before=before: before(env) or raising(KeyError("speed"))(env))
    assert env.last_fault is None


def test_a_helper_that_failed_some_steps_ago_explains_nothing(make_env):
    class Helped(Puppet):
        def __init__(self):
            super().__init__()
            self.helper = subprocess.Popen(["sh", "-c", "read line; exit 1"], stdin=subprocess.PIPE)

    env = make_env(Helped)
    env.reset()
    env.step(
        lambda env: (
            env.helper.stdin.close() or (until(lambda: not is_alive(env.helper.pid)) and None)
        )
    )
    env.step(0)
    with pytest.raises(KeyError):
        env.step(raising(KeyError("speed")))
    assert stub.finish_episode(env)[2:4] == (True, False)


def ask_to_leave(env):
    env.sock.sendall(b"leave\n")
    env.process.wait()


@pytest.mark.parametrize(
    ("launcher", "at_end"),
    [
        ("shell", ask_to_leave),
        ("shell", Owner.close),
        ("direct", lambda env: env.process.terminate() or env.process.wait()),
    ],
)
def test_endings_are_true_where_the_env_ends_its_simulator(make_env, launcher, at_end):
    env = make_env(lambda: Owner(launcher, at_end=at_end))
    for _ in range(3):
        env.reset()
        assert stub.finish_episode(env)[2:] == (True, False, {})
    assert env.last_fault is None


def test_an_ending_is_true_though_the_program_that_it_scores_has_crashed(make_env):
    def score(env):
        code = subprocess.run([sys.executable, "-Sc", "import os; os.abort()"]).returncode
        return env.observe(), float(code), True, False, {}

    env = make_env(Puppet)
    env.reset()
    assert env.step(score)[1:] == (-signal.SIGABRT, True, False, {})


def test_a_simulator_that_never_starts_is_an_error_and_no_endless_retry(make_env):
    def start(env):
        env.process = subprocess.Popen(["sh", "-c", "exit 3"])
        until(lambda: not is_alive(env.process.pid))
        raise RuntimeError("no such map")

    with pytest.raises(ConfigError, match=r"3 times.*code 3.*no such map"):
        make_env(Puppet).reset(options={"do": start})


@pytest.mark.parametrize(
    ("client", "isolation", "single_use"),
    [(Hider, "process", False), (Hider, "none", True), (Redialler, "none", False)],
)
def test_an_ending_is_checked_against_the_leased_server(
    make_pool, make_env, tmp_path, client, isolation, single_use
):
    pool = make_pool(stub.backend(tmp_path, single_use=single_use), size=2)
    env = make_env(client, pool=pool, isolation=isolation, fault_budget=None)
    for _ in range(4):
        env.reset()
        assert stub.finish_episode(env)[2:] == (True, False, {})
        last = env.reset()[0]
        kill(int(last[0]))
        observation, *rest = env.step(0)
        assert (list(observation), rest) == (list(last), [0.0, False, True, Marked("crash")])
        assert env.last_fault.exit_code == -9
    episodes = pool.status().counts.episodes
    assert (episodes["terminated"], episodes["fault"]) == (4, 4)


def test_an_attached_server_is_probed_only_if_no_connection_vouches_for_it(
    make_pool, make_env, tmp_path
):
    probes = []
    with stub.running(tmp_path) as (server, address):
        backend = Attached([address], probe=lambda at: probes.append(at) or stub.ask(at))
        env = make_env(Hider, pool=make_pool(backend, probe_interval=600))
        env.reset()
        probes.clear()
        assert (stub.finish_episode(env)[2:], probes) == ((True, False, {}), [])
        env.reset()
        server.kill()
        server.wait()
        assert env.step(0)[2:] == (False, True, Marked("disconnect"))


@pytest.mark.parametrize("single_use", [False, True])
def test_a_server_that_exits_after_each_episode_causes_no_fault(
    make_pool, make_env, tmp_path, single_use
):
    backend = stub.backend(tmp_path, "one-episode", single_use=single_use)
    env = make_env(Hider, pool=make_pool(backend, size=2, backoff=30), isolation="none")
    for _ in range(12):
        env.reset()
        assert stub.finish_episode(env)[2:] == (True, False, {})
    assert env.last_fault is None
