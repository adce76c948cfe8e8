"""Which instance the calls with one `pin` go to."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field

from envpool_mgr._core.events import InstanceId

_MOST_PINS = 100_000
# A pin moves on from an instance that says "not now" for longer than this.
BUSY_SECONDS = 5.0


@dataclass
class Pin:
    instance: InstanceId | None = None
    # Its instance has answered it, and so may hold something that is worth a wait.
    has_worked: bool = False
    choosing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Pins:
    def __init__(self) -> None:
        self._pins: OrderedDict[str, Pin] = OrderedDict()

    def __getitem__(self, name: str) -> Pin:
        pin = self._pins.setdefault(name, Pin())
        self._pins.move_to_end(name)
        if len(self._pins) > _MOST_PINS:
            self._pins.popitem(last=False)
        return pin
