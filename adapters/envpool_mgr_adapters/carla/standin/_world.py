"""The stand-in's actors, and how they move."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from envpool_mgr_adapters.carla.standin import _town

HALF_LENGTH, HALF_WIDTH, HALF_HEIGHT = 2.3, 1.0, 0.75
_WHEELBASE, _MAX_STEER, _MASS = 2.9, math.radians(35), 1500.0
_ENGINE, _BRAKES, _DRAG = 4.0, 8.0, 0.15
_MAX_ACTORS = 1000
_MAX_PIXELS = 4096 * 4096


class Refused(Exception):
    """The client gets this as a RuntimeError."""


@dataclass(eq=False)
class Actor:
    id: int
    # As the client sent it: uid, blueprint id, attributes.
    description: list[Any]
    # x, y, z, pitch, yaw, roll; for an attached actor, from its parent.
    pose: list[float]
    parent: Actor | None = None
    # Throttle, steer, brake, hand brake, reverse, manual gear shift, gear.
    control: list[Any] = field(default_factory=lambda: [0.0, 0.0, 0.0, False, False, False, 0])
    speed: float = 0.0
    acceleration: float = 0.0
    yaw_rate: float = 0.0
    has_physics: bool = True
    last_reading: float = -math.inf

    @property
    def blueprint(self) -> str:
        return str(self.description[1])

    @property
    def is_vehicle(self) -> bool:
        return self.blueprint.startswith("vehicle.")

    def attribute(self, name: str) -> float:
        return float(next(value for key, _, value in self.description[2] if key == name))

    def along(self, length: float) -> list[float]:
        """A vector of this length in the actor's heading."""
        yaw = math.radians(self.world_pose()[4])
        return [length * math.cos(yaw), length * math.sin(yaw), 0.0]

    def world_pose(self) -> list[float]:
        if self.parent is None:
            return self.pose
        x, y, z, pitch, yaw, roll = self.pose
        origin, (cos, sin, _) = self.parent.world_pose(), self.parent.along(1.0)
        moved = [x * cos - y * sin, x * sin + y * cos, z, pitch, yaw, roll]
        return [base + offset for base, offset in zip(origin, moved, strict=True)]


WALL = Actor(0, [0, "static.wall", []], [0.0] * 6)


class World:
    def __init__(self) -> None:
        self._ids = itertools.count(2)  # 1 is the id of the episode's stream
        self.clear()

    def clear(self) -> None:
        self.spectator = Actor(next(self._ids), [0, "spectator", []], [0.0] * 6)
        self.actors = {self.spectator.id: self.spectator}
        self.seconds = 0.0

    def find(self, actor_id: int) -> Actor:
        if actor_id not in self.actors:
            raise Refused(f"actor {actor_id} not found")
        return self.actors[actor_id]

    def spawn(self, description: list[Any], transform: list[Any], parent_id: int | None) -> Actor:
        parent = self.find(parent_id) if parent_id else None
        actor = Actor(next(self._ids), description, [*transform[0], *transform[1]], parent)
        if actor.blueprint not in _town.BLUEPRINTS or len(self.actors) >= _MAX_ACTORS:
            raise Refused(f"Spawn failed: the stand-in has no room or no {actor.blueprint}")
        if actor.blueprint in _town.CAMERAS:
            width, height = actor.attribute("image_size_x"), actor.attribute("image_size_y")
            if min(width, height) < 1 or width * height > _MAX_PIXELS:
                raise Refused(f"Spawn failed: an image may have 1 to {_MAX_PIXELS} pixels")
        if actor.is_vehicle and self._obstacle(actor) is not None:
            raise Refused("Spawn failed because of collision at spawn position")
        self.actors[actor.id] = actor
        return actor

    def advance(self, seconds: float) -> dict[Actor, tuple[Actor, list[float]]]:
        """Moves every vehicle. Returns, for each that hit something, that and the impulse."""
        self.seconds += seconds
        hits = {}
        for actor in self.actors.values():
            if not (actor.is_vehicle and actor.has_physics):
                continue
            before = list(actor.pose)
            _drive(actor, seconds)
            if (obstacle := self._obstacle(actor)) is not None:
                hits[actor] = (obstacle, actor.along(-_MASS * actor.speed))
                hits.setdefault(obstacle, (actor, actor.along(_MASS * actor.speed)))
                actor.pose, actor.speed = before, 0.0
        return hits

    def _obstacle(self, actor: Actor) -> Actor | None:
        x, y = actor.pose[:2]
        if (
            abs(y - _town.LANE_CENTRE) > _town.WALL_DISTANCE - HALF_WIDTH
            or not 0 <= x <= _town.LENGTH
        ):
            return WALL
        for other in self.actors.values():
            near = (
                abs(other.pose[0] - x) < 2 * HALF_LENGTH and abs(other.pose[1] - y) < 2 * HALF_WIDTH
            )
            if near and other.is_vehicle and other is not actor:
                return other
        return None


def _drive(actor: Actor, seconds: float) -> None:
    """A bicycle model."""
    throttle, steer, brake, hand_brake, reverse = actor.control[:5]
    push = _ENGINE * _clamp(throttle, 0) * (-1 if reverse else 1) - _DRAG * actor.speed
    free = actor.speed + push * seconds
    braked = max(0.0, abs(free) - _BRAKES * _clamp(brake + hand_brake, 0) * seconds)
    speed = math.copysign(braked, free)
    actor.acceleration, actor.speed = (speed - actor.speed) / seconds, speed
    actor.yaw_rate = math.degrees(speed * math.tan(_clamp(steer, -1) * _MAX_STEER) / _WHEELBASE)
    x, y, _, _, yaw, _ = actor.pose
    dx, dy, _ = actor.along(speed * seconds)
    actor.pose = [x + dx, y + dy, 0.0, 0.0, (yaw + actor.yaw_rate * seconds + 180) % 360 - 180, 0.0]


def _clamp(value: float, least: float) -> float:
    return min(1.0, max(least, value))
