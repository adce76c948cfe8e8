"""Finds out what a call of a method has done, so that another env can be left the same.

The env's attributes are compared before and after the call, and what has changed is copied. The
call itself is made again only if it may have changed a simulator: its name begins with `set`, or it
has sent something to another process and has either returned None or changed an attribute. It then
draws the same random numbers. So a method that only answers a question, or writes to a file, leaves
no trace. A native client is not seen to send, except to a pool's server.
"""

from __future__ import annotations

import os
import socket
import stat
import sys
import types
from collections.abc import Callable
from typing import Any

from envpool_mgr._env.child import chance
from envpool_mgr._env.child.attributes import GENERATORS, Attributes, State, Summary, changed
from envpool_mgr._env.child.connections import Connections
from envpool_mgr._env.child.own_changes import OwnChanges
from envpool_mgr._env.setup import Effects, Write, is_setter


class MethodCalls:
    """Those of one env."""

    def __init__(self, attributes: Attributes, own: OwnChanges, connections: Connections | None):
        self._attributes, self._own, self._connections = attributes, own, connections
        # Methods that have answered without any output. To listen for that slows them down.
        self._silent: set[str] = set()

    def run(self, name: str, call: Callable[[], Any]) -> tuple[Any, Effects]:
        output = _Output()
        before, sent = self._own.look(), self._bytes_sent()
        is_repeatable = is_setter(name) or name not in self._silent
        keys: list[Any] = [*self._attributes.generators(), *chance.GLOBALS] if is_repeatable else []
        states = chance.states(self._attributes, keys)
        result = call() if name in self._silent else output.during(call)
        after, has_sent = self._own.accept(before), output.has_sent or self._bytes_sent() > sent
        if result is not None and not (has_sent or output.has_written):
            self._silent.add(name)
        # What the env changes by itself too, such as a count of requests, is its connection's.
        writes, is_partial, has_drawn = self._copy(
            before, after, self._own.places if has_sent else ()
        )
        is_command = is_setter(name) or (result is None and not output.has_written)
        is_order = is_partial or (has_sent and (is_command or bool(writes)))
        moved = chance.moved_since(self._attributes, states) if is_order or is_setter(name) else {}
        return result, Effects(
            writes, is_order, has_drawn and not output.has_written, moved or None
        )

    def repeat(self, call: Callable[[], Any], effects: Effects) -> None:
        """It draws what it first drew. What it gives an attribute, such as an actor's id, stays."""
        writes, ours = effects.writes, chance.states(self._attributes, effects.chance or ())
        before = self._attributes.state() if writes else {}
        chance.restore(self._attributes, effects.chance or {})
        try:
            call()
        finally:
            for key, state in ours.items():
                if state is None and not isinstance(key, str):
                    self._attributes.set(key, None)
            chance.restore(self._attributes, ours)
        done = changed(before, self._attributes.state()) if writes else []
        for write in writes:
            if write[:2] not in done:
                self._attributes.write(write)

    def _copy(
        self, before: State, after: State, skipped: Any
    ) -> tuple[tuple[Write, ...], bool, bool]:
        """The writes; whether a change cannot be copied; and whether a generator has moved on."""
        writes, is_partial, has_drawn = [], False, False
        for place in changed(before, after):
            old, new = before.get(place), after.get(place)
            kind = new.kind if type(new) is Summary else type(new)
            is_in_place = type(old) is Summary and type(new) is Summary and old[:2] == new[:2]
            if issubclass(kind, GENERATORS):  # with a copy, every replacement would draw the same
                has_drawn = True
            elif is_in_place and kind is types.FunctionType:  # others may share its variables
                is_partial = True
            elif place not in skipped:
                try:
                    writes.append(self._attributes.copy(place, is_in_place=is_in_place))
                except Exception:
                    is_partial = True
        return tuple(writes), is_partial, has_drawn

    def _bytes_sent(self) -> int:
        return 0 if self._connections is None else self._connections.bytes_sent()


class _Output:
    """Whether a call sends something to another process, and whether it writes to a file."""

    has_sent = has_written = False

    def during(self, call: Callable[[], Any]) -> Any:
        if sys.getprofile() is not None:  # the user's profiler could not be put back
            return call()
        sys.setprofile(self._hear)
        try:
            return call()
        finally:
            sys.setprofile(None)

    def _hear(self, frame: types.FrameType, event: str, function: Any) -> None:
        is_native = event == "c_call"
        name = getattr(function, "__name__", "") if is_native else frame.f_code.co_name
        if not name.startswith(("send", "write")) or event not in ("call", "c_call"):
            return
        module, target = frame.f_globals.get("__name__", ""), getattr(function, "__self__", None)
        if module.startswith("logging"):
            return
        if isinstance(target, socket.socket) or module.startswith(_SENDERS):
            self.has_sent |= name.startswith("send")
        elif is_native and name.startswith("write") and target not in (sys.stdout, sys.stderr):
            try:
                is_file = stat.S_ISREG(os.fstat(target.fileno()).st_mode)  # type: ignore[union-attr]
            except (AttributeError, OSError, ValueError):
                return
            self.has_written, self.has_sent = (
                self.has_written or is_file,
                self.has_sent or not is_file,
            )


# These send without a Python socket.
_SENDERS = ("multiprocessing.connection", "zmq", "ssl")
