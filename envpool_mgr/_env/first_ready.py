"""Calls on several envs that outlast the call which has begun them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym

from envpool_mgr import _clock
from envpool_mgr._env.driver import Driver
from envpool_mgr._env.env import ResilientEnv, check_open_files
from envpool_mgr._env.faults import Step
from envpool_mgr._errors import ConfigError

# An answer that has come while the caller was away for longer says nothing of its env's pace.
_AWAY_SECONDS = 0.05
_DRAIN_SECONDS = 2.0


class Result(NamedTuple):
    step: Step
    # The reset that has followed in the same call.
    reset: Step | None = None


class FirstReady:
    """Each env is under way, or ready, or with the caller. Those that are ready form a queue."""

    def __init__(self, envs: Sequence[ResilientEnv], *, resets_at_once: bool) -> None:
        self._envs, self._resets_at_once = envs, resets_at_once
        self._driver = Driver[Result]()
        self._with_caller: set[int] = set()
        self._ended: set[int] = set()
        self._left_at = _clock.now()
        self._has_raised = False

    def reset(self, seeds: Sequence[int | None], options: dict[str, Any] | None) -> None:
        with self._ending_on_error():
            for index, seed in enumerate(seeds):
                self._driver.start(index, self._reset(index, seed, options))

    def send(self, actions: Sequence[Any], indices: Sequence[int]) -> None:
        self._check_usable()
        if len(actions) != len(indices):
            raise ConfigError(f"There are {len(indices)} in env_id, but {len(actions)} actions.")
        if len(set(indices)) < len(indices) or not self._with_caller.issuperset(indices):
            raise ConfigError(
                f"env_id must name envs that recv has given, each once: "
                f"{sorted(self._with_caller)} wait for an action; got {list(indices)}."
            )
        self._with_caller.difference_update(indices)
        with self._ending_on_error():
            for index, action in zip(indices, actions, strict=True):
                if index in self._ended:
                    self._ended.remove(index)
                    self._driver.start(index, self._reset(index, None, None))
                else:
                    self._envs[index]._guard.begin_step(action)
                    self._driver.start(index, self._step(index))

    def recv(self, number: int) -> dict[int, Result]:
        self._check_usable()
        if number > (to_come := len(self._envs) - len(self._with_caller)):
            raise ConfigError(
                f"recv({number}) would wait for ever, since only {to_come} envs are under way. "
                f"First send actions to {sorted(self._with_caller)}."
            )
        self.wait_for(number)
        results = self._driver.take(number)
        self._with_caller.update(results)
        return results

    def wait_for(self, number: int) -> None:
        """Until so many are ready, or none is under way."""
        with self._ending_on_error():
            if _clock.now() - self._left_at > _AWAY_SECONDS:
                self._set_collecting_late(True)
                self._driver.run(number, 0.0)
                self._set_collecting_late(False)
            self._driver.run(number)
        self._left_at = _clock.now()

    def close(self) -> None:
        """Gives the calls under way a moment to end, which saves their envs."""
        try:
            with contextlib.suppress(Exception):
                self._driver.run(len(self._envs), _DRAIN_SECONDS)
        finally:
            self._give_up()

    async def _reset(self, index: int, seed: int | None, options: dict[str, Any] | None) -> Result:
        return Result(await self._envs[index]._reset(seed, options))

    async def _step(self, index: int) -> Result:
        env = self._envs[index]
        step = await env._failover.finish_step(False)
        if step[2] or step[3]:
            if self._resets_at_once:
                return Result(step, await env._reset(None, None))
            self._ended.add(index)
        return Result(step)

    def _set_collecting_late(self, is_late: bool) -> None:
        for env in self._envs:
            env._guard.is_collected_late = is_late

    def _check_usable(self) -> None:
        if self._has_raised:
            raise gym.error.ResetNeeded("The last call has raised: call async_reset() first.")

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._has_raised = True
            self.close() if isinstance(error, Exception) else self._give_up()
            check_open_files(error, self._envs[0]._plan, len(self._envs))
            raise

    def _give_up(self) -> None:
        self._driver.close()
        self._set_collecting_late(False)
        for env in self._envs:
            env._guard.settle()
