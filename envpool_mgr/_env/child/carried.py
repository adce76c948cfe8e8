"""The attributes that move from an env to its replacement.

The user must name them, since a level that the env raises in `reset` cannot be told from the state
of its connection. They must be picklable. They are saved at each reset and each ending, after the
user changes the env, and every 100 steps or 2 seconds if that adds under 2% to the time. After bad
data they are put back in the same env too, since one NaN would stay in a running mean for good.
"""

from __future__ import annotations

from collections.abc import Sequence

from gymnasium import wrappers

from envpool_mgr._env.child.attributes import Attributes
from envpool_mgr._env.setup import Carried
from envpool_mgr._errors import ConfigError, describe_error
from envpool_mgr._pickling import dumps, loads

# What Gymnasium's own wrappers keep from one episode to the next.
_OF_WRAPPERS = {
    wrappers.NormalizeObservation: ("obs_rms",),
    wrappers.NormalizeReward: ("return_rms", "discounted_reward"),
    wrappers.RecordEpisodeStatistics: (
        "episode_count",
        "time_queue",
        "return_queue",
        "length_queue",
    ),
    wrappers.vector.NormalizeObservation: ("obs_rms",),
    wrappers.vector.NormalizeReward: ("return_rms",),
    wrappers.RecordVideo: ("episode_id", "step_id"),
}
# No reset depends on these, and none changes them.
_STATISTICS = {"return_rms", "discounted_reward", *_OF_WRAPPERS[wrappers.RecordEpisodeStatistics]}


class Carrier:
    """It is false if the env has nothing to carry."""

    def __init__(self, attributes: Attributes, names: Sequence[str]) -> None:
        self._attributes, self._names = attributes, names
        self._of_wrappers = [
            (depth, name)
            for depth, layer in enumerate(attributes.layers)
            for kind, own in _OF_WRAPPERS.items()
            for name in own
            if isinstance(layer, kind) and hasattr(layer, name)
        ]

    def __bool__(self) -> bool:
        return bool(self._of_wrappers or self._names)

    def left_out(self, names: list[str]) -> list[str]:
        carried = tuple(f"{name}." for name in self._names)
        return [name for name in names if not f"{name}.".startswith(carried)]

    def save(self) -> Carried:
        attributes = self._attributes
        state = {place: attributes.read(place) for place in self._of_wrappers}
        statistics = {place: state.pop(place) for place in list(state) if place[1] in _STATISTICS}
        for name in self._names:
            if not (places := attributes.find_all(name)):
                raise ConfigError(f"carry names {name!r}, but the env has no such attribute.")
            state |= {place: attributes.read(place) for place in places}
        try:
            return Carried(dumps(state, known=attributes.layers), dumps(statistics))
        except Exception as error:
            raise ConfigError(
                f"carry names {list(self._names)}, which must be picklable: {describe_error(error)}"
            ) from None

    def restore(self, carried: Carried) -> None:
        for part in filter(None, carried):
            for place, value in loads(part, known=self._attributes.layers).items():
                self._attributes.set(place, value)
