"""Contains a lost server within its episode, since one exception aborts SkyRL's whole step."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from envpool_mgr import FAULT_KEY, PoisonInput, Pool
from envpool_mgr._for_adapters import needs_extra, seconds
from envpool_mgr_adapters._rollouts import (
    LOST_METRIC,
    BlockingServer,
    Hold,
    Losses,
    RolloutLost,
    Service,
    as_service,
    loops,
)
from envpool_mgr_adapters._rollouts.episode import Episode
from envpool_mgr_adapters._rollouts.losses import task_of

with needs_extra("skyrl"):
    from skyrl_gym.envs.base_text_env import BaseTextEnv

Conversation = list[dict[str, str]]

# Each episode has an env of its own, so the count is the process's.
losses = Losses()


class PooledTextEnv(BaseTextEnv, abc.ABC):  # type: ignore[misc]
    """Write `respond`, and `begin` if you need it, in place of `step` and `init`.

    An episode keeps one instance until it is done, fails, is closed or is dropped. After a loss
    `step` gives `done`, a reward of 0 and `metadata["envpool_fault"]`, and `MaskLost` masks it.
    If `respond` raises `PoisonInput`, the episode ends with a reward of 0 that counts.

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
        self._episode: Episode | None = None
        self._is_lost, self._task = False, ""

    def begin(self, prompt: Conversation, server: BlockingServer) -> tuple[Conversation, Any]:
        """Sets the server up for an episode, and returns what `init` would."""
        return prompt, {}

    @abc.abstractmethod
    def respond(self, action: str, server: BlockingServer) -> Any:
        """Returns what `step` would."""

    def init(self, prompt: Conversation) -> Any:
        self.close()
        self._episode, self._is_lost, self._task = None, False, task_of(prompt)
        try:
            return self._call(Hold.set_up, self.begin, prompt=prompt)
        except RolloutLost:
            return prompt, self._marker()

    def step(self, action: str) -> Any:
        output = {"observations": [], "reward": 0.0, "done": True, "metadata": {}}
        with contextlib.suppress(RolloutLost, PoisonInput):
            output = self._call(Hold.call, self.respond, action=action)
        if output["done"]:
            self.close()
        if marker := self._marker():
            return {"observations": [], "reward": 0.0, "done": True, "metadata": marker}
        return output

    def close(self) -> None:
        if self._episode is not None:
            loops.functions.run(self._episode.end())
            self._marker()

    def get_metrics(self) -> dict[str, Any]:
        return {LOST_METRIC: float(self._is_lost)}

    def _call(self, how: Any, function: Callable[..., Any], **arguments: Any) -> Any:
        if self._episode is None:
            self._episode = Episode(self._service, self._idle_timeout)
            weakref.finalize(self, self._episode.end_soon).atexit = False
        try:
            work = self._episode.do(lambda hold: how(hold, function, arguments, self._step_timeout))
            return loops.functions.run(work)
        except BaseException:
            self.close()  # SkyRL would not
            raise

    def _marker(self) -> dict[str, str]:
        """Empty unless the episode is lost, which it then notes."""
        if self._episode is None or (loss := self._episode.hold.loss) is None:
            return {}
        if not self._is_lost:
            losses.note(self._task, loss, "is masked")
        self._is_lost = True
        return {FAULT_KEY: "disconnect", f"{FAULT_KEY}_detail": str(loss)}
