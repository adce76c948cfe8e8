"""The environment whose tools use a pooled server."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from envpool_mgr import ConfigError, Pool
from envpool_mgr_adapters._rollouts import Grader, Hold, RolloutLost, Service, as_service, loops
from envpool_mgr_adapters._rollouts.episode import Episode
from envpool_mgr_adapters._rollouts.functions import without_arguments

_IDLE_SECONDS = 24 * 3600.0
_holding = weakref.WeakKeyDictionary["PooledEnvironment", Service]()


class PooledEnvironment:
    """A base for the classes of `environment_factory`. A rollout keeps one instance of `service`.

    A tool, `reset` or `get_reward` with an argument `server` is handed a client, which the model
    does not see. It has no public method of its own but `reset`, since each would be a tool.

    Attributes:
        service: The tools' servers. They need room for all rollouts of a batch.
        tool_timeout: Seconds for one call of a method.
    """

    service: Service | Pool
    tool_timeout: float = 600.0
    _episode: Episode | None = None
    _is_in_method = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, method in list(vars(cls).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                if name == "reset":
                    setattr(cls, name, _as_reset(method))
                elif name == "get_reward":
                    setattr(cls, name, _as_reward(method))
                else:
                    setattr(cls, name, _as_tool(method))

    def reset(self, **row: Any) -> Any:
        if not self._is_in_method:
            self._begin()

    @property
    def _hold(self) -> Hold | None:
        return self._episode.hold if self._episode else None

    def _begin(self) -> None:
        self._end()
        if not hasattr(self, "service"):
            raise ConfigError(f"{type(self).__name__} needs a `service`.")
        service = as_service(self.service)
        if service.sticky:
            pool, rollouts = service.pool(), 1 + sum(s is service for s in _holding.values())
            if rollouts > (room := pool.max_size * pool.capacity):
                raise ConfigError(
                    f"TRL runs a batch's rollouts at once, and pool {pool.name!r} has room for "
                    f"{room}. Raise its max_size or capacity, or set sticky=False."
                )
            _holding[self] = service
        self._episode = Episode(service, _IDLE_SECONDS)
        self._finalizer = weakref.finalize(self, self._episode.end_soon)
        self._finalizer.atexit = False

    def _end(self) -> None:
        if self._episode is not None and self._finalizer.detach():
            _holding.pop(self, None)
            loops.functions.run(self._episode.end())

    def _work(self, method: Callable[..., Any], arguments: dict[str, Any], how: Any) -> Any:
        """`how` takes the hold, the function, its arguments and its time limit."""
        if self._episode is None:
            raise ConfigError("Call reset() first.")
        bound = method.__get__(self)
        return self._episode.do(lambda hold: how(hold, bound, arguments, self.tool_timeout))


def _as_tool(method: Callable[..., Any]) -> Callable[..., Any]:
    if "server" not in inspect.signature(method).parameters:
        return method

    async def tool(self: PooledEnvironment, **arguments: Any) -> Any:  # TRL runs these side by side
        return await loops.functions.wait(self._work(method, arguments, Hold.call))

    signature = inspect.signature(method)
    shown = [parameter for name, parameter in signature.parameters.items() if name != "server"]
    functools.update_wrapper(tool, method)
    vars(tool)["__signature__"] = signature.replace(parameters=shown)
    tool.__annotations__ = {k: v for k, v in method.__annotations__.items() if k != "server"}
    tool.__doc__ = without_arguments(method, {"server"})
    return tool


def _as_reset(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def reset(self: PooledEnvironment, **row: Any) -> Any:
        if self._is_in_method:  # from a subclass's
            return method(self, **row)
        self._begin()
        return _blocking(self, method, row, Hold.set_up)

    return reset


def _as_reward(method: Callable[..., Any]) -> Callable[..., Any]:
    def get_reward(self: PooledEnvironment, **arguments: Any) -> Any:
        if self._is_in_method:
            return method(self, **arguments)
        return _blocking(self, method, arguments, Grader(self.service, may_abstain=True).score_on)

    return get_reward


def _blocking(
    env: PooledEnvironment, method: Callable[..., Any], arguments: dict[str, Any], how: Any
) -> Any:
    """None after a loss, of which the trainer will hear."""
    env._is_in_method = True
    try:
        with contextlib.suppress(RolloutLost):
            return loops.functions.run(env._work(method, arguments, how))
    finally:
        env._is_in_method = False
    return None
