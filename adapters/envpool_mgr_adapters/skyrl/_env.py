"""Contains a lost server within its episode, since one exception aborts SkyRL's whole step."""

from __future__ import annotations

import abc
import asyncio
import atexit
import functools
import logging
import os
import weakref
from collections.abc import Callable
from typing import Any

from envpool_mgr import FAULT_KEY, Pool
from envpool_mgr.extend import LoopThread, needs_extra, seconds
from envpool_mgr_adapters._rollouts import (
    LOST_METRIC,
    BlockingServer,
    Hold,
    Lost,
    Service,
    as_service,
)

with needs_extra("skyrl"):
    from skyrl_gym.envs.base_text_env import BaseTextEnv

logger = logging.getLogger("envpool_mgr.skyrl")

Conversation = list[dict[str, str]]
_EXIT_SECONDS = 10.0


@functools.cache
def _thread_of(pid: int) -> LoopThread:
    thread = LoopThread()

    @atexit.register
    def close_services() -> None:
        if os.getpid() == pid:  # a fork inherits this, but not the thread
            thread.run(asyncio.wait_for(Service.close_all(), _EXIT_SECONDS))

    return thread


class _Episode:
    """It lives on the loop, and has no reference to its env, which can therefore be collected."""

    def __init__(self, service: Service, idle_timeout: float) -> None:
        self.hold = Hold(service)
        self._idle_timeout = idle_timeout
        self._idle: asyncio.TimerHandle | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    async def call(self, function: Callable[..., Any], limit: float, **arguments: Any) -> Any:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            await self.hold.__aenter__()
        if self._idle is not None:
            self._idle.cancel()
        try:
            result = await self.hold.call(function, arguments, limit)
        except Lost:
            await self.end()
            await self.hold.is_worth_a_rerun()  # the next episode must not get a pool that is gone
            raise
        except BaseException:
            await self.end()
            raise
        self._idle = self._loop.call_later(self._idle_timeout, self._expire)
        return result

    async def end(self) -> None:
        if self._idle is not None:
            self._idle.cancel()
        await self.hold.__aexit__()

    def end_soon(self) -> None:
        """From any thread, without waiting."""
        if self._loop is not None:
            asyncio.run_coroutine_threadsafe(self.end(), self._loop)

    def _expire(self) -> None:
        self.hold.lose(f"no step came for idle_timeout={self._idle_timeout:g} s")
        self.end_soon()


class PooledTextEnv(BaseTextEnv, abc.ABC):  # type: ignore[misc]
    """Write `respond`, and `begin` if you need it, in place of `step` and `init`.

    An episode keeps one instance until it is done, fails, is closed or is dropped. After a loss
    `step` gives `done`, a reward of 0 and `metadata["envpool_fault"]`: mask that episode.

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
        self._episode: _Episode | None = None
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
            _thread_of(os.getpid()).run(self._episode.end())

    def get_metrics(self) -> dict[str, Any]:
        return {LOST_METRIC: float(self._is_lost)}

    def _call(self, function: Callable[..., Any], **arguments: Any) -> Any:
        if self._episode is None:
            self._episode = _Episode(self._service, self._idle_timeout)
            weakref.finalize(self, self._episode.end_soon).atexit = False
        work = self._episode.call(function, self._step_timeout, **arguments)
        return _thread_of(os.getpid()).run(work)

    def _marker(self) -> dict[str, str]:
        assert self._episode is not None
        why = str(self._episode.hold.loss)
        if not self._is_lost:
            logger.warning("An episode was lost: %s", why)
        self._is_lost = True
        return {FAULT_KEY: "disconnect", f"{FAULT_KEY}_detail": why}
