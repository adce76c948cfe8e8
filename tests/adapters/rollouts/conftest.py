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
    argv = [sys.executable, "-S", Path(__file__).with_name("sandbox_server.py"), "{port}", tmp_path]
    yield lambda **options: make_pool(Command(argv, probe=HttpProbe()), **options)
    asyncio.run(Service.close_all())
