"""A scheduler, or Ctrl-Z, stops the whole job for longer than every time-out."""

import contextlib
import signal
import time

import psutil
import pytest

from tests.support import noted_lines, script

# In each job, the work that is under way needs half a second of time awake.
ENVS = """
    import sys, time
    from envpool_mgr import Pool, ResilientVectorEnv
    from tests.support import stub, work_for

    class Slow(stub.Client):
        def step(self, action):
            work_for(0.5, note="started")
            return super().step(action)

    limits = {"probe_interval": 0.05, "probe_timeout": 2, "probe_misses": 1, "lease_timeout": 2}
    backend = stub.backend(".", probe=lambda at: stub.ask(at, timeout=None) and work_for(0.2))
    with Pool(backend, size=3, **limits) as pool:
        pool.wait_ready()
        with ResilientVectorEnv(Slow, num_envs=2, pool=pool, step_timeout=2) as envs:
            envs.reset()
            cut = sum(envs.step([0, 0])[3].sum() for _ in range(2))
        print(cut, pool.status().restarts)
"""
CALLS = """
    import asyncio
    from envpool_mgr import Pool, ServicePool
    from tests.support import services

    async def call(pool):
        async with ServicePool(pool, timeout=2) as client:
            job = {"id": 1, "until": "continued", "sleep": 0.5}
            calls = [client.post("/work", json=job, idempotent=False) for _ in range(2)]
            replies = await asyncio.gather(*calls, return_exceptions=True)
        return sum(isinstance(reply, Exception) for reply in replies)

    with Pool(services.backend("."), size=1, capacity=2, lease_timeout=2) as pool:
        print(asyncio.run(call(pool)), pool.status().restarts)
"""


def send(number, processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.parametrize(
    ("source", "note"), [(ENVS, "started"), (CALLS, "runs")], ids=["env", "call"]
)
def test_time_in_which_the_job_was_stopped_counts_against_nobody(tmp_path, source, note):
    with script(tmp_path, source, cwd=tmp_path) as process:
        noted_lines(tmp_path / note, 2)
        job = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        # The owner is the last to stop and the first to go on, so it sees its servers frozen.
        send(signal.SIGSTOP, reversed(job))
        time.sleep(3)  # the stop itself, and no wait for something to happen
        send(signal.SIGCONT, job[:1])
        time.sleep(0.06)  # a scheduler that takes longer than probe_interval
        send(signal.SIGCONT, job[1:])
        (tmp_path / "continued").touch()
        assert process.communicate(timeout=60)[0] == "0 0\n"
