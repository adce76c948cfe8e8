"""Tianshou has no adapter: each of its factories returns a guarded env."""

import sys
from pathlib import Path

import gymnasium as gym
import pytest

from tests.twins.harness import twins

pytestmark = [pytest.mark.long, pytest.mark.timeout(400), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    if not (folder := Path(sys.prefix, "tianshou/tianshou")).exists():
        pytest.skip("`make test-long` installs Tianshou, on Python 3.11 or newer")
    monkeypatch.syspath_prepend(folder.parent)


def cartpoles(run, seed):
    from tianshou.env import DummyVectorEnv

    witness = run.witness

    def make():
        return gym.wrappers.RecordEpisodeStatistics(witness(gym.make("CartPole-v1")))

    envs = DummyVectorEnv([lambda: run.env(make)] * 2)
    envs.seed(seed)
    return envs


def dqn():
    import torch
    from tianshou.algorithm import DQN
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.utils.net.common import Net

    torch.manual_seed(0)
    actions = gym.spaces.Discrete(2, seed=0)
    net = Net(state_shape=4, action_shape=2, hidden_sizes=[8])
    policy = DiscreteQLearningPolicy(model=net, action_space=actions, eps_training=0.3)
    return DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), target_update_freq=10)


def test_dqn_with_a_curriculum_an_evaluation_and_a_checkpoint(tmp_path):
    def script(run):
        import torch
        from tianshou.data import Collector, VectorReplayBuffer
        from tianshou.trainer import OffPolicyTrainerParams

        algorithm, envs, buffer = dqn(), cartpoles(run, 0), VectorReplayBuffer(500, 2)
        envs.set_env_attr("length", 1.0)
        result = algorithm.run_training(
            OffPolicyTrainerParams(
                training_collector=Collector(algorithm, envs, buffer, exploration_noise=True),
                test_collector=Collector(algorithm, cartpoles(run, 10)),
                max_epochs=2,
                epoch_num_steps=60,
                collection_step_num_env_steps=20,
                test_step_num_episodes=2,
                update_step_num_gradient_steps_per_sample=0.1,
                batch_size=8,
                save_best_fn=lambda best: torch.save(best.policy.state_dict(), "best.pth"),
                show_progress=False,
                verbose=False,
            )
        )
        run.setting("lengths", envs.get_env_attr("length"))
        run.setting("steps", len(buffer))
        run.score("best", (result.best_reward, dict(torch.load("best.pth"))))
        run.score("buffer", (buffer.obs, buffer.act, buffer.rew, buffer.terminated))

    twins(script, tmp_path, kills=(45,))


def test_an_evaluation_by_the_monitor_inside_each_env(tmp_path):
    """The collector's own `returns` count a cut episode as a short one."""

    def script(run):
        from tianshou.data import Collector

        envs = cartpoles(run, 0)
        stats = Collector(dqn(), envs).collect(n_episode=6, reset_before_collect=True)
        run.score("returns", (stats.returns, stats.lens))
        for worker in envs.workers:
            for score in worker.env.get_wrapper_attr("return_queue"):
                run.episode(score)

    twins(script, tmp_path, kills=(14,))
