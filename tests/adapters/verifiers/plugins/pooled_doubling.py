"""The same task with the adapter."""

import os

import verifiers.v1 as vf

from envpool_mgr_adapters.verifiers import Server, Service
from envpool_mgr_adapters.verifiers.v1 import (
    PooledEnv,
    PooledHarness,
    PooledTask,
    RolloutLost,
    pooled_reward,
)

__all__ = ["Pooled", "PooledEnv", "PooledHarness"]

# Longer than the limits that tests give verifiers.
TIMEOUT = 7


async def double(
    server: Server, x: int, status: int = 200, do: str = "", until: str = "", sleep: float = 0
) -> str:
    """Doubles a number.

    Args:
        server: Not for the model.
        x: The number.
    """
    if do == "raise":
        raise RolloutLost("the disk is full")
    if do == "declare":
        return server.fail("the disk is full")
    job = {"x": x, "id": "tool", "status": status, "do": do, "until": until, "sleep": sleep}
    try:
        reply = await server.post("/work", json=job)
    except Exception as error:  # as careless tools do
        return f"failed: {error}"
    if not reply.ok:
        raise ValueError(f"the server says {reply.status}")
    return str(reply.json()["y"])


class Doubling(PooledTask[vf.TaskData]):
    service = Service("sim", acquire_timeout=60, timeout=TIMEOUT, clean=False)
    tools = (double,)

    @pooled_reward(Service("rubric", timeout=TIMEOUT))
    async def right(self, trace: vf.Trace, server: Server) -> float:
        trace.info["worker"] = os.getpid()
        reply = await server.post("/work", json={"x": 0.5 * (trace.last_reply == "42")})
        return reply.json()["y"]


class Pooled(vf.Taskset[Doubling]):
    def load(self):
        yield Doubling(vf.TaskData(prompt='{"x": 21}'))
