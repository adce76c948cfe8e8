"""Has the monitors and trainers around a wrapper leave out what a fault has cut or invented."""

from __future__ import annotations

import functools
import importlib
import logging
import sys
from typing import Any

import numpy as np
from gymnasium import wrappers

from envpool_mgr._env.faults import FAULT_KEY

_ADAPTERS = {"stable_baselines3": "sb3", "torchrl": "torchrl"}


def adapt_what_is_imported() -> None:
    """To import a trainer's adapter is enough, and changes nothing until there is a fault."""
    _correct_statistics()
    if (buffer := getattr(sys.modules.get("tianshou.data"), "ReplayBuffer", None)) is not None:
        _correct_tianshou(buffer)
    for trainer in _ADAPTERS.keys() & sys.modules.keys():
        _import_adapter(_ADAPTERS[trainer])


@functools.cache
def _import_adapter(name: str) -> None:
    try:
        importlib.import_module(f"envpool_mgr_adapters.{name}")
    except ImportError as error:
        message = "The adapter for %s cannot be imported, so it would learn invented steps: %s"
        logging.getLogger("envpool_mgr.env").warning(message, name, error)


@functools.cache
def _correct_statistics() -> None:
    """Changes Gymnasium's two recorders, for steps with our key in their info and no others."""
    for kind in (wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics):
        kind.step = _corrected(kind.step)  # type: ignore[method-assign]


@functools.cache
def _correct_tianshou(kind: Any) -> None:
    """Its buffer has None where an info lacks our key, and its trainers take that for a NaN."""

    def hasnull(buffer: Any) -> bool:
        batch = buffer[:]
        if hasattr(info := batch.get("info"), "pop"):
            info.pop(FAULT_KEY, None)
        return bool(batch.hasnull())

    kind.hasnull = hasnull


def _corrected(step: Any) -> Any:
    @functools.wraps(step)
    def corrected(self: Any, action: Any) -> Any:
        result = _, _, terminated, truncated, info = step(self, action)
        marks = info.get("final_info", info)
        if isinstance(marks, dict) and FAULT_KEY in marks:
            is_cut = np.logical_not(terminated) & marks.get(f"_{FAULT_KEY}", True)
            _take_back(self, info, np.logical_or(terminated, truncated), is_cut)
        return result

    return corrected


def _take_back(recorder: Any, info: dict[str, Any], has_ended: Any, is_cut: Any) -> None:
    key, were_cut = recorder._stats_key, np.atleast_1d(is_cut)[np.atleast_1d(has_ended)]
    for queue in (recorder.time_queue, recorder.return_queue, recorder.length_queue):
        latest = [(queue.pop(), was_cut) for was_cut in were_cut[::-1][: len(queue)]]
        queue.extend(value for value, was_cut in reversed(latest) if not was_cut)
    recorder.episode_count -= int(were_cut.sum())
    if were_cut.all():
        info.pop(key, None), info.pop(f"_{key}", None)
    elif were_cut.any():
        info[key] = {name: np.where(is_cut, 0, row) for name, row in info[key].items()}
        info[f"_{key}"] = has_ended & ~is_cut
