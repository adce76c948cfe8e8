"""One signalled crossing in SUMO as a Gymnasium env. sumo_training.py trains on it."""

import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np

from envpool_mgr_adapters.sumo import connect, find_tool

# Each arm's road in, the road out opposite, and the chance of a car in each second.
ARMS = [
    ("top0A0", "A0bottom0", 0.06),
    ("right0A0", "A0left0", 0.22),
    ("bottom0A0", "A0top0", 0.06),
    ("left0A0", "A0right0", 0.22),
]
LIGHT = "A0"
GREEN_SECONDS, YELLOW_SECONDS, EPISODE_SECONDS = 5, 3, 300


def write_scenario(folder):
    """Writes the network and its traffic, and returns SUMO's arguments for them."""
    network, routes = Path(folder, "crossing.net.xml"), Path(folder, "crossing.rou.xml")
    grid = ["--grid", "--grid.number", "1", "--grid.attach-length", "150", "--no-turnarounds"]
    subprocess.run(
        [find_tool("netgenerate"), *grid, "--tls.set", LIGHT, "-o", network],
        check=True,
        capture_output=True,
        timeout=60,
    )
    flows = "".join(
        f'<flow id="{start}" from="{start}" to="{end}" probability="{chance}" departSpeed="max"/>'
        for start, end, chance in ARMS
    )
    routes.write_text(f"<routes>{flows}</routes>")
    quiet = ["--no-step-log", "--no-warnings", "--xml-validation", "never"]
    return ["-n", str(network), "-r", str(routes), *quiet]


class TrafficLight(gym.Env):
    """The action says which road has green. The reward is minus the queues, over ten.

    There is no error handling here, on purpose: the wrapper does all of it.
    """

    observation_space = gym.spaces.Box(0, np.inf, (10,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, endpoint, scenario):
        self.sumo = connect(endpoint)
        self.scenario = scenario

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sumo.load([*self.scenario, "--seed", str(self.np_random.integers(2**31))])
        self.green, self.time = 0, 0
        return self.observe()[0], {"time": self.sumo.simulation.getTime()}

    def step(self, action):
        if action != self.green:
            self.hold(phase=2 * self.green + 1, seconds=YELLOW_SECONDS)
            self.green = int(action)
        self.hold(phase=2 * self.green, seconds=GREEN_SECONDS)
        observation, queued = self.observe()
        info = {"time": self.sumo.simulation.getTime()}
        return observation, -queued / 10, False, self.time >= EPISODE_SECONDS, info

    def close(self):
        self.sumo.close()

    def hold(self, phase, seconds):
        self.sumo.trafficlight.setPhase(LIGHT, phase)
        self.time += seconds
        self.sumo.simulationStep(float(self.time))

    def observe(self):
        roads = [road for road, _, _ in ARMS]
        queues = [self.sumo.edge.getLastStepHaltingNumber(road) for road in roads]
        cars = [self.sumo.edge.getLastStepVehicleNumber(road) for road in roads]
        scaled = np.array([*queues, *cars]) / 10
        return np.array([*scaled, self.green, 1 - self.green], np.float32), sum(queues)
