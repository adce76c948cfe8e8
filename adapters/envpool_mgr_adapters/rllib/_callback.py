"""Takes invented transitions out of samples, and counts faults.

Checkpoints name this module and its class, so neither may move.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from envpool_mgr import FAULT_KEY, ResilientEnv
from envpool_mgr._for_adapters import FAULT_KINDS, require_private
from envpool_mgr_adapters._time_lost import TimeLost
from envpool_mgr_adapters.rllib import _registry
from envpool_mgr_adapters.rllib._multi_agent import PENALISED_KEY, GuardedMultiAgentEnv

_KEY = "envpool"
# The beginnings and the ends of the periods that runners have lost, in turn.
_MOMENTS = "lost_moments"


class FaultCallback(RLlibCallback):
    """Removes each fault's invented step on the runner, ahead of learner and replay buffer.

    It also keeps the episodes that faults have cut out of RLlib's own returns and lengths.
    `configure` adds it. It also works alone, on any `ResilientEnv`: list it before callbacks that
    read samples. It logs these under `result["env_runners"]["envpool"]`:

    - `seconds_lost`, `seconds_lost_lifetime`: for how long a runner has stood still in its envs.
    - `faults`, `faults_lifetime`, and `faults_by_kind[kind]`: steps that met a fault.
    - `episode_return_mean`, `episode_len_mean`: over episodes that no fault cut short.
    """

    @functools.cached_property
    def _time_lost(self) -> TimeLost:
        """A runner's callback takes its envs' news, and the algorithm's adds them up."""
        return TimeLost()

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        _registry.check_room(algorithm.config)
        _registry.keep_spaces(algorithm)

    def on_environment_created(self, *, env: Any, **kwargs: Any) -> None:
        for guarded in _guarded_in(env):
            guarded.take_charge_of_faults()
        self._time_lost.news(lambda after: ())  # from now on

    def on_train_result(self, *, result: Any, **kwargs: Any) -> None:
        before = self._time_lost.seconds
        for part in (result, result.get("evaluation", {})):
            moments = part.get("env_runners", {}).get(_KEY, {}).pop(_MOMENTS, None)
            if isinstance(moments, list):  # RLlib shows an empty series as NaN
                self._time_lost.add(zip(moments[::2], moments[1::2], strict=True))
        ours = result.setdefault("env_runners", {}).setdefault(_KEY, {})
        ours["seconds_lost"] = self._time_lost.seconds - before
        ours["seconds_lost_lifetime"] = self._time_lost.seconds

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
        length = episode.env_t if isinstance(episode, MultiAgentEpisode) else episode.t
        total = sum(chunk.get_return() for chunk in chunks)
        metrics_logger.log_value((_KEY, "episode_return_mean"), total, window=max(1, window))
        metrics_logger.log_value((_KEY, "episode_len_mean"), length, window=max(1, window))

    def on_sample_end(
        self, *, samples: Any, env_runner: Any = None, metrics_logger: Any = None, **kwargs: Any
    ) -> None:
        _leave_out_of_metrics(env_runner, {chunk.id_ for chunk in samples if _was_cut(chunk)})
        kinds = [kind for chunk in samples if (kind := _fault_of(chunk))]
        metrics_logger.log_value((_KEY, "faults"), len(kinds), reduce="sum")
        metrics_logger.log_value((_KEY, "faults_lifetime"), len(kinds), reduce="lifetime_sum")
        for kind in FAULT_KINDS:
            metrics_logger.log_value(
                (_KEY, "faults_by_kind", kind), kinds.count(kind), reduce="sum"
            )
        # To sum their seconds would count an outage once for each runner.
        envs = _guarded_in(env_runner.env)
        for period in self._time_lost.news(lambda after: (e._lost_periods(after) for e in envs)):
            for moment in period:
                metrics_logger.log_value((_KEY, _MOMENTS), moment, reduce="item_series")
        # In place, since the runner returns this list. An empty chunk would crash PPO.
        samples[:] = [
            _without_last_step(chunk) if _was_cut(chunk) else chunk
            for chunk in samples
            if not (_was_cut(chunk) and len(chunk) == 1)
        ]


def _guarded_in(vector: Any) -> list[ResilientEnv]:
    cores = (each.unwrapped for each in getattr(vector.unwrapped, "envs", ()))
    found = (core._guard.env if isinstance(core, GuardedMultiAgentEnv) else core for core in cores)
    return [env for env in found if isinstance(env, ResilientEnv)]


def _leave_out_of_metrics(runner: Any, ids: set[str]) -> None:
    """RLlib takes `episode_return_mean` and its siblings from these, when it is next asked."""
    require_private(runner, "_ongoing_episodes_for_metrics", "ray")
    done = runner._done_episodes_for_metrics
    done[:] = [episode for episode in done if episode.id_ not in ids]
    for each in ids:
        runner._ongoing_episodes_for_metrics.pop(each, None)


def _fault_info(chunk: Any) -> Mapping[str, Any]:
    """The info of its last step, if that met a fault."""
    parts = chunk.agent_episodes.values() if isinstance(chunk, MultiAgentEpisode) else [chunk]
    infos = (part.get_infos(-1) or {} for part in parts if part.is_done)
    return next((info for info in infos if FAULT_KEY in info), {})


def _fault_of(chunk: Any) -> str | None:
    return str(info[FAULT_KEY]) if (info := _fault_info(chunk)) else None


def _was_cut(chunk: Any) -> bool:
    # A penalised step is terminated, and real.
    info, is_single = _fault_info(chunk), isinstance(chunk, SingleAgentEpisode)
    return bool(info) and not (chunk.is_terminated if is_single else PENALISED_KEY in info)


def _without_agents_last_steps(chunk: MultiAgentEpisode) -> MultiAgentEpisode:
    # Its own slicing loses infos and flags, and fails on agents that take turns.
    shorter = copy.copy(chunk)
    shorter.env_t, shorter.is_terminated, shorter.is_truncated = chunk.env_t - 1, False, True
    shorter.agent_episodes, shorter.env_t_to_agent_t = {}, copy.deepcopy(chunk.env_t_to_agent_t)
    for agent, own in chunk.agent_episodes.items():
        if not _fault_info(own):
            shorter.agent_episodes[agent] = own
        elif len(own) > 1:
            shorter.agent_episodes[agent] = _without_last_step(own)
        shorter.env_t_to_agent_t[agent].pop()
    return shorter


def _without_last_step(chunk: Any) -> Any:
    if isinstance(chunk, MultiAgentEpisode):
        return _without_agents_last_steps(chunk)
    shorter = chunk[: len(chunk) - 1]
    # Slicing clears all of these.
    shorter.is_truncated = True
    for name in ("agent_id", "module_id", "multi_agent_episode_id"):
        setattr(shorter, name, getattr(chunk, name))
    shorter.custom_data.update(chunk.custom_data)
    return shorter
