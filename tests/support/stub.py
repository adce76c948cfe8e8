"""The backend, probe and client env of the stand-in simulator."""

import contextlib
import random
import socket
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

from envpool_mgr import Command
from tests.support import freeze, kill

SERVER = [sys.executable, "-S", str(Path(__file__).with_name("stub_server.py"))]


def ask(endpoint, line="ping", timeout=2):
    """The server's pid."""
    with socket.create_connection((endpoint.host, endpoint.port), timeout) as sock:
        sock.sendall(f"{line}\n".encode())
        return int(sock.recv(100).split()[0])


def backend(folder, *flags, **options):
    return Command([*SERVER, "{port}", folder, *flags], **{"probe": ask, **options})


@contextlib.contextmanager
def running(folder, port=0):
    """A server that no pool owns, as its process and its address."""
    with subprocess.Popen([*SERVER, str(port), folder], stdout=subprocess.PIPE) as process:
        try:
            yield process, f"127.0.0.1:{int(process.stdout.readline().split()[-1])}"
        finally:
            process.kill()


class Client(gym.Env):
    """Observes its server's pid and step count, and a random number."""

    def __init__(self, endpoint, length=5):
        self.observation_space = gym.spaces.Box(0, np.inf, (3,), np.float64)
        self.action_space = gym.spaces.Discrete(3)
        self.length = length
        self.sock = socket.create_connection((endpoint.host, endpoint.port))

    def ask(self, line):
        self.sock.sendall(f"{line}\n".encode())
        reply = self.sock.recv(100)
        if not reply:
            raise ConnectionResetError("the server hung up")
        return np.array([*map(int, reply.split()), self.np_random.random()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.ask(f"reset {(options or {}).get('scenario', seed)}"), {}

    def step(self, action):
        if str(action) == "bug":
            raise KeyError("speed")
        observation = self.ask("step")
        return observation, 1.0, bool(observation[1] >= self.length), False, {}

    def close(self):
        self.sock.close()


class Steerable(Client):
    """A callable action is called with the env, before the step."""

    def step(self, action):
        return (callable(action) and action(self)) or super().step(0)


class Saboteur(Client):
    """Kills or freezes its own server at random steps. An uncut episode returns 10."""

    def __init__(self, endpoint, rate=0.02):
        super().__init__(endpoint, length=10)
        self.observation_space = gym.spaces.Box(0, 1, (2,), np.float32)
        self.rate = rate

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        self.server = int(observation[0])
        return self.scaled(observation), info

    def step(self, action):
        if random.random() < self.rate:
            random.choice([kill] * 3 + [freeze])(self.server)
        observation, *rest = super().step(action)
        return self.scaled(observation), *rest

    def scaled(self, observation):
        return np.array([observation[1] / self.length, observation[2]], np.float32)


def finish_episode(env):
    """Plays to the end, and returns the last step."""
    for _ in range(1000):
        step = env.step(0)
        if step[2] or step[3]:
            return step
    raise AssertionError("the episode never ended")
