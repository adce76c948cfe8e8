"""What is kept of a step, so that its replay can be verified."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest as hashed

from envpool_mgr._env.faults import Step
from envpool_mgr._pickling import dumps

_COPIED_BYTES = 4096

ResumeKey = Callable[[Any, dict[str, Any]], Any]
# Of the observation or the key, of the reward, and the two flags.
Digest = tuple[Any, Any, bool, bool]


class Digester:
    def __init__(self, key: ResumeKey | None, *, is_multi_agent: bool) -> None:
        self._key, self._is_multi_agent = key, is_multi_agent

    def of(self, step: Step) -> Digest:
        observation, reward, terminated, truncated, info = step
        if self._is_multi_agent:
            reward = [info.get(part) for part in ("rewards", "terminated", "truncated", "agents")]
            info = info["infos"]
        if self._key is not None:
            observation, reward = self._key(observation, info), None
        reward = reward if type(reward) is float else digest_of(reward)
        return digest_of(observation), reward, bool(terminated), bool(truncated)

    def difference(self, first: Digest, step: Step) -> str | None:
        """The first part in which the step differs, if it does."""
        names = ("resume_key" if self._key else "observation", "reward", "terminated", "truncated")
        for name, was, now in zip(names, first, self.of(step), strict=True):
            if was != now:
                return name + _path_to_difference(was, now)
        return None


def digest_of(value: Any) -> Any:
    """Containers keep their form, so that a difference can be named."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        # To copy a small array is quicker than to make a view of it.
        is_viewed = value.nbytes > _COPIED_BYTES and value.flags.c_contiguous
        return hashed(value.data if is_viewed else value.tobytes())
    if isinstance(value, numbers.Number | np.bool_ | None):
        return value if value == value else "NaN"
    if isinstance(value, Mapping):
        return {key: digest_of(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map(digest_of, value))
    if hasattr(value, "detach"):  # a tensor's pickle has its address in it
        return digest_of(value.detach().cpu().numpy())
    return hashed(dumps(value))


def _path_to_difference(was: Any, now: Any) -> str:
    if type(was) is not type(now) or not isinstance(was, dict | tuple):
        return ""
    was, now = (each if isinstance(each, dict) else dict(enumerate(each)) for each in (was, now))
    key = next(key for key in (*was, *now) if was.get(key, ...) != now.get(key, ...))
    return f"[{key!r}]{_path_to_difference(was.get(key), now.get(key))}"
