"""Snapshots of an env that has `envpool_snapshot`, with the wrappers around it."""

from __future__ import annotations

import time
from typing import Any

import gymnasium as gym

from envpool_mgr._env.child.carried import Carried
from envpool_mgr._env.recording import Snapshot
from envpool_mgr._errors import ConfigError
from envpool_mgr._pickling import dumps, loads, pickled

# One is due after so many steps or so long, if it adds no more than this share to the time.
_STEPS, _SECONDS, _SHARE = 100, 1.0, 0.05


class Snapshots:
    """Its owner adds each step that has worked to `steps`."""

    def __init__(self, env: gym.Env[Any, Any], carried: Carried) -> None:
        if not env.has_wrapper_attr("envpool_restore"):
            raise ConfigError("The env has envpool_snapshot, so it needs envpool_restore too.")
        self._take, self._put_back = map(
            env.get_wrapper_attr, ("envpool_snapshot", "envpool_restore")
        )
        # A `TimeLimit` has state too, of which the env inside it knows nothing.
        self._layers, self._carried = [env], carried
        while isinstance(env, gym.Wrapper):
            self._layers.append(env := env.env)
        owner = next((n for n, e in enumerate(self._layers) if hasattr(e, "envpool_snapshot")), -1)
        self._outer, self._cost, self._is_possible = self._layers[:owner], 0.0, True
        self.begin(0)

    def begin(self, steps: int) -> None:
        self.steps = self._last_steps = steps
        self._last_time = time.monotonic()

    def take_if_due(self) -> Snapshot | None:
        began = time.monotonic()
        waited, steps = began - self._last_time, self.steps - self._last_steps
        is_due = steps >= _STEPS or (steps > 0 and waited >= _SECONDS)
        if not (is_due and self._is_possible and self._cost <= _SHARE * waited):
            return None
        try:
            outer = dumps([vars(wrapper) for wrapper in self._outer], known=self._layers)
        except Exception:  # one has an open file, say, so a replay starts at the reset
            self._is_possible = False
            return None
        own = pickled("The result of envpool_snapshot", self._take())
        state = dumps((outer, own, self._carried.save()))
        self.begin(self.steps)
        self._cost = self._last_time - began
        return Snapshot(self.steps, state)

    def restore(self, snapshot: Snapshot) -> None:
        outer, own, carried = loads(snapshot.state)
        self._put_back(loads(own))
        for wrapper, state in zip(self._outer, loads(outer, known=self._layers), strict=True):
            vars(wrapper).update(state)
        self._carried.restore(carried)
        self.begin(snapshot.steps)
