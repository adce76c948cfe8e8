"""The stand-in's answers to CARLA's calls, and the frames that it sends."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any

from envpool_mgr_adapters.carla._versions import release_of
from envpool_mgr_adapters.carla.standin import _town, _wire
from envpool_mgr_adapters.carla.standin._world import Actor, Refused, World

# Synchronous, no rendering, optional fixed delta, and eight that we only keep.
_SETTINGS = [False, False, [False], True, 0.01, 10, 0.0, True, 3000.0, 2000.0, True]
ASYNCHRONOUS_DELTA = 0.02
_SPAWN, _DESTROY, _CONTROL, _TRANSFORM = 0, 1, 2, 6

# Calls that need no state, and their answers. None is the answer of a call with no value.
_CONSTANTS: dict[str, Any] = {
    "add_traffic_manager_running": True,
    "destroy_traffic_manager": True,
    "get_available_maps": [f"/Game/Carla/Maps/{town}" for town in _town.TOWNS],
    "get_map_data": _town.OPENDRIVE,
    "get_required_files": [],
    "get_vehicle_light_states": [],
    "is_traffic_manager_running": False,
    "query_lights_state": [],
    "reset_all_traffic_lights": None,
    "set_actor_autopilot": None,
    "set_actor_target_angular_velocity": None,
}


class Simulator:
    """`publish(stream, make)` sends `make()` to the stream's subscribers, if it has any."""

    def __init__(
        self, release: str, stream_port: int, publish: Callable[[int, Callable[[], bytes]], None]
    ) -> None:
        self._release = release
        self._is_old = (release_of(release) or (1,)) < (0, 9, 16)
        self._stream_port = stream_port
        self._publish = publish
        self._world = World()
        self._settings: list[Any] = _SETTINGS
        self._weather = [0.0] * 14
        self._town = _town.TOWNS[0]
        self._episode = random.getrandbits(32)
        self._next_town: str | None = None
        self.frame = 0
        self.wrong_layout = False

    @property
    def is_synchronous(self) -> bool:
        return bool(self._settings[0])

    def answer(self, method: str, args: list[Any]) -> Any:
        """The result in its wire form. Raises `NotImplementedError` for an unknown method."""
        if method == "apply_batch":
            return [_wrapped(lambda c=command: self._command(c)) for command in args[0]]
        if method in _CONSTANTS:
            return _wrapped(lambda: _CONSTANTS[method])
        if not hasattr(self, f"_on_{method}"):
            raise NotImplementedError(f"the stand-in does not have {method}")
        return _wrapped(lambda: getattr(self, f"_on_{method}")(*args), void=method in _VOID)

    def advance(self) -> None:
        """Makes one frame: the episode's state first, and then its sensors' data."""
        is_new, world = self._next_town is not None, self._world
        if self._next_town is not None:
            self._town, self._next_town = self._next_town, None
            self._episode += 1
            world.clear()
        fixed = self._settings[2]
        delta = fixed[1] if fixed[0] and fixed[1] > 0 else ASYNCHRONOUS_DELTA
        hits = world.advance(delta)
        self.frame += 1
        self._send(
            _wire.EPISODE_STREAM,
            16 if self._is_old != self.wrong_layout else 17,
            world.spectator,
            lambda: _wire.episode_state(world, self._episode, delta, is_new=is_new),
        )
        for actor in world.actors.values():
            self._sense(actor, hits)

    def _sense(self, actor: Actor, hits: dict[Actor, tuple[Actor, list[float]]]) -> None:
        parent, now = actor.parent, self._world.seconds
        if actor.blueprint in _town.CAMERAS:
            if now - actor.last_reading >= actor.attribute("sensor_tick") - 1e-6:
                actor.last_reading = now
                kind = _town.CAMERAS[actor.blueprint]
                self._send(actor.id, kind, actor, lambda: _wire.image(actor))
        elif actor.blueprint == _town.COLLISION and parent is not None and parent in hits:
            kind = _wire.COLLISION_KIND
            self._send(actor.id, kind, actor, lambda: _wire.collision(parent, *hits[parent]))

    def _send(self, stream: int, kind: int, source: Actor, payload: Callable[[], bytes]) -> None:
        place = (kind, self.frame, self._world.seconds, source.world_pose())
        self._publish(stream, lambda: _wire.message(*place, payload()))

    def _command(self, command: list[Any], spawned: int = 0) -> int:
        [[kind, fields]] = command
        if kind == _SPAWN:
            parent = fields[2][1] if fields[2][0] else None
            actor = self._world.spawn(fields[0], fields[1], parent)
            for follow_up in fields[-1]:
                self._command(follow_up, actor.id)
            return actor.id
        actor = self._world.find(fields[0] or spawned)
        if kind == _DESTROY:
            self._on_destroy_actor(actor.id)
        elif kind == _CONTROL:
            self._on_apply_control_to_vehicle(actor.id, fields[1])
        elif kind == _TRANSFORM:
            self._on_set_actor_transform(actor.id, fields[1])
        return actor.id

    def _record(self, actor: Actor) -> list[Any]:
        return _wire.actor_record(actor, self._stream_port)

    def _on_version(self) -> str:
        return self._release

    def _on_get_episode_info(self) -> list[Any]:
        return [self._episode, self._on_get_sensor_token(_wire.EPISODE_STREAM)]

    def _on_get_sensor_token(self, stream: int) -> list[bytes]:
        return [_wire.token(stream, self._stream_port)]

    def _on_get_episode_settings(self) -> list[Any]:
        return self._settings

    def _on_set_episode_settings(self, settings: list[Any]) -> int:
        self._settings = settings
        return self.frame

    def _on_tick_cue(self) -> int:
        return self.frame + 1

    def _on_load_new_episode(self, name: str, reset_settings: bool, layers: int) -> None:
        town = name.rpartition("/")[2] or self._town
        if town not in _town.TOWNS:
            raise Refused(f"Map '{name}' not found")
        self._next_town = town
        if reset_settings:
            self._settings = _SETTINGS

    def _on_get_map_info(self) -> list[Any]:
        return [f"Carla/Maps/{self._town}", _town.SPAWN_POINTS]

    def _on_get_actor_definitions(self) -> list[Any]:
        return _town.definitions(-1 if self._is_old else 0)

    def _on_spawn_actor(self, description: list[Any], transform: list[Any]) -> list[Any]:
        return self._record(self._world.spawn(description, transform, None))

    def _on_spawn_actor_with_parent(
        self, description: list[Any], transform: list[Any], parent: int, *attachment: Any
    ) -> list[Any]:
        return self._record(self._world.spawn(description, transform, parent))

    def _on_destroy_actor(self, actor_id: int) -> bool:
        del self._world.actors[self._world.find(actor_id).id]
        return True

    def _on_get_actors_by_id(self, ids: list[int]) -> list[Any]:
        return [self._record(self._world.actors[i]) for i in ids if i in self._world.actors]

    def _on_get_spectator(self) -> list[Any]:
        return self._record(self._world.spectator)

    def _on_get_actor_bounding_box(self, actor_id: int) -> list[Any]:
        return _wire.box(self._world.find(actor_id))

    def _on_apply_control_to_vehicle(self, actor_id: int, control: list[Any]) -> None:
        self._world.find(actor_id).control = control

    def _on_set_actor_transform(self, actor_id: int, transform: list[Any]) -> None:
        self._world.find(actor_id).pose = [*transform[0], *transform[1]]

    def _on_set_actor_target_velocity(self, actor_id: int, velocity: list[float]) -> None:
        actor = self._world.find(actor_id)
        actor.speed = math.fsum(a * b for a, b in zip(velocity, actor.along(1.0), strict=True))

    def _on_set_actor_simulate_physics(self, actor_id: int, enabled: bool) -> None:
        self._world.find(actor_id).has_physics = enabled

    def _on_get_weather_parameters(self) -> list[float]:
        return self._weather

    def _on_set_weather_parameters(self, weather: list[float]) -> None:
        self._weather = weather


# A failure has another form in a call that has no value.
_VOID = {
    name.removeprefix("_on_")
    for name, method in vars(Simulator).items()
    if name.startswith("_on_") and method.__annotations__["return"] == "None"
}


def _wrapped(call: Callable[..., Any], *, void: bool = False) -> list[Any]:
    try:
        value = call()
    except Refused as refusal:
        return [[True if void else 0, [str(refusal)]]]
    return [[False]] if value is None else [[1, value]]
