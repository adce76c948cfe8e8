"""The simulator's client, as it is written with a pool and without one."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

SIMULATOR = [sys.executable, "-S", str(Path(__file__).with_name("simulator.py"))]


def ask(sock, word):
    sock.sendall(word + b"\n")
    if not (reply := sock.recv(100)):
        raise ConnectionResetError("the simulator hung up")
    return int(reply)


def probe(endpoint):
    with socket.create_connection((endpoint.host, endpoint.port), 1) as sock:
        ask(sock, b"ping")


class Client(gym.Env):
    """Each real step changes the observation, and adds a byte to the file `steps`."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, port, folder, timeout=None):
        self.sock = socket.create_connection(("127.0.0.1", port), timeout)
        self.tally = Path(folder, "steps").open("ab", buffering=0)  # noqa: SIM115

    def reset(self, *, seed=None, options=None):
        return np.float32([ask(self.sock, b"reset")]), {}

    def step(self, action):
        steps = ask(self.sock, b"step")
        self.tally.write(b".")
        return np.float32([steps / 100]), float(action), steps == 100, False, {}


class Launcher(Client):
    """Starts a server of its own, and ends it in `close`."""

    def __init__(self, folder, timeout):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.server = subprocess.Popen([*SIMULATOR, str(port), folder])
        for _ in range(1200):
            try:
                return super().__init__(port, folder, timeout)
            except ConnectionRefusedError:
                time.sleep(0.05)
        raise TimeoutError("the simulator did not start")

    def close(self):
        self.server.kill()
        self.server.wait()
