"""The copies of an env's attributes that its user holds, so that an edit of one reaches the env."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from envpool_mgr._env.guard import Guard
from envpool_mgr._env.messages import Origin
from envpool_mgr._env.requests import Requests
from envpool_mgr._env.setup import Call, Change
from envpool_mgr._errors import InstanceLost
from envpool_mgr._pickling import dumps, loads, pickled

# A larger copy that the user keeps is compared only at the next call, and then at each reset.
_SMALL_BYTES = 4096


@dataclasses.dataclass
class _Copy:
    value: Any
    origin: Origin
    data: bytes
    is_new: bool = True


class Copies:
    """Those of one wrapper. Call `send_edits` before each call on the env, if `are_out`.

    Attributes:
        generator: Stands for the env's `np_random`.
    """

    def __init__(self, guard: Guard, requests: Requests) -> None:
        self._guard, self._requests = guard, requests
        self._held, self.are_out = dict[str, _Copy](), False
        self.generator = np.random.default_rng()
        # The state that the generator has got from the env, until the env's next call.
        self._lent_state: Any = None

    def hand_out(self, name: str, data: bytes, origin: Origin) -> Any:
        if (held := self._held.get(name)) is not None and held.origin == origin:
            self._held[name] = dataclasses.replace(held, is_new=True)
            return held.value
        value = loads(data)
        self._held[name], self.are_out = _Copy(value, origin, dumps(value)), True
        return value

    def reseed(self, seed: int) -> None:
        """Apart from the env, the generator is no twin of the env's, and has numbers of its own."""
        sequence = np.random.SeedSequence(seed, spawn_key=(2**32,))
        self.generator.bit_generator.state = np.random.PCG64(sequence).state

    async def lend_generator(self) -> None:
        """Until the env's next call, the generator goes on where the env's stands."""
        if self._lent_state is None and self._guard.running is not None:
            state = await _unless_lost(
                lambda: self._requests.ask(Call("random_state"), repeatable=False)
            )
            if state is not None and state["bit_generator"] == "PCG64":
                self.generator.bit_generator.state = self._lent_state = state
                self.are_out = True

    async def send_edits(self, *, of_all: bool = False) -> None:
        lent, self._lent_state = self._lent_state, None
        if lent is not None:
            state = self.generator.bit_generator.state
            self.reseed(int(self.generator.integers(2**63)))
            if state != lent and self._guard.running is not None:
                call = Call("random_state", (state,))
                await _unless_lost(lambda: self._requests.change(call, Change(call), lasts=False))
        for name, copy in list(self._held.items()):
            if not (of_all or copy.is_new or len(copy.data) <= _SMALL_BYTES):
                continue
            del self._held[name]
            is_kept = sys.getrefcount(copy.value) > 2
            if (data := pickled(f"The value for {name!r}", copy.value)) != copy.data:
                change = Change(Call("edit", (name, loads(data))), name)
                copy.origin = await self._requests.change(
                    Call("edit", (name, data, copy.origin)), change
                )
            if is_kept and copy.origin is not None:
                self._held[name] = _Copy(copy.value, copy.origin, data, is_new=False)
        self.are_out = bool(self._held)


async def _unless_lost(request: Callable[[], Awaitable[Any]]) -> Any:
    """The next step reports the fault."""
    try:
        return await request()
    except InstanceLost:
        return None
