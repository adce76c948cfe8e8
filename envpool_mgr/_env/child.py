"""The env's own process: runs one operation at a time for its wrapper."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections import deque
from typing import Any, NoReturn

from gymnasium.spaces import Box

from envpool_mgr._env.channel import SIGNALS, STEP, STEP_WITH_INFO, ChildEnd, framed
from envpool_mgr._env.faults import Faulted
from envpool_mgr._env.inner import InnerEnv, Step
from envpool_mgr._env.lane import Lane
from envpool_mgr._env.portable import Warned, dump_error
from envpool_mgr._errors import ConfigError, describe_error
from envpool_mgr._pickling import dumps, loads

# Writes every thread's stack and ends the process, even while native code holds the GIL.
DUMP_SIGNAL = signal.SIGUSR2
_MAX_WARNINGS = 100


class _Child:
    def __init__(self, channel: ChildEnd, actions: Lane, results: Lane, infos: Lane) -> None:
        self._channel = channel
        self._actions, self._results, self._infos = actions, results, infos
        self._inner = InnerEnv()
        dumps(Box(0, 1))  # the first time is slow, and a spare can do it ahead
        self._warned: deque[Warned] = deque(maxlen=_MAX_WARNINGS)
        # Every kind goes to the wrapper's process once, and the user's filters decide there.
        warnings.simplefilter("default")
        warnings.showwarning = self._on_warning

    def serve(self) -> None:
        channel, inner = self._channel, self._inner
        while True:
            request = channel.receive()
            try:
                if request == STEP:
                    reply = self._put(inner.step(self._actions.get(None)))
                else:
                    reply = self._run(*loads(request))
            except Exception as error:
                self._infos.close()  # it may have turned, and the wrapper will not hear of that
                verdict = inner.judge(error)
                if isinstance(verdict, Faulted):
                    reply = ("fault", vars(verdict))
                else:
                    reply = ("raised", (dump_error(verdict.error), verdict.stack))
            if not self._warned and reply in SIGNALS:
                channel.signal(reply)
            else:
                warned = [self._warned.popleft() for _ in range(len(self._warned))]
                whole = reply if type(reply) is tuple else ("step", (None, reply != STEP, None))
                channel.send(framed(pickle.dumps((*whole, warned))))

    def _run(self, operation: str, args: tuple[Any, ...]) -> Any:
        if operation == "step":
            return self._put(self._inner.step(self._actions.get(*args)))
        if operation == "reset":
            return self._put(self._inner.reset(*args))
        result = getattr(self._inner, operation)(*args)
        return "value", _dump(result, f"The result of {operation}")

    def _put(self, step: Step) -> Any:
        """Returns a signal, or else what the lanes could not carry."""
        observation, reward, terminated, truncated, info = step
        has_info, info_parcel = type(info) is not dict or len(info) > 0, None
        if has_info:  # first: once the results' lane has turned, the wrapper must hear of it
            try:
                info_parcel = self._infos.put(info)
            except Exception:
                _dump(info, "The info")
                raise
        parcel = self._results.put((observation, reward, terminated, truncated))
        if parcel is None and info_parcel is None:
            return STEP_WITH_INFO if has_info else STEP
        return "step", (parcel, has_info, info_parcel)

    def _on_warning(self, *args: Any, **kwargs: Any) -> None:
        self._warned.append(Warned.of(*args[:4]))


def _dump(value: Any, what: str) -> bytes:
    try:
        return dumps(value)
    except Exception as error:
        for key, item in value.items() if isinstance(value, dict) else ():
            _dump(item, f"{what}[{key!r}]")
        raise ConfigError(
            f"{what} cannot be pickled, so it cannot leave the env's process: "
            f"{describe_error(error)}. Use plain data, or isolation='none'."
        ) from None


def main(requests: int, replies: int, stack: int, *lanes: int) -> NoReturn:
    code = 1
    try:
        for fd in (requests, replies, stack, *lanes):
            os.set_inheritable(fd, False)
        faulthandler.enable(stack)
        faulthandler.register(DUMP_SIGNAL, stack, chain=True)
        _Child(ChildEnd(requests, replies), *map(Lane, lanes)).serve()
    except ConnectionError:
        code = 0
    except BaseException as error:
        os.write(stack, traceback.format_exc().encode(errors="replace"))
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            code = error.code
        elif isinstance(error, SystemExit) and error.code is not None:
            print(error.code, file=sys.stderr)
    finally:
        # Native clients abort or hang in their destructors.
        os._exit(code)
