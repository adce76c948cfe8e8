"""Runs the example's agent loop in verl, on a scripted engine that kills the sandbox once."""

import asyncio
import json

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import DictConfigWrap, ToolListWrap
from verl.tools.function_tool import get_function_tool
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.workers.rollout.replica import TokenOutput
from verl_agent_loop import SandboxAgentLoop

from envpool_mgr import Pool
from tests.support import kill, language_model

TOKENIZER = language_model.tokenizer()
TURNS = {"max_user_turns": 9, "max_assistant_turns": 9, "max_parallel_calls": 1, "format": "hermes"}
TURNS |= {"max_tool_response_length": 200, "tool_response_truncate_side": "left"}
ROLLOUT = {"prompt_length": 4000, "response_length": 4000, "full_determinism": False}


class Engine:
    """It stands in for vLLM."""

    def __init__(self, numbers):
        self.numbers, self.turns = numbers, 0

    async def generate(self, **_):
        self.turns += 1
        if self.turns == 2:
            kill(next(slot.pid for slot in Pool.connect("sandbox").status().slots if slot.holders))
        text = "Done."
        if self.turns <= len(self.numbers):
            call = {"name": "add", "arguments": {"number": self.numbers[self.turns - 1]}}
            text = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
        return TokenOutput(token_ids=TOKENIZER.encode(f"{text}<|im_end|>"))


async def play(numbers):
    config = {"actor_rollout_ref": {"rollout": {**ROLLOUT, "multi_turn": TURNS}}}
    loop = SandboxAgentLoop(
        *(DictConfigWrap(OmegaConf.create(config)), engine := Engine(numbers), TOKENIZER, None),
        *(RLHFDataset, DictConfigWrap(OmegaConf.create({})), "qwen3"),
        tools=ToolListWrap([get_function_tool("add")]),
    )
    prompt = [{"role": "user", "content": "Reach 5."}]
    output = await loop.run({}, raw_prompt=prompt, reward_model={"ground_truth": 5})
    return [output.reward_score, engine.turns, "rror" in TOKENIZER.decode(output.response_ids)]


print("results:", json.dumps([asyncio.run(play(numbers)) for numbers in ([2, 3], [2, 2])]))
