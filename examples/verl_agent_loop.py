"""An agent loop for verl in which each rollout has a sandbox from the served pool `sandbox`.

Name it in the file of `actor_rollout_ref.rollout.agent.agent_loop_config_path`. verl shows a tool's
errors to the model, but a loss is raised all the same when the rollout's block is left.
"""

import contextlib
from contextvars import ContextVar

import httpx
from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.function_tool import function_tool

from envpool_mgr_adapters.rollouts import RolloutLost, Service, pooled_reward, rollout

SANDBOX, RERUNS = Service("sandbox"), 2
sandbox_url = ContextVar("sandbox_url")


@function_tool
def add(number: int) -> str:
    """Adds a number to the sandbox's total.

    Args:
        number: How much.
    """
    return httpx.post(f"{sandbox_url.get()}/run", json={"add": number}, timeout=None).text


@pooled_reward(SANDBOX)
async def has_total(expected, server):
    return float((await server.post("/run", json={})).json()["total"] == expected)


@register("sandbox_agent")
class SandboxAgentLoop(ToolAgentLoop):
    async def run(self, sampling_params, **row):
        for _ in range(RERUNS):
            with contextlib.suppress(RolloutLost):
                return await self.run_once(sampling_params, row)
        return await self.run_once(sampling_params, row)

    async def run_once(self, sampling_params, row):
        async with rollout(SANDBOX) as server:
            sandbox_url.set(server.url)
            output = await super().run(sampling_params, **row)
            output.reward_score = await has_total(row["reward_model"]["ground_truth"])
        return output
