"""A hold that lasts from call to call, for trainers that step an env."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from envpool_mgr_adapters._rollouts.hold import Hold
from envpool_mgr_adapters._rollouts.losses import RolloutLost
from envpool_mgr_adapters._rollouts.service import Service


class Episode:
    """It lives on the loop of functions, and has no reference to its env, which can be dropped."""

    def __init__(self, service: Service, idle_timeout: float) -> None:
        self.hold = Hold(service)
        self._idle_timeout = idle_timeout
        self._idle: asyncio.TimerHandle | None = None
        self._begun: asyncio.Future[Hold] | None = None

    async def do(self, work: Callable[[Hold], Coroutine[Any, Any, Any]]) -> Any:
        """The first takes the instance. Raises `RolloutLost`, or the error of `work`."""
        self._begun = self._begun or asyncio.ensure_future(self.hold.__aenter__())
        await self._begun
        self._stop_idling()
        try:
            return await work(self.hold)
        except RolloutLost:
            await self.end()
            raise
        finally:
            if self.hold.loss is None:
                self._stop_idling()
                self._idle = self._begun.get_loop().call_later(self._idle_timeout, self._expire)

    async def end(self) -> None:
        """Only after this is it sure that the hold has no loss."""
        self._stop_idling()
        await self.hold.__aexit__(None)

    def end_soon(self) -> None:
        """From any thread, without waiting."""
        if self._begun is not None:
            asyncio.run_coroutine_threadsafe(self.end(), self._begun.get_loop())

    def _stop_idling(self) -> None:
        if self._idle is not None:
            self._idle.cancel()

    def _expire(self) -> None:
        self.hold.lose(f"no step came for idle_timeout={self._idle_timeout:g} s", "timeout")
        self.end_soon()
