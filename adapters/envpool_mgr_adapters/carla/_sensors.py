"""Sensors, and matching their data to the frame of a tick."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envpool_mgr_adapters.carla._client import load_carla

_EVENT_SENSORS = (
    "sensor.camera.dvs",
    "sensor.other.collision",
    "sensor.other.lane_invasion",
    "sensor.other.obstacle",
)
_MAX_READINGS = 256


@dataclass(frozen=True)
class Sensor:
    """A sensor on the ego vehicle.

    Attributes:
        blueprint: Such as `"sensor.camera.rgb"`.
        attributes: Such as `{"image_size_x": 84}`.
        location: x, y and z from the vehicle, in metres.
        rotation: Pitch, yaw and roll, in degrees.
    """

    blueprint: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    location: tuple[float, float, float] = (0.0, 0.0, 0.0)
    rotation: tuple[float, float, float] = (0.0, 0.0, 0.0)

    @property
    def every_tick(self) -> bool:
        """Whether each frame has a reading, as opposed to events and slower sensors."""
        is_slow = float(self.attributes.get("sensor_tick", 0)) > 0
        return self.blueprint not in _EVENT_SENSORS and not is_slow


def image_array(image: Any) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """A copy of a `carla.Image`, as height x width x RGB."""
    pixels = np.frombuffer(image.raw_data, np.uint8).reshape(image.height, image.width, 4)
    return pixels[:, :, 2::-1].copy()


class Mounted:
    """A spawned sensor and its readings, which come on a thread of the client's."""

    def __init__(self, sensor: Sensor, world: Any, blueprints: Any, vehicle: Any) -> None:
        carla = load_carla()
        blueprint = blueprints.find(sensor.blueprint)
        for name, value in sensor.attributes.items():
            blueprint.set_attribute(name, str(value))
        place = carla.Transform(carla.Location(*sensor.location), carla.Rotation(*sensor.rotation))
        self.every_tick = sensor.every_tick
        self._readings: deque[Any] = deque(maxlen=_MAX_READINGS)
        self._arrived = threading.Condition()
        self.actor = world.spawn_actor(blueprint, place, attach_to=vehicle)
        self.actor.listen(self._receive)

    def reading_of(self, frame: int, timeout: float) -> Any:
        """The reading of exactly this frame, or None. Earlier ones are dropped."""
        with self._arrived:
            self._arrived.wait_for(
                lambda: self._readings and self._readings[-1].frame >= frame, timeout
            )
        readings = self.readings_until(frame)
        return readings[-1] if readings and readings[-1].frame == frame else None

    def readings_until(self, frame: int) -> list[Any]:
        """What has arrived since the last call, up to this frame."""
        found = []
        with self._arrived:
            while self._readings and self._readings[0].frame <= frame:
                found.append(self._readings.popleft())
        return found

    def _receive(self, reading: Any) -> None:
        with self._arrived:
            self._readings.append(reading)
            self._arrived.notify()
