"""An Inspect task whose MCP server is killed in the middle of each sample. It needs `inspect-ai`.

The model is scripted. It exits with 1 unless every sample is right.
"""

import sys
import tempfile
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import exact
from inspect_ai.solver import solver
from inspect_ai.tool import mcp_connection, mcp_server_http

from envpool_mgr import Command, Pool, TcpProbe
from envpool_mgr.testing import FaultInjector
from envpool_mgr_adapters.rollouts import Service, rollout

SAMPLES = {"1 2 3": "6", "10 -1 20": "30", "5 5 5": "15"}


@solver
def with_own_server(service):
    """This is all that a task needs. If a rollout is lost, its sample gets an error."""

    async def solve(state, generate):
        async with rollout(service) as server:
            mcp = mcp_server_http(url=f"{server.url}/mcp", timeout=300)
            async with mcp_connection(mcp):
                state.tools = await mcp.tools()
                return await generate(state)

    return solve


def scripted_model(before_last_call):
    """Adds each number of the prompt, and then answers with the last total."""

    def answer(messages, *_):
        numbers, said = messages[0].text.split(), [m for m in messages if m.role == "tool"]
        if len(said) == len(numbers) - 1:
            before_last_call()
        if len(said) < len(numbers):
            output = ModelOutput.for_tool_call(
                "scripted", "add", {"number": int(numbers[len(said)])}
            )
        else:
            output = ModelOutput.from_content("scripted", said[-1].text)
        output.usage = ModelUsage()  # or Inspect would fetch a tokenizer to count with
        return output

    return get_model("mockllm/scripted", custom_outputs=answer)


def main():
    argv = [sys.executable, Path(__file__).with_name("tally_server.py"), "{port}"]
    with (
        Pool(Command(argv, probe=TcpProbe()), size=2) as pool,
        tempfile.TemporaryDirectory() as logs,
    ):

        def kill():
            FaultInjector(pool).kill(next(s.slot for s in pool.status().slots if s.holders))

        task = inspect_ai.Task(
            dataset=[Sample(input=numbers, target=total) for numbers, total in SAMPLES.items()],
            solver=with_own_server(Service(pool)),
            scorer=exact(),
        )
        options = {"max_samples": 1, "retry_on_error": 2, "display": "none", "log_dir": logs}
        [log] = inspect_ai.eval(task, scripted_model(kill), **options)
        answers = [sample.output.completion for sample in log.samples]
        reruns = sum(len(sample.error_retries or ()) for sample in log.samples)
        resumed = pool.status().counts.resumes["resumed"]
        print(f"Answers: {answers}. Resumed: {resumed}. Reruns: {reruns}.")
    if answers != list(SAMPLES.values()):
        sys.exit(f"They should be {list(SAMPLES.values())}. {log.error or ''}")


if __name__ == "__main__":
    main()
