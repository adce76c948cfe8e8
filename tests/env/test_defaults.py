"""With no option: stopped processes, hangs, leaks, and exceptions that a fresh process cures."""

import os
import pickle
import random
import resource
import socket
import subprocess
import traceback

import psutil
import pytest

from envpool_mgr import FAULT_KEY, Pool, ResilientEnv
from tests.support import Marked, freeze, is_alive, output_of, slot_of, stub, until
from tests.support.envs import Puppet, hang, once, raising
from tests.support.owning import Owner


class GaveUp(Exception):
    pass


def impatient(then):
    """An action for an env with `ask`, which gives its server a fifth of a second."""

    def action(env):
        env.sock.settimeout(0.2)
        try:
            env.ask("ping")
        except TimeoutError:
            return then(env)

    return action


def ends(env):
    return [0, 0, 0], 0.0, True, False, {}


class SteerableOwner(Owner):
    def step(self, action):
        return (callable(action) and action(self)) or super().step(0)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_stopped_simulator_is_a_fault_however_the_env_takes_it(make_env, make_pool, is_pooled):
    options = {"factory": stub.Steerable, "pool": make_pool(probe_timeout=0.5)} if is_pooled else {}
    env = make_env(**options or {"factory": SteerableOwner}, step_timeout=3600)
    for action in (0, impatient(ends)):
        freeze(int(env.reset()[0][0]))
        assert env.step(action)[2:] == (False, True, Marked("timeout"))
        assert "a signal has stopped" in env.last_fault.detail


class Careless(Puppet):
    """It steps on, whatever has become of its simulator, which runs the commands that it reads."""

    def __init__(self):
        super().__init__()
        self.sock, theirs = socket.socketpair()
        with theirs:
            argv = ["bash", "-c", f'read -u {theirs.fileno()} line; eval "$line"']
            self.process = subprocess.Popen(argv, pass_fds=[theirs.fileno()])

    def tell(self, command):
        self.sock.sendall(f"{command}\n".encode())
        self.sock.recv(1)


@pytest.mark.parametrize(("command", "code"), [("kill -9 $$", -9), ("exit 4", 4)])
def test_an_env_that_steps_on_without_its_simulator_meets_a_fault_at_once(make_env, command, code):
    env = make_env(Careless)
    env.reset()
    assert env.step(lambda env: env.tell(command))[4] == Marked("crash")
    assert env.last_fault.exit_code == code


def test_one_hang_teaches_a_pools_other_processes_and_its_server_is_not_used_again(tmp_path):
    source = """
        import pickle
        from envpool_mgr import ResilientEnv
        from tests.support import envs, stub

        with ResilientEnv(stub.Steerable, pool=pickle.load(open("pool", "rb"))) as env:
            for _ in range(12):
                env.reset()
                stub.finish_episode(env)
            env.step(envs.hang)
            print(env.last_fault.detail)
    """
    backend = stub.backend(tmp_path)
    backend.defaults = {"step_timeout": 4}
    with Pool(backend, size=2) as pool, ResilientEnv(stub.Steerable, pool=pool) as env:
        server = int(env.reset()[0][0])
        env.step(hang)
        assert env.last_fault.detail == "no answer within 4 s"
        until(lambda: not is_alive(server))
        (tmp_path / "pool").write_bytes(pickle.dumps(pool))
        assert "the learned" in output_of(tmp_path, source, cwd=tmp_path)


def test_with_no_spare_the_replacement_starts_while_the_late_server_is_watched(
    make_pool, make_env, tmp_path
):
    pool = make_pool()
    env = make_env(stub.Client, pool=pool, step_timeout="auto", max_step_timeout=3600)
    for _ in range(12):
        late = int(env.reset()[0][0])
        stub.finish_episode(env)
    (tmp_path / f"hang-{late}").touch()
    assert env.step(0)[4] == Marked("timeout")
    assert env.reset()[0][0] == slot_of(pool).pid != late
    assert is_alive(late)
    (tmp_path / f"hang-{late}").unlink()
    until(lambda: not is_alive(late))
    assert env._guard._host.hangs.honest_pause > 0.5


def test_a_port_that_another_job_has_taken_costs_only_a_process(make_env, tmp_path, caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = taken.getsockname()

        def bind(env=None):
            socket.socket().bind(address)

        def factory():
            if (tmp_path / "in reset").exists():
                once(tmp_path / "in the factory", bind)()
            return Puppet()

        env = make_env(factory)
        env.reset()
        env.reset(options={"do": once(tmp_path / "in reset", bind)})
    assert (tmp_path / "in the factory").exists()
    assert "in bind" in caplog.text


@pytest.mark.parametrize("draw", [lambda env: env.np_random.random(), lambda env: random.random()])
def test_a_bug_that_shows_in_few_resets_raises_with_its_traceback(make_env, draw):
    class Rare(Puppet):
        def reset(self, **kwargs):
            result = super().reset(**kwargs)
            if (number := draw(self)) < 0.02 and self.is_armed:
                raise KeyError(number)
            return result

    env = make_env(Rare)
    env.unwrapped.is_armed = False
    pid = env.reset()[1]["pid"]
    env.unwrapped.is_armed = True
    with pytest.raises(KeyError) as raised:
        [env.reset() for _ in range(5000)]
    assert "in reset" in "".join(traceback.format_exception(raised.value))
    assert (env.last_fault, env._guard.envs.env.worker.pid) == (None, pid)


def test_with_resume_an_exception_in_a_step_is_a_fault_only_if_it_does_not_come_back(
    make_env, tmp_path
):
    env = make_env(Puppet, resume=True)
    env.reset()
    step = env.step(once(tmp_path / "done", raising(RuntimeError("physics"))))
    assert (step[0][0], FAULT_KEY in step[4], env.last_fault.resumed) == (1, False, True)
    with pytest.raises(RuntimeError, match="mine"):
        env.step(raising(RuntimeError("mine")))


def leak_descriptors(env):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    try:
        env.leaked = [os.dup(1) for _ in range(64)]
    except OSError as error:
        raise GaveUp from error


def leak_memory(env):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27,) * 2)
    env.leaked = []
    while True:
        env.leaked.append(bytes(2**24))


@pytest.mark.parametrize("leak", [leak_descriptors, leak_memory])
def test_a_process_that_a_leak_has_used_up_is_replaced_and_a_greedy_step_is_a_bug(make_env, leak):
    env = make_env(Puppet)
    env.reset()
    assert env.step(leak)[4] == Marked("crash")
    env.reset()
    with pytest.raises(MemoryError):
        env.step(lambda env: bytes(2**60))
