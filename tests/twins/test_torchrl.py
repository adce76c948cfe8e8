"""Scripts for TorchRL, whose collectors get no postproc."""

import gymnasium as gym
import pytest

pytest.importorskip("torchrl")

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import CatFrames, GymWrapper, ParallelEnv, RewardSum, SerialEnv, StepCounter

from envpool_mgr import ResilientEnv
from envpool_mgr_adapters.torchrl import ResilientTorchEnv
from tests.twins.harness import twins

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def costly(*values):
    return pytest.param(*values, marks=[pytest.mark.long, pytest.mark.timeout(600)])


def train(run, collector, policy):
    """It nudges the policy by each batch, and logs returns as TorchRL's own examples do."""
    try:
        for batch in collector:
            after = batch["next"]
            run.setting("shape", (batch.shape, batch.names))
            run.setting("steps with no reward", int((after["reward"] == 0).sum()))
            ended = after[after["done"][..., 0]]
            for episode in zip(ended["episode_reward"], ended["step_count"], strict=True):
                run.episode(*episode)
            policy.module.bias.data += 0.01 * after["reward"].mean()
            collector.update_policy_weights_()
            run.score("observations", batch["observation"].numpy())
    finally:
        collector.shutdown()


@pytest.mark.parametrize("layout", ["one", "serial", costly("parallel"), costly("workers")])
def test_a_collector_with_reward_sum_and_stacked_frames(tmp_path, layout):
    def script(run):
        witness, is_bare = run.witness, run.way == "bare"

        def pendulum():
            return witness(gym.make("Pendulum-v1", max_episode_steps=8))

        def wrapped():
            if layout == "one":
                return GymWrapper(pendulum() if is_bare else ResilientEnv(pendulum))
            return GymWrapper(pendulum()) if is_bare else ResilientTorchEnv(pendulum)

        def make():
            kind = {"serial": SerialEnv, "parallel": ParallelEnv}.get(layout)
            env = (kind(2, wrapped) if kind else wrapped()).append_transform(RewardSum())
            env.set_seed(0)
            stacked = CatFrames(2, -1, in_keys=["observation"])
            return env.append_transform(StepCounter()).append_transform(stacked)

        torch.manual_seed(0)
        policy = TensorDictModule(torch.nn.Linear(6, 1), "observation", "action")
        sizes = {"frames_per_batch": 40, "total_frames": 120}
        if layout == "workers":
            train(run, MultiSyncCollector([make] * 2, policy, **sizes), policy)
        else:
            train(run, Collector(make(), policy, **sizes), policy)

    # While one env of a batch makes up for its cut episode, its siblings' steps are not kept.
    twins(script, tmp_path, kills=(13, 22), counts_every_episode=layout in ("one", "workers"))
