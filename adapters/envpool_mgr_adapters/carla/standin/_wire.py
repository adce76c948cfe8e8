"""The stand-in's world in the forms that CARLA's client reads. A wrong byte here crashes it."""

from __future__ import annotations

import math
import struct
import time
from typing import Any

import msgpack
import numpy as np

from envpool_mgr_adapters.carla.standin import _town
from envpool_mgr_adapters.carla.standin._world import (
    HALF_HEIGHT,
    HALF_LENGTH,
    HALF_WIDTH,
    Actor,
    World,
)

EPISODE_STREAM = 1
COLLISION_KIND = 0

# Stream id, port, TCP, "the same host", and an address that is then unused.
_TOKEN = struct.Struct("<IHBB16x")
# Length of the rest, kind of payload, frame, seconds, and the sensor's pose.
_HEADER = struct.Struct("<IQQd6f")
# Episode id, clock, delta, the map's origin, and whether the map has changed.
_EPISODE = struct.Struct("<Qdf12xI")
# Id, active, pose, three velocities, control, speed limit, and the state of its traffic light.
_ACTOR = struct.Struct("<IB6f9f3f3?ifB30x")
_GREEN = 2
# Blue, green, red and alpha of sky, verge, road and line.
_PALETTE = np.array(
    [[235, 206, 135, 255], [60, 140, 70, 255], [90, 90, 90, 255], [255, 255, 255, 255]], np.uint8
)


def token(stream: int, port: int) -> bytes:
    return _TOKEN.pack(stream, port, 1, 0)


def box(actor: Actor) -> list[Any]:
    extent = [HALF_LENGTH, HALF_WIDTH, HALF_HEIGHT] if actor.is_vehicle else [0.0] * 3
    return [[0.0, 0.0, extent[2]], extent, [0.0] * 3, actor.id]


def actor_record(actor: Actor, stream_port: int) -> list[Any]:
    streams = actor.blueprint in (*_town.CAMERAS, _town.COLLISION, _town.DVS)
    parent = actor.parent.id if actor.parent else 0
    stream = token(actor.id, stream_port) if streams else b""
    return [actor.id, parent, actor.description, box(actor), b"", stream]


def message(kind: int, frame: int, seconds: float, pose: list[float], payload: bytes) -> bytes:
    return _HEADER.pack(_HEADER.size - 4 + len(payload), kind, frame, seconds, *pose) + payload


def episode_state(world: World, episode: int, delta: float, *, is_new: bool) -> bytes:
    records = [
        _ACTOR.pack(
            actor.id,
            1,
            *actor.world_pose(),
            *actor.along(actor.speed),
            *(0.0, 0.0, actor.yaw_rate),
            *actor.along(actor.acceleration),
            *actor.control,
            30.0 * actor.is_vehicle,
            _GREEN * actor.is_vehicle,
        )
        for actor in world.actors.values()
    ]
    return _EPISODE.pack(episode, time.monotonic(), delta, is_new) + b"".join(records)


def collision(own: Actor, other: Actor, impulse: list[float]) -> bytes:
    return bytes(msgpack.packb([actor_record(own, 0), actor_record(other, 0), impulse]))


def image(camera: Actor) -> bytes:
    """The road and its two lines, as a level camera sees them. It shows no vehicles."""
    width, height = (int(camera.attribute(f"image_size_{axis}")) for axis in "xy")
    fov, (_, y, z, _, yaw, _) = camera.attribute("fov"), camera.world_pose()
    focal = width / 2 / math.tan(math.radians(min(max(fov, 1), 179)) / 2)
    below = (np.arange(height, dtype=np.float32)[:, None] + 0.5 - height / 2) / focal
    aside = (np.arange(width, dtype=np.float32)[None, :] + 0.5 - width / 2) / focal
    ahead = max(z, 0.5) / np.maximum(below, 1e-6)
    heading = math.radians(yaw)
    across = np.abs(y - _town.LANE_CENTRE + ahead * (math.sin(heading) + aside * math.cos(heading)))
    edge = _town.LANE_WIDTH / 2
    ground = np.where(np.abs(across - edge) < 0.1, 3, np.where(across < edge, 2, 1))
    pixels = _PALETTE[np.where(below > 0, ground, 0)]
    return struct.pack("<IIf", width, height, fov) + bytes(pixels.tobytes())
