"""What our two Gymnasium vector envs have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from envpool_mgr._env.group import EnvGroup
from envpool_mgr._errors import ConfigError

if TYPE_CHECKING:
    from typing_extensions import Self

    from envpool_mgr._observe.server import MetricsServer


class GuardedVector(VectorEnv[Any, Any, Any], ABC):
    single_observation_space: gym.Space[Any]
    single_action_space: gym.Space[Any]
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    closed = True  # until there is something to close

    @abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]: ...

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def serve_metrics(
        self, port: int = 0, *, host: str = "127.0.0.1", token: str | None = None
    ) -> str:
        """Serves the envs' Prometheus page, or their pool's, until `close`. Returns the URL."""
        from envpool_mgr._observe.server import MetricsServer

        self._servers.append(MetricsServer(self._group.status, port=port, host=host, token=token))
        return self._servers[-1].url

    def close_extras(self, **kwargs: Any) -> None:
        while self._servers:
            self._servers.pop().close()
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Gymnasium's would block in the collector. Each env ends its own process."""

    def _open(self, group: EnvGroup) -> None:
        self._group, self.closed = group, False
        self._servers: list[MetricsServer] = []

    def _one_for_each(self, values: Any) -> Sequence[Any]:
        if not isinstance(values, list | tuple):
            return [values] * self.num_envs
        self._check_length(len(values), "values")
        return values

    def _check_length(self, length: int, what: str) -> None:
        if length != self.num_envs:
            raise ConfigError(f"There are {self.num_envs} envs, but {length} {what}.")

    def _checked_mask(self, given: Any, has_begun: bool) -> np.ndarray[Any, Any]:
        mask = np.asarray(given)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise ConfigError(f"reset_mask must be {self.num_envs} booleans; got {mask!r}.")
        if not has_begun and not mask.all():
            raise gym.error.ResetNeeded("The first reset must be of every env.")
        return mask
