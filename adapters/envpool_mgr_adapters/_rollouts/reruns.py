"""The one loop that runs lost work again."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

from envpool_mgr_adapters._rollouts.hold import Hold
from envpool_mgr_adapters._rollouts.losses import RolloutLost

T = TypeVar("T")


class Reruns:
    """Those of one rollout, or of one call of a reward function.

    Attributes:
        most: How often it may run again. An attempt may raise that.
        losses: Of all attempts.
        loss: That of the last attempt, if it had one.
    """

    def __init__(
        self, most: int, on_loss: Callable[[RolloutLost, str], None] = lambda *_: None
    ) -> None:
        self.most, self._on_loss = most, on_loss
        self.losses: list[RolloutLost] = []
        self.loss: RolloutLost | None = None

    async def run(self, new_hold: Callable[[], Hold], attempt: Callable[[Hold], Awaitable[T]]) -> T:
        """The result of the last attempt. An attempt tells of a loss through its hold."""
        while True:
            async with new_hold() as hold:
                result = await attempt(hold)
            self.loss = hold.loss
            if hold.loss is None:
                return result
            self.losses.append(hold.loss)
            is_last = not hold.is_worth_a_rerun or len(self.losses) > self.most
            self._on_loss(hold.loss, "ends with an error" if is_last else "is run again")
            if is_last:
                return result
