"""Contains a lost server within its episode, since one exception aborts SkyRL's whole step."""

from __future__ import annotations

import abc
import logging
import weakref
from collections.abc import Callable
from typing import Any

from envpool_mgr import FAULT_KEY, Pool
from envpool_mgr._for_adapters import needs_extra, seconds
from envpool_mgr_adapters._rollouts import (
    LOST_METRIC,
    BlockingServer,
    Lost,
    Service,
    as_service,
    background,
)

with needs_extra("skyrl"):
    from skyrl_gym.envs.base_text_env import BaseTextEnv

logger = logging.getLogger("envpool_mgr.skyrl")

Conversation = list[dict[str, str]]


class PooledTextEnv(BaseTextEnv, abc.ABC):  # type: ignore[misc]
    """Write `respond`, and `begin` if you need it, in place of `step` and `init`.

    An episode keeps one instance until it is done, fails, is closed or is dropped. After a loss
    `step` gives `done`, a reward of 0 and `metadata["envpool_fault"]`, and `MaskLost` masks it.

    Args:
        service: The servers.
        step_timeout: Seconds for one call of `respond` or `begin`.
        idle_timeout: An episode that gets no step for so long gives its instance back.
    """

    def __init__(
        self, service: Service | Pool, *, step_timeout: float = 600.0, idle_timeout: float = 3600.0
    ) -> None:
        super().__init__()
        self._service = as_service(service)
        self._step_timeout = seconds("step_timeout", step_timeout)
        self._idle_timeout = seconds("idle_timeout", idle_timeout)
        self._episode: background.Episode | None = None
        self._is_lost = False

    def begin(self, prompt: Conversation, server: BlockingServer) -> tuple[Conversation, Any]:
        """Sets the server up for an episode, and returns what `init` would."""
        return prompt, {}

    @abc.abstractmethod
    def respond(self, action: str, server: BlockingServer) -> Any:
        """Returns what `step` would."""

    def init(self, prompt: Conversation) -> Any:
        self.close()
        self._episode, self._is_lost = None, False
        try:
            return self._call(self.begin, prompt=prompt)
        except Lost:
            return prompt, self._marker()

    def step(self, action: str) -> Any:
        try:
            output = self._call(self.respond, action=action)
        except Lost:
            return {"observations": [], "reward": 0.0, "done": True, "metadata": self._marker()}
        if output["done"]:
            self.close()
        return output

    def close(self) -> None:
        if self._episode is not None:
            background.run(self._episode.end())

    def get_metrics(self) -> dict[str, Any]:
        return {LOST_METRIC: float(self._is_lost)}

    def _call(self, function: Callable[..., Any], **arguments: Any) -> Any:
        if self._episode is None:
            self._episode = background.Episode(self._service, self._idle_timeout)
            weakref.finalize(self, self._episode.end_soon).atexit = False
        try:
            return background.run(self._episode.call(function, arguments, self._step_timeout))
        except BaseException:
            self.close()  # SkyRL would not
            raise

    def _marker(self) -> dict[str, str]:
        assert self._episode is not None
        why = str(self._episode.hold.loss)
        if not self._is_lost:
            logger.warning("An episode was lost: %s", why)
        self._is_lost = True
        return {FAULT_KEY: "disconnect", f"{FAULT_KEY}_detail": why}
