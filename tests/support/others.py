"""Factories of envs from PyPI, by the module that each needs."""

import importlib.util
import subprocess
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

from tests.support import is_alive


def crossing():
    import sumo  # noqa: F401  (it sets SUMO_HOME)
    import sumo_rl

    net = Path(sumo_rl.__file__).with_name("nets") / "single-intersection/single-intersection"
    return gym.make(
        "sumo-rl-v0",
        net_file=f"{net}.net.xml",
        route_file=f"{net}.rou.xml",
        num_seconds=100,
        sumo_seed=1,
    )


ENVS = {
    "mujoco": lambda: gym.make("Hopper-v5"),
    "ale_py": lambda: gym.make("ale_py:ALE/Breakout-v5"),
    "vizdoom": lambda: gym.make("vizdoom.gymnasium_wrapper:VizdoomBasic-v1"),
    "sumo_rl": crossing,
}
PROGRAMS = {"vizdoom": "vizdoom", "sumo_rl": "sumo"}


def needs(name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"it needs {name}")
    if name == "sumo_rl":
        from envpool_mgr_adapters.sumo import find_tool

        if "not found" in subprocess.run(["ldd", find_tool()], capture_output=True).stdout.decode():
            pytest.skip("SUMO needs libGL and libX11")


def simulator_of(name):
    """The newest process of this env's simulator that we have started, if it has one."""
    ours = psutil.Process().children(recursive=True)
    found = [p for p in ours if is_alive(p.pid) and p.name() == PROGRAMS.get(name)]
    return max(found, key=lambda process: process.pid, default=None)
