"""The env's own process: runs one operation at a time for its wrapper."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import socket
import sys
import traceback
import warnings
from collections import deque
from typing import Any, NoReturn

from envpool_mgr._env.channel import Channel
from envpool_mgr._env.faults import Faulted
from envpool_mgr._env.inner import InnerEnv, Step
from envpool_mgr._env.lane import Lane
from envpool_mgr._env.portable import Warned, dump_error
from envpool_mgr._errors import ConfigError, describe_error
from envpool_mgr._forks import private
from envpool_mgr._pickling import dumps, loads

# Writes every thread's stack and ends the process, even while native code holds the GIL.
DUMP_SIGNAL = signal.SIGUSR2
_MAX_WARNINGS = 100


class _Child:
    def __init__(self, channel: Channel, actions: Lane, results: Lane) -> None:
        self._channel = channel
        self._actions = actions
        self._results = results
        self._inner = InnerEnv()
        self._warned: deque[Warned] = deque(maxlen=_MAX_WARNINGS)
        # Every kind goes to the wrapper's process once, and the user's filters decide there.
        warnings.simplefilter("default")
        warnings.showwarning = self._on_warning

    def serve(self) -> None:
        while True:
            request = self._channel.receive()
            try:
                reply = self._run(request)
            except Exception as error:
                verdict = self._inner.judge(error)
                if isinstance(verdict, Faulted):
                    reply = ("fault", vars(verdict))
                else:
                    reply = ("raised", (dump_error(verdict.error), verdict.stack))
            if reply is None and not self._warned:
                self._channel.send(None)
            else:
                warned = [self._warned.popleft() for _ in range(len(self._warned))]
                self._channel.send(pickle.dumps((*(reply or ("step", (None, None))), warned)))

    def _run(self, request: bytes | bytearray | None) -> tuple[str, Any] | None:
        if request is None:
            return self._send_step(self._inner.step(self._actions.get(None)))
        operation, args = loads(request)
        if operation == "step":
            return self._send_step(self._inner.step(self._actions.get(*args)))
        if operation == "reset":
            return self._send_step(self._inner.reset(*args))
        result = getattr(self._inner, operation)(*args)
        return "value", _dump(result, f"The result of {operation}")

    def _send_step(self, step: Step) -> tuple[str, Any] | None:
        # The info first: once the lane has turned, the wrapper must hear of it.
        info = None if type(step[4]) is dict and not step[4] else _dump(step[4], "The info")
        parcel = self._results.put(tuple(step[:4]))
        return None if parcel is None and info is None else ("step", (parcel, info))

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


def main(sock: int, actions: int, results: int, stack: int) -> NoReturn:
    code = 1
    try:
        for fd in (sock, actions, results, stack):
            os.set_inheritable(fd, False)
        faulthandler.enable(stack)
        faulthandler.register(DUMP_SIGNAL, stack, chain=True)
        channel = Channel(private(socket.socket(fileno=sock)))
        _Child(channel, Lane(actions), Lane(results)).serve()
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
