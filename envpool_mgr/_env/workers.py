"""The two places where an env can run: a process of its own, or the caller's."""

from __future__ import annotations

import contextlib
import copy
import os
import pickle
import socket
import sys
import threading
from time import monotonic
from typing import Any, Protocol

from envpool_mgr._backends.process import Process
from envpool_mgr._env.channel import Channel
from envpool_mgr._env.child import DUMP_SIGNAL
from envpool_mgr._env.faults import Faulted, Raised
from envpool_mgr._env.inner import InnerEnv
from envpool_mgr._env.lane import Lane
from envpool_mgr._env.portable import load_error
from envpool_mgr._forks import private_pair
from envpool_mgr._pickling import dumps, loads

_DUMP_SECONDS = 0.25
_EXIT_SECONDS = 0.5
_MAX_STACK_BYTES = 16384
# Not multiprocessing: that fails in daemonic workers, and imports the user's script again.
_BOOT = (
    "import sys, ast; sys.path[:], sys.argv[:], fds = ast.literal_eval(sys.argv[1]); "
    "from envpool_mgr._env.child import main; main(*fds)"
)


class Worker(Protocol):
    """Runs operations of an `InnerEnv`. They raise `Faulted` or `Raised`."""

    pid: int
    # False while an operation runs, and for good if one never finished.
    idle: bool

    def call(self, operation: str, args: tuple[Any, ...], timeout: float) -> Any: ...

    def begin_step(self, action: Any, timeout: float) -> None:
        """Lets the step run, if it can without us. Any fault comes from `finish`."""

    def finish(self, borrow: bool) -> Any:
        """The result. With `borrow`, its observation may be read only until the next one."""

    def last_observation(self) -> Any:
        """A new copy of the last good observation."""

    def interrupt(self) -> None:
        """From any thread: makes the running operation fail, and every later one."""

    def stop(self, *, want_stack: bool = False) -> str:
        """Ends the env, waits until it is gone, and returns its stack if that can be had."""

    def discard(self) -> None:
        """Ends the env if it still runs, and frees all that is left. Does not block."""


class ProcessWorker:
    def __init__(self, path: list[str]) -> None:
        self.idle = True
        self._timeout = self._deadline = 0.0
        self._unsent: OSError | None = None
        self._lock = threading.RLock()
        self._interrupted = False
        self._socket, theirs = private_pair()
        self._socket.setblocking(False)
        self._channel = Channel(self._socket)
        # Memory with no name: it goes with its last user, however that ends.
        self._files = [
            os.fdopen(os.memfd_create(f"envpool-mgr-{job}"), "rb", buffering=0)
            for job in ("actions", "results", "stack")
        ]
        fds = [theirs.fileno(), *(file.fileno() for file in self._files)]
        search = list(dict.fromkeys([*path, *map(os.path.abspath, sys.path)]))
        with theirs:
            argv = [
                sys.executable,
                "-u",
                "-c",
                _BOOT,
                ascii((search, list(map(str, sys.argv)), fds)),
            ]
            self._process = Process(argv, pass_fds=fds)
        self.pid = self._process.pid
        self._actions, self._results = Lane(fds[1]), Lane(fds[2])

    def call(self, operation: str, args: tuple[Any, ...], timeout: float) -> Any:
        self._begin(dumps((operation, args)), timeout)
        return self.finish(False)

    def begin_step(self, action: Any, timeout: float) -> None:
        parcel = self._actions.put(action)
        self._begin(parcel and pickle.dumps(("step", (parcel,))), timeout)

    def last_observation(self) -> Any:
        return self._results.get_again()[0]

    def interrupt(self) -> None:
        self._interrupted = True
        with self._lock, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def stop(self, *, want_stack: bool = False) -> str:
        with contextlib.suppress(TimeoutError):  # stuck in the kernel; its keeper will stay
            self._process.stop(_DUMP_SECONDS if want_stack else 0.0, DUMP_SIGNAL)
        return os.pread(self._files[2].fileno(), _MAX_STACK_BYTES, 0).decode(errors="replace")

    def discard(self) -> None:
        self._process.end()
        self.interrupt()
        with self._lock:
            self._socket.close()
        self._actions.close()
        self._results.close()
        for file in self._files:
            file.close()

    def _begin(self, request: bytes | None, timeout: float) -> None:
        self._timeout, self._deadline = timeout, monotonic() + timeout
        self.idle = False
        try:
            self._channel.send(request, self._deadline)
        except OSError as error:
            self._unsent = error

    def finish(self, borrow: bool) -> Any:
        try:
            if self._unsent is not None:
                raise self._unsent
            reply = self._channel.receive(self._deadline)
        except TimeoutError:
            raise Faulted("timeout", f"no answer within {self._timeout:g} s") from None
        except OSError:
            raise self._crash() from None
        if reply is None:
            step: Any = (*self._results.get(None, borrow), {})
            self.idle = True
            return step
        kind, content, warned = pickle.loads(reply)
        if kind == "step":
            parcel, info = content
            content = (*self._results.get(parcel, borrow), {} if info is None else loads(info))
        self.idle = True
        for warning in warned:
            warning.warn()
        if kind == "fault":
            raise Faulted(**content)
        if kind == "raised":
            raise Raised(load_error(*content), content[1])
        return loads(content) if kind == "value" else content

    def _crash(self) -> Faulted:
        ending = self._process.wait(0 if self._interrupted else _EXIT_SECONDS)
        return Faulted("crash", f"the env's process {ending or 'hung up'}", exit=ending)


class InlineWorker:
    """No deadline can be enforced here: the env's client must have its own."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.idle = True
        self._inner = InnerEnv()
        self._interrupted = False
        self._observation: Any = None

    def call(self, operation: str, args: tuple[Any, ...], timeout: float) -> Any:
        if self._interrupted:
            raise Faulted("crash", "the env was interrupted")
        self.idle = False
        try:
            result = getattr(self._inner, operation)(*args)
        except Exception as error:
            self.idle = True
            raise self._inner.judge(error) from None
        self.idle = True
        if operation not in ("reset", "step"):
            return result
        self._observation = copy.deepcopy(result[0])
        return self.last_observation(), *result[1:4], copy.copy(result[4])

    def begin_step(self, action: Any, timeout: float) -> None:
        self._action = action

    def finish(self, borrow: bool) -> Any:
        return self.call("step", (self._action,), 0.0)

    def last_observation(self) -> Any:
        return copy.deepcopy(self._observation)

    def interrupt(self) -> None:
        self._interrupted = True

    def stop(self, *, want_stack: bool = False) -> str:
        # There is no process whose end would free the client's sockets, so it has to be asked.
        with contextlib.suppress(Exception):
            self._inner.close()
        return ""

    def discard(self) -> None:
        self._interrupted = True
        self._inner = InnerEnv()
