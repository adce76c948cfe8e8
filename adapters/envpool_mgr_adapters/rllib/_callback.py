"""Takes invented transitions out of samples, and counts faults.

Checkpoints name this module and its class, so neither may move.
"""

from __future__ import annotations

import math
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from envpool_mgr import FAULT_KEY
from envpool_mgr.extend import FAULT_KINDS
from envpool_mgr_adapters.rllib import _registry

_KEY = "envpool"


class FaultCallback(RLlibCallback):
    """Removes each fault's invented step on the runner, ahead of learner and replay buffer.

    `configure` adds it. It also works alone, on any `ResilientEnv`: list it before callbacks that
    read samples. It logs these under `result["env_runners"]["envpool"]`:

    - `faults`, `faults_lifetime`, and `faults_by_kind[kind]`: steps that met a fault.
    - `episode_return_mean`, `episode_len_mean`: over episodes that no fault cut short.
    """

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        _registry.keep_spaces(algorithm)

    def on_episode_end(
        self,
        *,
        episode: Any,
        prev_episode_chunks: list[Any] | None = None,
        env_runner: Any = None,
        metrics_logger: Any = None,
        **kwargs: Any,
    ) -> None:
        if _was_cut(episode):
            return
        chunks, config = [*(prev_episode_chunks or ()), episode], env_runner.config
        # RLlib's own window, which the runners share.
        window = math.ceil(
            config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1)
        )
        total = sum(chunk.get_return() for chunk in chunks)
        metrics_logger.log_value((_KEY, "episode_return_mean"), total, window=max(1, window))
        metrics_logger.log_value((_KEY, "episode_len_mean"), episode.t, window=max(1, window))

    def on_sample_end(self, *, samples: Any, metrics_logger: Any = None, **kwargs: Any) -> None:
        kinds = [kind for chunk in samples if (kind := _fault_of(chunk))]
        metrics_logger.log_value((_KEY, "faults"), len(kinds), reduce="sum")
        metrics_logger.log_value((_KEY, "faults_lifetime"), len(kinds), reduce="lifetime_sum")
        for kind in FAULT_KINDS:
            metrics_logger.log_value(
                (_KEY, "faults_by_kind", kind), kinds.count(kind), reduce="sum"
            )
        # In place, since the runner returns this list. An empty chunk would crash PPO.
        samples[:] = [
            _without_last_step(chunk) if _was_cut(chunk) else chunk
            for chunk in samples
            if not (_was_cut(chunk) and len(chunk) == 1)
        ]


def _fault_of(chunk: SingleAgentEpisode) -> str | None:
    kind = chunk.get_infos(-1).get(FAULT_KEY) if chunk.is_done else None
    return None if kind is None else str(kind)


def _was_cut(chunk: SingleAgentEpisode) -> bool:
    # A penalised step is terminated, and real.
    return not chunk.is_terminated and _fault_of(chunk) is not None


def _without_last_step(chunk: SingleAgentEpisode) -> SingleAgentEpisode:
    shorter = chunk[: len(chunk) - 1]
    # Slicing clears both.
    shorter.is_truncated = True
    shorter.custom_data.update(chunk.custom_data)
    return shorter
