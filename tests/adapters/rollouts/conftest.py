import asyncio
import sys
from pathlib import Path

import pytest

from envpool_mgr import Command, HttpProbe
from envpool_mgr_adapters.rollouts import Service


@pytest.fixture
def sandboxes(make_pool, tmp_path, monkeypatch):
    """Makes a pool of stand-ins."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    argv = [sys.executable, "-S", Path(__file__).with_name("sandbox_server.py"), "{port}"]

    def make(folder=tmp_path, **options):
        return make_pool(Command([*argv, folder], probe=HttpProbe()), **options)

    yield make
    asyncio.run(Service.close_all())
