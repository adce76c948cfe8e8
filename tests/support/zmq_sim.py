"""A stand-in simulator behind a real ZeroMQ socket, and its client. Usage: zmq_sim.py PORT FOLDER

An episode has three steps, and returns its seed times its scenario's `scale`. In FOLDER, the file
`die-SEED` or `hang-SEED` makes that happen once, and `always-SEED` makes it die every time.
"""

import os
import sys
import time
from pathlib import Path

import zmq


def connect(endpoint, timeout=-1):
    sock = zmq.Context.instance().socket(zmq.REQ)
    sock.rcvtimeo, sock.linger = timeout, 0
    sock.connect(f"tcp://{endpoint.address}")
    return sock


def probe(endpoint):
    with connect(endpoint, 300) as sock:
        sock.send_json({})
        sock.recv()


def make(endpoint):
    import gymnasium as gym

    class Client(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(4)
        sock = connect(endpoint)

        def ask(self, **request):
            self.sock.send_json(request)
            return self.sock.recv_json()

        def reset(self, *, seed=None, options=None):
            return self.ask(seed=seed, **(options or {}))[0], {}

        def step(self, action):
            steps, reward = self.ask(action=int(action))
            return steps, reward, steps == 3, False, {}

    return Client()


def policy(observation):
    return 1


def serve(port, folder):
    sock, steps, seed, scale = zmq.Context().socket(zmq.REP), 0, 0, 1
    sock.bind(f"tcp://127.0.0.1:{port}")
    while True:
        request = sock.recv_json()
        if "seed" in request:
            steps, seed, scale = 0, request["seed"], request.get("scale", 1)
        steps += "action" in request
        for fault in ("die", "hang", "always") if steps == 2 and "action" in request else ():
            if (order := Path(folder, f"{fault}-{seed}")).exists():
                if fault != "always":
                    order.unlink()
                time.sleep(3600 * (fault == "hang"))
                os._exit(1)
        sock.send_json([steps, seed * scale * (steps == 1)])


if __name__ == "__main__":
    serve(*sys.argv[1:])
