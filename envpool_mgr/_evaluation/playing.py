"""Plays one episode, and after a fault tries its actions again, to see whether they caused it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from envpool_mgr._env.digests import digest_of
from envpool_mgr._env.env import ResilientEnv
from envpool_mgr._env.faults import FAULT_KEY, Fault
from envpool_mgr._env.recording import copy_of

# Mixed into the random policy's seed. With the env's own, it would draw just what the env draws.
_POLICY_STREAM = 0x706F6C696379


class Play:
    """One policy's way through one episode, which may take several attempts.

    A new start after each fault would let a policy that crashes the env try until it wins. So an
    attempt first repeats the actions so far, and the policy goes on if the env answers as before.

    Attributes:
        steps, total, terminated: Of the latest attempt.
        is_complete: It has reached its end, and has a score.
        is_reproduced: The same actions have caused a fault at the same step on a fresh env.
    """

    _observation: Any
    _act: Callable[[Any], Any]

    def __init__(
        self, env: ResilientEnv, policy: Any, seed: int, scenario: Any, max_steps: int
    ) -> None:
        self._env, self._policy, self._max_steps = env, policy, max_steps
        self._seed, self._scenario = seed, scenario
        self._actions: list[Any] = []
        # Before each action, a digest of the observation and of the return so far.
        self._seen: list[Any] = []
        # The server, or else the env, on which the last of the actions has met a fault.
        self._met_on: object = None
        self.steps, self.total = 0, 0.0
        self.terminated = self.is_complete = self.is_reproduced = self._differs = False

    def attempt(self, is_stopping: Callable[[], bool]) -> Fault | None:
        """Returns the fault that has cut it, if one has. Raises `PoisonInput` as `reset` does."""
        self._begin()
        while not (self.is_complete or is_stopping()):
            seen = digest_of(self._observation), digest_of(self.total)
            if self.steps < len(self._actions):
                self._differs |= seen != self._seen[self.steps]
            else:
                self._actions.append(copy_of(self._act(self._observation)))
                self._seen.append(seen)
                self._met_on = None
            running = self._env._guard.running
            try:
                step = self._env.step(copy_of(self._actions[self.steps]))
            except Exception:
                if not self._differs:
                    raise
                self._begin_anew()  # the action may be illegal here, which is no bug
                continue
            self._observation, reward, terminated, truncated, info = step
            if FAULT_KEY in info and not terminated:  # a penalised step is real
                return self._examine(running)
            self.total, self.steps = self.total + float(reward), self.steps + 1
            self.terminated = bool(terminated)
            is_over = bool(terminated or truncated or self.steps == self._max_steps)
            if not self._differs:
                self.is_complete = is_over
            elif is_over or self.steps == len(self._actions):
                self._begin_anew()
        return None

    def _begin_anew(self) -> None:
        """The actions have done no harm, but they were chosen for other observations."""
        self._actions, self._seen = [], []
        self._begin()

    def _begin(self) -> None:
        env, policy = self._env, self._policy
        self.steps, self.total, self._differs = 0, 0.0, False
        self._observation, _ = env.reset(seed=self._seed, options=copy.deepcopy(self._scenario))
        if not self._actions:
            own_seed = np.random.SeedSequence([self._seed, _POLICY_STREAM]).generate_state(1)
            env.action_space.seed(int(own_seed[0]))
            self._act = policy() if isinstance(policy, type) else policy
            if isinstance(policy, str):
                self._act = lambda _: env.action_space.sample()

    def _examine(self, running: object) -> Fault:
        fault = self._env.last_fault
        assert fault is not None
        if self.steps + 1 == len(self._actions):
            # An env is kept after bad data or another service's outage, and a server after a probe.
            met_on = running if fault.slot is None else (fault.slot, fault.generation)
            self.is_reproduced = self._met_on not in (None, met_on) or bool(fault.reproduced)
            self._met_on = met_on
        return fault
