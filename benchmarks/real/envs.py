"""Three envs that others wrote, each of which starts a simulator of its own, set up for PPO."""

import os
import shutil
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

# For RLlib alone, which has no deadline of its own. Each client gets it, if it can take one.
CLIENT_TIMEOUT = 2.0


def traffic(has_timeout):
    import sumo  # noqa: F401  (it sets SUMO_HOME)
    import sumo_rl

    if has_timeout:
        socket.setdefaulttimeout(CLIENT_TIMEOUT)
    net = Path(sumo_rl.__file__).with_name("nets") / "single-intersection/single-intersection"
    env = sumo_rl.SumoEnvironment(
        net_file=f"{net}.net.xml",
        route_file=f"{net}.rou.xml",
        single_agent=True,
        num_seconds=1000,
        reward_fn="queue",
        sumo_warnings=False,
        add_system_info=False,
        add_per_agent_info=False,
    )
    return gym.wrappers.TransformReward(env, lambda reward: reward / 100)


class Checkboxes(gym.Wrapper):
    """The agent sees which boxes differ from the instruction, and clicks one of them or Submit."""

    BOXES = 6

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 1, (self.BOXES,), np.float32)
        self.action_space = gym.spaces.Discrete(self.BOXES + 1)

    def reset(self, *, seed=None, options=None):
        page, _ = self.env.reset(seed=seed, options={"record_screenshots": False})
        return self.read(page), {}

    def step(self, action):
        if (ref := self.refs.get(int(action))) is None:
            click = self.unwrapped.create_action("NONE")
        else:
            click = self.unwrapped.create_action("CLICK_ELEMENT", ref=ref)
        page, reward, terminated, truncated, _ = self.env.step(click)
        return self.read(page), float(reward), terminated, truncated, {}

    def read(self, page):
        wanted = {value for name, value in page["fields"] if name.startswith("target")}
        elements = page["dom_elements"]
        labels = {each["parent"]: each["text"] for each in elements if each["tag"] == "t"}
        boxes = [each for each in elements if each["tag"] == "input_checkbox"]
        self.refs = {number: box["ref"] for number, box in enumerate(boxes)}
        self.refs[self.BOXES] = next((e["ref"] for e in elements if e["tag"] == "button"), None)
        differs = np.zeros(self.BOXES, np.float32)
        differs[: len(boxes)] = [bool(b["value"]) != (labels[b["parent"]] in wanted) for b in boxes]
        return differs


def browser(has_timeout):
    from miniwob.reward import get_raw_reward

    root = Path(__file__).parents[2]
    os.environ["MINIWOB_CHROME_BINARY"] = str(root / "examples/offline-chromium")
    os.environ["MINIWOB_CHROMEDRIVER"] = shutil.which("chromedriver")
    env = gym.make(
        "miniwob:miniwob/click-checkboxes-v1",
        reward_processor=get_raw_reward,
        disable_env_checker=True,
    )
    if has_timeout:
        env.unwrapped.instance.driver.command_executor.client_config.timeout = CLIENT_TIMEOUT
    return gym.wrappers.TimeLimit(Checkboxes(env), 12)


def game(has_timeout):
    """ViZDoom's client has no time-out."""
    import vizdoom

    env = gym.make(
        "vizdoom.gymnasium_wrapper:VizdoomBasic-v1",
        frame_skip=4,
        screen_resolution=vizdoom.ScreenResolution.RES_160X120,
        screen_format=vizdoom.ScreenFormat.GRAY8,
    )
    # The monster stands in these rows of the screen.
    space = gym.spaces.Box(-4, 4, (160,), np.float32)
    env = gym.wrappers.TransformObservation(
        env,
        lambda seen: np.float32(seen["screen"][56:64, :, 0].mean(0) / 32 - 2).clip(-4, 4),
        space,
    )
    return gym.wrappers.TransformReward(env, lambda reward: reward / 100)


@dataclass(frozen=True)
class Simulator:
    title: str
    make: Callable
    program: str
    """The name of the process that faults strike."""
    batch: int
    lr: float
    sample_timeout: float = 60.0
    """For RLlib alone. A short one drops the samples of a runner whose env is being replaced."""


SIMULATORS = {
    "traffic": Simulator("SUMO", traffic, "sumo", batch=200, lr=3e-3, sample_timeout=3.0),
    "browser": Simulator("MiniWoB++ on Chromium", browser, "chromium", batch=48, lr=1e-2),
    "game": Simulator(
        "ViZDoom", game, "vizdoom", batch=400, lr=1e-3, sample_timeout=CLIENT_TIMEOUT
    ),
}
