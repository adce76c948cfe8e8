"""The env's own process: runs one operation at a time for its wrapper."""

from __future__ import annotations

import faulthandler
import os
import pickle
import sys
import traceback
import warnings
from collections import deque
from dataclasses import replace
from typing import Any, NoReturn

from gymnasium.spaces import Box

from envpool_mgr._backends.process import Exit
from envpool_mgr._env.child.inner import GIVE_STEPS, InnerEnv
from envpool_mgr._env.child.offspring import offspring
from envpool_mgr._env.child.script import LikeTheScript, run_destructors, run_exit_hooks
from envpool_mgr._env.child.sources import new_sources
from envpool_mgr._env.faults import Step, Symptom
from envpool_mgr._env.process.channel import DUMP_SIGNAL, STEP, STEP_WITH_INFO, End, Reply
from envpool_mgr._env.process.frames import open_row
from envpool_mgr._env.process.portable import Warned, dump_error
from envpool_mgr._env.process.shared_values import Pickled, SharedValues
from envpool_mgr._errors import ConfigError, describe_error
from envpool_mgr._pickling import dumps, loads

_MAX_WARNINGS = 100


class _Child:
    def __init__(self, channel: End, *shared: SharedValues) -> None:
        self._channel = channel
        self._actions, self._results, self._infos = shared
        self._script = LikeTheScript()
        self._inner = InnerEnv(self._script)
        offspring()  # before the user's modules take their own references to what it overhears
        self.has_closed = False
        self._import_path = set(sys.path)
        dumps(Box(0, 1))  # the first time is slow, and a warm process can do it ahead
        self._warned: deque[Warned] = deque(maxlen=_MAX_WARNINGS)
        # Every kind goes to the wrapper's process once, and the user's filters decide there.
        warnings.simplefilter("default")
        warnings.showwarning = self._on_warning

    def serve(self) -> int:
        """Returns the exit code."""
        channel, inner, warned, logged = (
            self._channel,
            self._inner,
            self._warned,
            self._script.logged,
        )
        while not self.has_closed and (request := channel.receive()):
            operation = "step"
            try:
                if request == STEP:
                    reply = self._put(inner.step(self._actions.get(None)))
                else:
                    operation, args = loads(request)
                    reply = self._run(operation, args)
            except SystemExit as error:
                ending = Exit(error.code if isinstance(error.code, int) else int(bool(error.code)))
                message = f": {describe_error(error)}" if error.code != ending.code else ""
                detail = f"the env's process {ending}{message}"
                self._send(symptom=Symptom("crash", detail, traceback.format_exc(), exit=ending))
                return ending.code
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                self._infos.close()  # it may have turned, and the wrapper will not hear of that
                symptom = inner.symptom_of(error, operation)
                pickled = b"" if symptom.error is None else dump_error(symptom.error)
                reply = {"symptom": replace(symptom, error=None), "value": pickled}
            if type(reply) is dict:
                self._send(**reply)
            elif inner.news or warned or logged or new_sources:
                self._send(step=(None, reply != STEP, None))
            else:
                channel.signal(reply)
        return 0

    def let_go(self) -> None:
        run_destructors(vars(self._inner).clear)

    def _send(self, **content: Any) -> None:
        warned = [self._warned.popleft() for _ in range(len(self._warned))]
        sources = dict(new_sources.popitem() for _ in range(len(new_sources)))
        logged = [self._script.logged.popleft() for _ in range(len(self._script.logged))]
        added = [entry for entry in sys.path if entry not in self._import_path]
        self._import_path.update(added)
        folders = [os.path.abspath(entry) for entry in added]
        reply = Reply(warned, logged, self._inner.take_news(), sources, folders, **content)
        self._channel.send(pickle.dumps(tuple(reply)))

    def _run(self, operation: str, args: tuple[Any, ...]) -> Any:
        if operation == "step":
            return self._step(*args)
        if operation == "close":
            return self._close(*args)
        result = self._inner.run(operation, args)
        if operation in GIVE_STEPS:
            return self._put(result)
        return {"value": _dump(result, f"The result of {operation}")}

    def _step(self, action: Pickled | None, address: bytes | None = None) -> Any:
        aimed = self._results.aim(open_row(address) if address else {})
        try:
            return self._put(self._inner.step(self._actions.get(action)))
        finally:
            aimed.clear()

    def _close(self, is_asked: bool = True) -> Any:
        self.has_closed = True
        try:
            self._inner.close(is_asked)
        finally:
            run_exit_hooks()
        return {"value": dumps(None)}

    def _put(self, step: Step) -> Any:
        """Returns a signal, or else the content of a `Reply`."""
        observation, reward, terminated, truncated, info = step
        has_info, pickled_info = type(info) is not dict or len(info) > 0, None
        if has_info:  # first: once the results' banks have turned, the wrapper must hear of it
            try:
                pickled_info = self._infos.put(info)
            except Exception:
                _dump(info, "The info")
                raise
        pickled = self._results.put((observation, reward, terminated, truncated))
        if pickled is None and pickled_info is None:
            return STEP_WITH_INFO if has_info else STEP
        return {"step": (pickled, has_info, pickled_info)}

    def _on_warning(self, *args: Any, **kwargs: Any) -> None:
        self._warned.append(Warned.of(*args[:4]))


def _dump(value: Any, what: str, depth: int = 4) -> bytes:
    try:
        return dumps(value)
    except Exception as error:
        for key, item in value.items() if isinstance(value, dict) and depth else ():
            _dump(item, f"{what}[{key!r}]", depth - 1)
        raise ConfigError(
            f"{what} cannot be pickled, so it cannot leave the env's process: "
            f"{describe_error(error)}. Use plain data, or isolation='none'."
        ) from None


def main(requests: int, replies: int, stack: int, mailbox: int, *shared: int) -> NoReturn:
    code = 1
    try:
        for fd in (requests, replies, stack, mailbox, *shared):
            os.set_inheritable(fd, False)
        faulthandler.enable(stack)
        faulthandler.register(DUMP_SIGNAL, stack, chain=True)
        child = _Child(End(requests, replies, mailbox), *map(SharedValues, shared))
        code = child.serve()
        if child.has_closed:
            child.let_go()
    except BaseException:
        os.write(stack, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(code)
