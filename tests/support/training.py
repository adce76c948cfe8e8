"""What the RLlib tests send to their runners."""

import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2

from envpool_mgr import FAULT_KEY


def small(config=None, *, runners=0, envs=1, **training):
    if config is None:
        config = PPOConfig().training(minibatch_size=50, num_epochs=1)
    return (
        config.env_runners(num_env_runners=runners, num_envs_per_env_runner=envs)
        .training(**{"train_batch_size_per_learner": 100, **training})
        .learners(num_learners=0)
        .rl_module(model_config={"fcnet_hiddens": [8]})
    )


def _by_agent(episode):
    return episode.agent_episodes.values() if hasattr(episode, "agent_episodes") else [episode]


def transitions(episodes, padding=0):
    """How many there are, and how many were invented. A real step changes the observation."""
    total = invented = 0
    for episode in (own for each in episodes for own in _by_agent(each)):
        observations, infos = episode.get_observations(), episode.get_infos()
        for t in range(len(episode) - padding):
            repeated = np.array_equal(observations[t], observations[t + 1])
            assert repeated == (FAULT_KEY in infos[t + 1])
            total, invented = total + 1, invented + repeated
    return np.array([total, invented])


class LearnerSpy(ConnectorV2):
    """Counts what reaches a local PPO learner."""

    def __call__(self, *, batch, episodes, **kwargs):
        # PPO has added one masked step to each chunk by now, for its value function.
        LearnerSpy.counted += transitions(episodes, padding=1)
        LearnerSpy.rewards.update(
            float(r) for each in episodes for own in _by_agent(each) for r in own.get_rewards()[:-1]
        )
        return batch

    @classmethod
    def on(cls, config):
        cls.counted, cls.rewards = np.zeros(2, int), set()
        return config.training(learner_connector=lambda *_: cls())


class UsersCallback(RLlibCallback):
    def on_episode_start(self, *, episode, **kwargs):
        episode.custom_data["mine"] = True

    def on_sample_end(self, *, samples, metrics_logger, **kwargs):
        assert all(chunk.custom_data["mine"] for chunk in samples)
        metrics_logger.log_value("invented_seen", int(transitions(samples)[1]), reduce="sum")
