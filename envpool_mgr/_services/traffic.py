"""What one client has seen of its calls: on each instance, on each route, and of each input."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from envpool_mgr._clock import now
from envpool_mgr._core.events import InstanceId
from envpool_mgr._core.experiment import MOST_ATTEMPTS, Finding
from envpool_mgr._errors import PoisonInput
from envpool_mgr._services.calls import Call
from envpool_mgr._services.session import Entry, Session, Visited

# So many different inputs that all fail are no coincidence.
MANY_INPUTS = 8
_CONTROLS, _MOST_CONTROL_CALLS, _MOST_CONTROL_BYTES, _CONTROL_SECONDS = 4, 32, 2**20, 1.0
_LOOK_SECONDS = 0.02
_MOST_ROUTES, _MOST_INPUTS, _MEMORY_SECONDS = 128, 10_000, 600.0


class Load:
    """This client's calls on one instance.

    Attributes:
        crowded_at: When a call last came while another was there.
        may_have_backlog: A call was given up, and the server may still be working on it.
        failing: For each route, the inputs that it has failed since its last good answer.
    """

    def __init__(self, instance: InstanceId) -> None:
        self.instance, self.running = instance, 0
        self.crowded_at = self.answered_at = -math.inf
        self.may_have_backlog = False
        self.failing: dict[str, set[bytes]] = {}
        self.examiner: asyncio.Task[Any] | None = None
        self._examined_until = 0.0

    async def await_examination(self) -> None:
        while self.examiner not in (None, asyncio.current_task()) and now() < self._examined_until:
            await asyncio.sleep(_LOOK_SECONDS)

    @contextlib.asynccontextmanager
    async def alone(self, patience: float, until: float) -> AsyncIterator[None]:
        """Holds back other tasks' calls `until` then at most, and waits for those under way."""
        await self.await_examination()
        self.examiner, self._examined_until = asyncio.current_task(), until
        try:
            deadline = min(until, now() + patience)
            while self.running and now() < deadline:
                await asyncio.sleep(_LOOK_SECONDS)
            yield
        finally:
            if self.examiner is asyncio.current_task():
                self.examiner = None


class Control(NamedTuple):
    """A call that has worked and may be repeated, after the calls that its block made before."""

    entries: list[Entry]
    seconds: float = math.inf
    visited: Visited | None = None

    @property
    def is_costly(self) -> bool:
        """Whether its block still runs, and could then not move to where this has been."""
        return self.visited is not None and not self.visited.has_ended


class Route:
    """The calls of one kind.

    Attributes:
        restarted_at: When an instance was restarted for failing it, if nothing has worked since.
        full_until: It has enough controls, and takes no newer one before then.
        failed_alone: The inputs that have failed alone since anything worked.
    """

    def __init__(self) -> None:
        self.has_worked = False
        self._unanswered: set[bytes] = set()
        self.restarted_at = self.full_until = -math.inf
        self.failed_alone: set[bytes] = set()
        self.controls: list[Control] = []

    @property
    def may_be_down(self) -> bool:
        """Whether different inputs have failed or been put off, and none has ever worked."""
        return not self.has_worked and len(self._unanswered) > 1

    def note_unanswered(self, call: Call) -> None:
        if not (self.has_worked or self.may_be_down):
            self._unanswered.add(call.fingerprint())

    def keep(self, call: Call, status: int, seconds: float, session: Session | None) -> None:
        """Keeps a good call as a control, if it is fit for that."""
        if session is not None:
            if session.first_good.get(call.route) != len(session.entries) or session.gap:
                return
            control = Control(session.entries[: _MOST_CONTROL_CALLS + 1], seconds, session.visited)
        else:
            control = Control([Entry(call, status, None, {})], seconds)
        size = sum(len(entry.call.body or b"") for entry in control.entries)
        if len(control.entries) <= _MOST_CONTROL_CALLS and size <= _MOST_CONTROL_BYTES:
            if len(self.controls) >= _CONTROLS:  # the oldest goes, but not the last cheap one
                cheap = [kept for kept in self.controls if not kept.is_costly]
                self.discard(self.controls[len(cheap) == 1 and cheap[0] is self.controls[0]])
            self.controls.append(control)
            self.full_until = now() + _CONTROL_SECONDS * (len(self.controls) >= _CONTROLS)

    def control(self, session: Session | None, on: InstanceId | None = None) -> Control | None:
        """The quickest of other callers. A block's calls never go where its state may be."""
        fit = [
            control
            for control in self.controls
            if control.visited is None
            or (session and control.visited is not session.visited and on not in control.visited)
        ]
        return min(fit, key=lambda control: (control.is_costly, control.seconds), default=None)

    def discard(self, control: Control) -> None:
        self.controls = [kept for kept in self.controls if kept is not control]


class Traffic:
    def __init__(self, poison_timeout: float) -> None:
        self._poison_timeout = poison_timeout
        self._loads: dict[int, Load] = {}
        self._routes: dict[str, Route] = {}
        # By input: until when it is refused; and the failures of one that could not be repeated.
        self._refused: dict[bytes, float] = {}
        self._earlier: dict[bytes, tuple[float, tuple[Finding, ...]]] = {}

    def load(self, instance: InstanceId) -> Load:
        load = self._loads.get(instance[0])
        if load is not None and load.instance >= instance:
            return load if load.instance == instance else Load(instance)
        load = self._loads[instance[0]] = Load(instance)
        return load

    def route(self, name: str) -> Route:
        route = self._routes.pop(name) if name in self._routes else Route()
        self._routes[name] = route
        if len(self._routes) > _MOST_ROUTES:
            del self._routes[next(iter(self._routes))]
        return route

    def worked(self, name: str, load: Load) -> Route:
        route = self._routes.get(name) or self.route(name)
        route.has_worked, route.restarted_at = True, -math.inf
        if route.failed_alone or load.failing:
            route.failed_alone.clear()
            load.failing.pop(name, None)
        return route

    def failed(self, call: Call, load: Load, *, was_alone: bool) -> None:
        if len(load.failing) >= _MOST_ROUTES:
            del load.failing[next(iter(load.failing))]
        alone = self.route(call.route).failed_alone if was_alone else set()
        for inputs in (load.failing.setdefault(call.route, set()), alone):
            if len(inputs) < MANY_INPUTS:
                inputs.add(call.fingerprint())

    def earlier_findings(self, call: Call) -> tuple[Finding, ...]:
        """Raises `PoisonInput` for a call that is still refused."""
        if not (self._refused or self._earlier):
            return ()
        key, time = call.fingerprint(), now()
        self._refused = {key: until for key, until in self._refused.items() if until > time}
        while self._earlier and next(iter(self._earlier.values()))[0] < time:
            del self._earlier[next(iter(self._earlier))]
        if key in self._refused:
            left = self._refused[key] - time
            raise PoisonInput(f"{call} breaks its servers. It is refused for {left:.0f} s more.")
        return self._earlier.pop(key, (0.0, ()))[1]

    def remember(self, call: Call, findings: tuple[Finding, ...]) -> None:
        if len(self._earlier) < _MOST_INPUTS:
            kept = findings[2 - MOST_ATTEMPTS :]
            self._earlier[call.fingerprint()] = now() + _MEMORY_SECONDS, kept

    def refuse(self, call: Call) -> None:
        self._refused[call.fingerprint()] = now() + self._poison_timeout
