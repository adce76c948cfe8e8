"""Snapshots of an env that has `envpool_snapshot`, with the wrappers around it."""

from __future__ import annotations

from typing import Any

from envpool_mgr._env.child.cadence import Cadence
from envpool_mgr._env.child.carried import Carrier
from envpool_mgr._env.recording import Snapshot
from envpool_mgr._env.setup import Carried
from envpool_mgr._errors import ConfigError
from envpool_mgr._pickling import dumps, loads, pickled


class Snapshots:
    def __init__(self, layers: list[Any], carrier: Carrier) -> None:
        env, self._layers, self._carrier = layers[0], layers, carrier
        if not env.has_wrapper_attr("envpool_restore"):
            raise ConfigError("The env has envpool_snapshot, so it needs envpool_restore too.")
        self._take, self._put_back = map(
            env.get_wrapper_attr, ("envpool_snapshot", "envpool_restore")
        )
        # A `TimeLimit` has state too, of which the env inside it knows nothing.
        owner = next((n for n, e in enumerate(layers) if hasattr(e, "envpool_snapshot")), -1)
        self._outer, self._is_possible = layers[:owner], True
        self._cadence, self._steps = Cadence(asks=100, seconds=1.0, share=0.05), 0

    def begin(self, steps: int) -> None:
        self._steps = steps
        self._cadence.restart()

    def before_step(self) -> Snapshot | None:
        steps, self._steps = self._steps, self._steps + 1
        if not (steps and self._is_possible and self._cadence.is_due()):
            return None
        with self._cadence.working():
            try:
                outer = dumps([vars(wrapper) for wrapper in self._outer], known=self._layers)
            except Exception:  # one has an open file, say, so a replay starts at the reset
                self._is_possible = False
                return None
            own = pickled("The result of envpool_snapshot", self._take())
            return Snapshot(steps, dumps((outer, own, tuple(self._carrier.save()))))

    def restore(self, snapshot: Snapshot) -> None:
        outer, own, carried = loads(snapshot.state)
        self._put_back(loads(own))
        for wrapper, state in zip(self._outer, loads(outer, known=self._layers), strict=True):
            vars(wrapper).update(state)
        self._carrier.restore(Carried(*carried))
        self.begin(snapshot.steps)
