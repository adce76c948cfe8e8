"""Runs the stand-in HTTP service."""

import asyncio
import contextlib
import functools
import subprocess
import sys
from pathlib import Path

from envpool_mgr import Command, HttpProbe
from tests.support import until

SERVER = [sys.executable, str(Path(__file__).with_name("http_server.py"))]


def backend(folder):
    return Command([*SERVER, "{port}", folder], probe=HttpProbe())


@contextlib.contextmanager
def running(folder, port=0):
    """A replica that no pool owns, as its process and its URL."""
    with subprocess.Popen([*SERVER, str(port), folder], stdout=subprocess.PIPE) as process:
        try:
            yield process, f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def noted(folder, name="runs"):
    """The lines that the replicas have noted, each as its words."""
    path = folder / name
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def eventually(condition, **options):
    return await asyncio.to_thread(until, condition, **options)
