"""Has a collector gather further steps in place of an episode that a fault has cut."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torchrl import logger
from torchrl.collectors import Collector

from envpool_mgr import FAULT_KEY, ConfigError, FaultBudgetExceeded
from envpool_mgr._for_adapters import require_private
from envpool_mgr_adapters._patching import patch_method
from envpool_mgr_adapters._time_lost import TimeLost
from envpool_mgr_adapters.torchrl._batches import DropInventedSteps, invented_in
from envpool_mgr_adapters.torchrl._env import FaultReader

_MOST_ROUNDS = 100
# With these, `rollout` takes its steps, and does nothing that belongs to a batch's start or end.
_STEPS_ONLY = {
    "_truncated_keys": (),
    "_use_buffers": False,
    "interruptor": None,
    "pre_collect_hook": None,
    "reset_at_each_iter": False,
}
_lost = weakref.WeakKeyDictionary[Any, TimeLost]()


def install() -> None:
    patch_method(Collector, "rollout", _rollout)


def _rollout(own: Callable[[Any], Any], collector: Any) -> Any:
    if FAULT_KEY not in collector.env.observation_spec.keys():  # noqa: SIM118  (it is no dict)
        return own(collector)
    FaultReader.has_collector = True
    lost = _lost.setdefault(collector, TimeLost())
    batch = _full_batch(own, collector)
    if news := lost.news(lambda after: [env._lost_periods(after) for env in FaultReader.envs]):
        lost.add(news)
        logger.info("envpool/seconds_lost: %.1f", lost.seconds)
    return batch


def _full_batch(own: Callable[[Any], Any], collector: Any) -> Any:
    if collector.replay_buffer is not None and not collector.extend_buffer:
        raise ConfigError(
            "This collector stores each step at once, and so would store one that a fault has "
            "invented. Give it extend_buffer=True."
        )
    batch = own(collector)
    if isinstance(collector.postproc, DropInventedSteps) or not invented_in(batch).any():
        return batch

    length, rows = batch.shape[-1], [_without_cut_episodes(row) for row in _rows_of(batch)]
    if collector.trajs_per_batch is not None:  # it sorts the steps into whole episodes anyway
        return torch.cat(rows)
    for _ in range(_MOST_ROUNDS):
        if (missing := length - min(map(len, rows))) <= 0:
            break
        more = _rows_of(_take_steps(own, collector, missing))
        rows = [_without_cut_episodes(torch.cat(pair)) for pair in zip(rows, more, strict=True)]
    else:
        raise FaultBudgetExceeded(
            f"Faults have cut episodes {_MOST_ROUNDS} times before one batch was full. To learn "
            "from cut episodes too, give the collector postproc=DropInventedSteps()."
        )
    # The envs step together, so the others have taken steps for which the batch has no room.
    collector._start_new_trajectories(torch.tensor([len(row) > length for row in rows]))
    full: Any = torch.stack([row[:length] for row in rows]).reshape(batch.shape)
    return batch.update_(full) if collector._use_buffers else full.refine_names(*batch.names)


def _rows_of(batch: Any) -> list[Any]:
    """A copy of each env's steps."""
    steps = batch.contiguous().clone()
    steps.names = None
    return list(steps.reshape(-1, batch.shape[-1]).unbind(0))


def _without_cut_episodes(row: Any) -> Any:
    """To keep their real steps, one would have to mark an ending, which scripts would count."""
    ends = row["next", "done"].flatten()
    episodes = ends.cumsum(0) - ends.long()
    return row[~torch.isin(episodes, episodes[invented_in(row).flatten()])]


def _take_steps(own: Callable[[Any], Any], collector: Any, steps: int) -> Any:
    settings = {**_STEPS_ONLY, "frames_per_batch": steps}
    for name in settings:
        require_private(collector, name, "torchrl")
    before = {name: getattr(collector, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(collector, name, value)
        return own(collector)
    finally:
        for name, value in before.items():
            setattr(collector, name, value)
