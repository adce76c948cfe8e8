"""Calls on several envs that outlast the call which has begun them.

The envs that are ready form a queue, so none starves. A recovery or a replay advances only inside
`recv`, so a long pause between two calls counts towards its `resume_timeout`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym

from envpool_mgr import _clock
from envpool_mgr._env.calls import Calls
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import Step
from envpool_mgr._errors import ConfigError

# An answer that has come while the caller was away for longer says nothing of its env's pace.
_AWAY_SECONDS = 0.05
_DRAIN_SECONDS = 2.0


class Result(NamedTuple):
    step: Step
    # The reset that has followed in the same call.
    reset: Step | None = None


class FirstReady(Calls[Result]):
    """Each env is under way, or ready, or with the caller. Those that are ready form a queue."""

    def __init__(self, envs: Sequence[ResilientEnv], *, resets_at_once: bool) -> None:
        super().__init__([env._guard for env in envs])
        self._envs, self._resets_at_once = envs, resets_at_once
        self._with_caller: set[int] = set()
        self._ended: set[int] = set()
        self._left_at, self._is_abandoned = _clock.now(), False
        self._caller, self._usual_step = envs[0]._launcher.caller, 0.0
        self._caller.go_on()

    def reset(self, seeds: Sequence[int | None], options: dict[str, Any] | None) -> None:
        with self:
            for index, seed in enumerate(seeds):
                self.submit(index, self._reset(index, seed, options))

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
        with self:
            for index, action in zip(indices, actions, strict=True):
                if index in self._ended:
                    self._ended.remove(index)
                    self.submit(index, self._reset(index, None, None))
                    continue
                if (wrapper := self._envs[index])._copies.are_out:
                    wrapper._run(wrapper._copies.send_edits())
                if (env := self._guards[index].running) is not None:
                    env.begin_step(action)
                self.submit(index, self._step(index))

    def recv(self, number: int) -> dict[int, Result]:
        self._check_usable()
        if number > (to_come := len(self._envs) - len(self._with_caller)):
            raise ConfigError(
                f"recv({number}) would wait for ever, since only {to_come} envs are under way. "
                f"First send actions to {sorted(self._with_caller)}."
            )
        with self:
            self._catch_up()
            # Until a healthy env would have answered, an env in trouble holds nobody up.
            self._caller.wait(self._usual_step)
            results = self.collect(number)
            if self._caller.go_on():
                self._usual_step = self._guards[next(iter(results))].counts.usual_step
        self._with_caller.update(results)
        self._left_at = _clock.now()
        return results

    def wait_for_all(self) -> None:
        """Their results stay in the queue."""
        with self:
            self._catch_up()
            self._caller.wait()
            self.wait(len(self._envs))
            self._caller.go_on()

    def close(self) -> None:
        self._is_abandoned = True
        super().close()
        self._caller.wait()

    def _let_calls_end(self) -> None:
        self.wait(len(self._envs), _DRAIN_SECONDS)

    def _catch_up(self) -> None:
        if _clock.now() - self._left_at > _AWAY_SECONDS:
            try:
                self._set_learning(False)
                self.wait(0)
            finally:
                self._set_learning(True)

    async def _reset(self, index: int, seed: int | None, options: dict[str, Any] | None) -> Result:
        return Result(await self._envs[index]._reset(seed, options))

    async def _step(self, index: int) -> Result:
        step = await self._guards[index].finish_step(False)
        if step[2] or step[3]:
            if self._resets_at_once:
                return Result(step, await self._envs[index]._reset(None, None))
            self._ended.add(index)
        return Result(step)

    def _set_learning(self, is_learning: bool) -> None:
        for guard in self._guards:
            guard.timing.set_learning(is_learning)

    def _check_usable(self) -> None:
        if self._is_abandoned:
            raise gym.error.ResetNeeded("The last call has raised: call async_reset() first.")
