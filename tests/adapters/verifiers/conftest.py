"""Stand-in servers for the simulator, the rubric and the model. A healthy rollout scores 1."""

import os
import signal
from pathlib import Path

import pytest

from envpool_mgr import Gateway
from tests.support import services, slot_of


class World:
    def __init__(self, folder, make_pool, size):
        self.folder = folder
        self.pools = {
            name: make_pool(services.backend(folder), name=name, ready=False, **options)
            for name, options in (
                ("sim", {"size": size}),
                ("rubric", {"size": size, "capacity": 8}),
                ("model", {"capacity": 8}),
            )
        }
        for pool in self.pools.values():
            pool.wait_ready(60)
            pool.publish()
        self.urls = {name: slot_of(pool).endpoint.url for name, pool in self.pools.items()}

    def break_server(self, name, how):
        """Its first instance: its next work dies, hangs, aborts or gets 500, or it refuses."""
        pid = slot_of(self.pools[name]).pid
        if how == "refuses":
            os.kill(pid, signal.SIGKILL)
        else:
            order = {"dies": "exit", "aborts": "abort"}.get(how, how)
            Path(self.folder, f"{'hang' if how == 'hangs' else 'fail'}-{pid}").write_text(order)

    def gateway(self):
        return Gateway(self.pools["model"], timeout=1)

    def heard(self):
        """All that the model was told."""
        return [" ".join(words) for words in services.noted(self.folder, "heard")]


@pytest.fixture
def size():
    """Of the pools of simulators and of rubrics."""
    return 1


@pytest.fixture
def world(tmp_path, make_pool, monkeypatch, size):
    world = World(tmp_path, make_pool, size)
    monkeypatch.syspath_prepend(Path(__file__).with_name("plugins"))
    for name, url in world.urls.items():
        monkeypatch.setenv(f"{name.upper()}_URL", url)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("plugins")), prepend=":")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return world
