"""The task as it would be written without the adapter."""

import os

import aiohttp
import verifiers.v1 as vf

__all__ = ["Plain"]


async def post(url, job):
    async with aiohttp.ClientSession() as session, session.post(f"{url}/work", json=job) as reply:
        return (await reply.json())["y"]


class Config(vf.SharedToolsetConfig):
    sim: str = ""


class Tools(vf.Toolset[Config]):
    @vf.tool
    async def double(self, x: int) -> str:
        return str(await post(self.config.sim, {"x": x, "id": "tool"}))


class Doubling(vf.Task[vf.TaskData]):
    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        return await post(os.environ["RUBRIC_URL"], {"x": 0.5 * (trace.last_reply == "42")})


class Plain(vf.Taskset[Doubling]):
    def load(self):
        yield Doubling(vf.TaskData(prompt='{"x": 21}'))

    @classmethod
    def toolsets(cls, config):
        return [Tools(Config(sim=os.environ["SIM_URL"]))]


if __name__ == "__main__":
    Tools.run()
