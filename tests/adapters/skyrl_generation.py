"""One batch of SkyRL's real generator, on a scripted engine. Usage: PROGRAM FOLDER STEP_WISE"""

import asyncio
import json
import sys
import typing
from unittest import mock

import skyrl_gym
import typing_extensions

from envpool_mgr import Pool
from envpool_mgr_adapters.skyrl import MaskLost, PooledTextEnv
from tests.support import language_model, services

# SkyRL is for Python 3.12, and on an older one pydantic refuses its TypedDicts.
with mock.patch.object(typing, "TypedDict", typing_extensions.TypedDict):
    from skyrl.train.config import GeneratorConfig, SkyRLGymConfig
    from skyrl.train.generators.base import TrajectoryID
    from skyrl.train.generators.skyrl_gym_generator import SkyRLGymGenerator

tokenizer = language_model.tokenizer()


class Engine:
    async def generate(self, request, model):
        ids = tokenizer.encode("Go.<|im_end|>")
        return {"responses": ["Go."], "response_ids": [ids], "stop_reasons": ["stop"]}

    async def finish_session(self, session_id):
        pass


class TwoTurns(PooledTextEnv):
    def __init__(self, env_config, extras):
        super().__init__(pool)
        self.x = extras["x"]

    def respond(self, action, server):
        self.turns += 1
        if self.turns == 1:
            more = [{"role": "user", "content": "More."}]
            return {"observations": more, "reward": 0.0, "done": False, "metadata": {}}
        if self.x is None:
            server.fail("the disk is full")
        reward = float(server.post("/work", json={"x": self.x or 0}).json()["y"])
        return {"observations": [], "reward": reward, "done": True, "metadata": {}}


class Generator(MaskLost, SkyRLGymGenerator):
    pass


skyrl_gym.register("two_turns", entry_point=TwoTurns)
config = GeneratorConfig(
    max_turns=2, max_input_length=999, step_wise_trajectories=sys.argv[2] == "True"
)
config.sampling_params.logprobs = None
with Pool(services.backend(sys.argv[1]), capacity=8, log_dir=sys.argv[1]) as pool:
    for kind in (SkyRLGymGenerator, Generator):
        batch = {
            "prompts": [[{"role": "user", "content": "Begin."}]] * 4,
            "env_classes": ["two_turns"] * 4,
            "env_extras": [{"x": x} for x in (1, None, 2, 9)],
            "trajectory_ids": [TrajectoryID(group, n) for n, group in enumerate("aaab")],
        }
        output = asyncio.run(kind(config, SkyRLGymConfig(), Engine(), tokenizer).generate(batch))
        print(json.dumps([list(map(sum, output[key])) for key in ("rewards", "loss_masks")]))
