"""An env that starts its own stand-in simulator, and whose client has an exception of its own."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import tempfile

import gymnasium as gym
import numpy as np

from envpool_mgr import Endpoint
from tests.support import stub

LAUNCHERS = {
    "direct": lambda argv: argv,
    "shell": lambda argv: ["sh", "-c", f"{shlex.join(argv)}; exit $?"],
    "careless shell": lambda argv: ["sh", "-c", f"{shlex.join(argv)}; true"],
    "daemon": lambda argv: ["sh", "-c", f"setsid {shlex.join(argv)} &"],
}


class Severed(Exception):
    pass


class Owner(stub.Steerable):
    """Its observation begins with the simulator's pid. `then` is called when the connection breaks.

    With `at_end`, each episode has a new simulator, which that function ends.
    """

    def __init__(self, launcher="direct", then=None, at_end=None):
        self.launcher, self.then, self.at_end = launcher, then, at_end
        self.start()

    def start(self):
        argv = LAUNCHERS[self.launcher]([*stub.SERVER, "0", tempfile.gettempdir() + "/absent"])
        self.process = subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True)
        with self.process.stdout as output:
            super().__init__(Endpoint("127.0.0.1", int(output.readline().split()[-1])))

    def ask(self, line):
        try:
            return super().ask(line)
        except OSError:
            raise Severed("the simulator has gone") from None

    def reset(self, **kwargs):
        if self.sock.fileno() < 0:
            self.start()
        return super().reset(**kwargs)

    def step(self, action):
        try:
            step = super().step(action)
        except Severed:
            if self.then is None:
                raise
            return self.then(self)
        if step[2] and self.at_end:
            self.at_end(self)
            self.sock.close()
        return step

    def close(self):
        super().close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def hide(env):
    return np.zeros(3), 0.0, True, False, {}


def hiding_owner():
    return Owner(then=hide)


def reap_and_raise(env):
    env.process.wait()
    raise RuntimeError("no simulator")


def clean_up_and_hide(env):
    env.close()
    return hide(env)


class Hider(stub.Client):
    """Takes a lost server for the end of the episode."""

    def step(self, action):
        try:
            return super().step(action)
        except OSError:
            return hide(self)


class Redialler(Hider):
    """Has a connection only while it asks, as many HTTP clients do."""

    def __init__(self, endpoint):
        super().__init__(endpoint, length=1)
        self.address = endpoint.host, endpoint.port
        self.sock.close()

    def ask(self, line):
        with socket.create_connection(self.address) as self.sock:
            return super().ask(line)


class Failing(gym.Wrapper):
    """Raises an exception of its own at every 90th step, which no random episode reaches alone."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps % 90 == 0:
            raise Severed("for no reason")
        return super().step(action)
