"""An env runner whose env's errors reach the caller of `train()`.

RLlib answers any exception on a runner by restarting it, a thousand times over. This runner hands
back its env's exception as the result of the call instead, and that result raises on the driver.

Checkpoints name this module and its classes, so none may move.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics import NUM_EPISODES, NUM_EPISODES_LIFETIME

from envpool_mgr import FaultBudgetExceeded
from envpool_mgr._for_adapters import require_private
from envpool_mgr.extend import dump_error, load_error
from envpool_mgr_adapters.rllib import _registry
from envpool_mgr_adapters.rllib._callback import FaultCallback
from envpool_mgr_adapters.rllib._side_by_side import step_side_by_side

if TYPE_CHECKING:
    _Base = SingleAgentEnvRunner
else:
    _Base = object

# For an env that has no fault budget of its own.
_MOST_FRUITLESS_ROUNDS = 50


def with_callback(callbacks: Any) -> list[Any]:
    """The user's callbacks, after ours: theirs must see clean samples."""
    theirs = list(force_list(callbacks))
    has_ours = any(isinstance(c, type) and issubclass(c, FaultCallback) for c in theirs)
    return theirs if has_ours else [FaultCallback, *theirs]


class _Raising(dict[Any, Any]):
    """Stands in for a runner's result, and raises as soon as anything looks into it."""

    def __init__(self, data: bytes, stack: str) -> None:
        self._parts = (data, stack)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Raising, self._parts

    def _raise(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise load_error(*self._parts)

    __bool__ = __contains__ = __getitem__ = __iter__ = __len__ = _raise
    copy = get = items = keys = values = _raise


class _Guard(_Base):
    """Once its env has raised, every `sample` raises the same."""

    _env_error: Exception | None = None

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        # Both hold even if the user has changed the config since `configure`.
        config = config.copy(copy_frozen=False)
        config.callbacks_class = with_callback(config.callbacks_class)
        config.restart_failed_sub_environments = False  # it would swallow bugs, in a tight loop
        try:
            super().__init__(config=config, **kwargs)
        except Exception as error:
            # A remote runner that fails here is replaced by an IndexError on the driver.
            if error is not self._env_error or not kwargs.get("worker_index"):
                raise

    def make_env(self) -> None:
        config: Any = self.config
        named = config.env
        config.env = _registry.stand_in_for_env(config) or named
        if str(config.env).startswith("unconfigured-"):
            config.disable_env_checking = True  # the check would reset it
        try:
            with self._watching():
                super().make_env()
        finally:
            config.env = named
        vector: Any = self.env
        step_side_by_side(vector.unwrapped)
        for name in ("reset", "step"):
            setattr(self.env, name, self._watching()(getattr(self.env, name)))

    def get_spaces(self) -> Any:
        self._raise_env_error()
        return super().get_spaces()  # type: ignore[no-untyped-call]

    def sample(self, **kwargs: Any) -> Any:
        self._raise_env_error()
        try:
            return self._sample_whole_episodes(**kwargs)
        except Exception:
            if self._env_error is None:
                raise
        return self._raise_env_error()  # and not the bare RuntimeError that RLlib makes of it

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        def guarded(runner: _Guard, *args: Any, **kwargs: Any) -> Any:
            try:
                return func(runner, *args, **kwargs)
            except Exception:
                if (error := self._env_error) is None:
                    raise
            return _Raising(dump_error(error), "".join(traceback.format_exception(error)))

        return super().apply(guarded, *args, **kwargs)

    def sample_get_state_and_metrics(self) -> Any:
        # APPO and IMPALA call this by name, and not through `apply`.
        unguarded = super().sample_get_state_and_metrics
        return self.apply(lambda runner: unguarded())

    def _sample_whole_episodes(self, *, num_episodes: Any = None, **kwargs: Any) -> Any:
        """An episode that a fault has cut counts neither towards `num_episodes` nor in results."""
        for name in ("_done_episodes_for_metrics", "_needs_initial_reset"):
            require_private(self, name, "ray")
        samples, fruitless = [], 0
        while fruitless < _MOST_FRUITLESS_ROUNDS:
            # The callback takes the cut ones out of the first of these.
            whole, ended = len(self._done_episodes_for_metrics), self._episodes_ended()
            samples += super().sample(num_episodes=num_episodes, **kwargs)
            whole = len(self._done_episodes_for_metrics) - whole
            if cut := self._episodes_ended() - ended - whole:
                self.metrics.log_value(NUM_EPISODES, -cut, reduce="sum")
                self.metrics.log_value(NUM_EPISODES_LIFETIME, -cut, reduce="lifetime_sum")
            if num_episodes is None or (num_episodes := num_episodes - whole) <= 0 or not cut:
                return samples
            fruitless = 0 if whole else fruitless + 1
            self._needs_initial_reset = False  # or the seed would bring the first episodes again
        self._env_error = FaultBudgetExceeded(
            f"Faults cut every episode in {_MOST_FRUITLESS_ROUNDS} rounds of an evaluation."
        )
        raise self._env_error

    def _episodes_ended(self) -> int:
        return int(np.nan_to_num(self.metrics.peek(NUM_EPISODES, default=0)))  # NaN for none

    def _raise_env_error(self) -> None:
        if self._env_error is not None:
            raise self._env_error

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._env_error = error
            raise


class GuardedRunner(_Guard, SingleAgentEnvRunner):
    pass


class GuardedMultiAgentRunner(_Guard, MultiAgentEnvRunner):  # type: ignore[misc]
    pass
