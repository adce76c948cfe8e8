"""The real `GRPOTrainer`, with a tiny random model whose tool calls are scripted."""

import json

import pytest

pytest.importorskip("trl")

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from envpool_mgr import ConfigError, PoolUnavailable
from envpool_mgr_adapters._rollouts import LOST_METRIC
from envpool_mgr_adapters.trl import (
    PooledEnvironment,
    PooledGRPOTrainer,
    Server,
    Service,
    pooled_reward,
)
from tests.support import kill, language_model, services, until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def train(folder, calls, kind=PooledGRPOTrainer, between=lambda: None, **options):
    """One step on a group with a row for each call. Returns the trainer."""
    tokenizer = language_model.tokenizer()

    class Scripted(kind):
        turns = 0

        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            self.turns += 1
            between()
            texts = [json.dumps({"name": "add", "arguments": call}) for call in calls]
            texts = [f"<tool_call>\n{text}\n</tool_call>" for text in texts]
            texts = texts if self.turns == 1 and self.environments else ["Done."] * len(prompt_ids)
            return [tokenizer.encode(f"{text}<|im_end|>") for text in texts], None, None

    rows = {"per_device_train_batch_size": len(calls), "num_generations": len(calls)}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    trainer = Scripted(
        language_model.model(),
        args=GRPOConfig(
            folder, max_steps=1, scale_rewards="none", logging_steps=1, **rows, **quiet
        ),
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(
            [{"prompt": [{"role": "user", "content": "Add."}], "x": 2}]
        ),
        **options,
    )
    trainer.train()
    return trainer


def advantages(trainer):
    return list(trainer._logs["advantages"])


def constant(completions, **columns):
    return [1.0] * len(completions)


def sandbox_on(pool):
    class Sandbox(PooledEnvironment):
        service = Service(pool)

        def reset(self, server, x, **row):
            super().reset()
            self.job = {"session": str(id(self))}
            server.post("/sandbox", json={**self.job, "add": x})

        async def add(self, server: Server, number: int, do: str = "") -> str:
            """Adds a number to the total.

            Args:
                server: Not for the model.
                number: How much.
                do: How to fail.
            """
            if do == "outage":
                return server.fail("the disk is full")
            return (
                await server.post("/sandbox", json={**self.job, "add": number, "do": do})
            ).text()

        def get_reward(self, server):
            return server.post("/sandbox", json={**self.job, "add": 0}).json()["total"]

    return Sandbox


def test_tools_resume_and_a_lost_row_is_out_of_the_baseline(make_pool, tmp_path):
    pool, once = make_pool(services.backend(tmp_path), size=3, capacity=4), iter([kill])
    calls = [{"number": 1}, {"number": 5}, {"number": 3, "do": "outage"}, {"number": 3}]

    def busiest():
        return max(pool.status().slots, key=lambda slot: len(slot.holders))

    trainer = train(
        tmp_path,
        calls,
        between=lambda: [harm(busiest().pid) for harm in once],
        environment_factory=sandbox_on(pool),
        reward_funcs=constant,
    )
    assert advantages(trainer) == [-2, 2, 0, 0]
    assert trainer.state.log_history[0][LOST_METRIC] == 0.25
    assert "server" not in str(trainer._logs["prompt"][0])
    until(lambda: pool.status().counts.resumes["resumed"] and not pool.status().leases)


def test_a_call_that_kills_its_sandbox_is_scored(make_pool, tmp_path):
    pool = make_pool(services.backend(tmp_path), size=4)
    calls = [{"number": 2}, {"number": 2, "do": "exit"}]
    trainer = train(tmp_path, calls, environment_factory=sandbox_on(pool))
    assert advantages(trainer) == [1, -1]
    assert "brings down" in str(trainer._logs["completion"][1])


@pytest.mark.long
def test_a_reward_on_the_pool_of_the_tools_is_graded_on_each_rows_instance(make_pool, tmp_path):
    pool = make_pool(services.backend(tmp_path), size=3)

    @pooled_reward(Service(pool), penalty=-10)
    def total(server, environment):
        said = server.post("/sandbox", json={**environment.job, "add": 0}).json()["total"]
        server.post("/work", json={"do": "exit" if said == 4 else ""})
        return said

    calls = [{"number": 1}, {"number": 2}, {"number": 5}]
    trainer = train(tmp_path, calls, environment_factory=sandbox_on(pool), reward_funcs=total)
    assert list(trainer._logs["rewards"]["total"]) == [3, -10, 7]


def test_a_reward_whose_first_rows_are_all_refused_raises(make_pool, tmp_path):
    @pooled_reward(make_pool(services.backend(tmp_path)))
    def judged(server):
        return server.post("/work", json={"status": 422}).json()["y"]

    with pytest.raises(PoolUnavailable, match="status 422"):
        judged(completions=["a", "b"])


def test_too_small_a_pool_is_refused_at_once(make_pool, tmp_path):
    with pytest.raises(ConfigError, match="has room for 1"):
        train(
            tmp_path,
            [{}] * 2,
            environment_factory=sandbox_on(make_pool(services.backend(tmp_path))),
        )


@pytest.mark.parametrize(
    ("kind", "expected"), [(GRPOTrainer, [-1.5, 0.5, 0.5, 0.5]), (PooledGRPOTrainer, [0] * 4)]
)
def test_a_row_that_cannot_be_scored_beside_another_reward(
    make_pool, tmp_path, caplog, kind, expected
):
    pool = make_pool(services.backend(tmp_path), size=3, capacity=4)
    (tmp_path / f"fail-{services.pids(pool)[0]}").write_text("500")

    @pooled_reward(pool)
    async def judged(server, completion, x):
        job = {"x": x / 2, "status": 422 if completion[0].get("is_odd") else 200}
        return (await server.post("/work", json=job)).json().get("y", 0)

    def marks_the_first(completions, **columns):
        completions[0][0]["is_odd"] = True
        return constant(completions)

    trainer = train(tmp_path, [{}] * 4, kind, reward_funcs=[marks_the_first, judged])
    assert advantages(trainer) == expected
    assert ("Use PooledGRPOTrainer" in caplog.text) == (kind is GRPOTrainer)
