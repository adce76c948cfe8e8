"""The two places where an env can run: a process of its own, or the caller's."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import pickle
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from envpool_mgr._backends.process import Process
from envpool_mgr._env.channel import STEP, WrapperEnd, framed
from envpool_mgr._env.child import DUMP_SIGNAL
from envpool_mgr._env.faults import Faulted, Raised
from envpool_mgr._env.inner import InnerEnv
from envpool_mgr._env.lane import Lane
from envpool_mgr._env.portable import load_error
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

    def begin_step(self, action: Any, now: float, timeout: float) -> None:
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
        self._interrupted = False
        self._channel = channel = WrapperEnd()
        # Memory with no name: it goes with its last user, however that ends.
        self._files = [
            os.fdopen(os.memfd_create(f"envpool-mgr-{job}"), "rb", buffering=0)
            for job in ("stack", "actions", "results", "infos")
        ]
        fds = [file.fileno() for file in (channel.their_in, channel.their_out, *self._files)]
        search = list(dict.fromkeys([*path, *map(os.path.abspath, sys.path)]))
        arguments = ascii((search, list(map(str, sys.argv)), fds))
        with channel.their_out:
            self._process = Process([sys.executable, "-u", "-c", _BOOT, arguments], pass_fds=fds)
        self.pid = self._process.pid
        self._actions, self._results, self._infos = map(Lane, fds[3:])

    def call(self, operation: str, args: tuple[Any, ...], timeout: float) -> Any:
        self._begin(dumps((operation, args)), monotonic(), timeout)
        return self.finish(False)

    def begin_step(self, action: Any, now: float, timeout: float) -> None:
        if (parcel := self._actions.put(action)) is not None or self._interrupted:
            self._begin(pickle.dumps(("step", (parcel,))), now, timeout)
            return
        self._timeout, self._deadline, self.idle = timeout, now + timeout, False
        self._channel.signal(STEP)

    def finish(self, borrow: bool) -> Any:
        try:
            if self._unsent is not None:
                raise self._unsent
            reply = self._channel.receive(self._deadline)
        except TimeoutError:
            raise Faulted("timeout", f"no answer within {self._timeout:g} s") from None
        except OSError:
            raise self._crash() from None
        if type(reply) is bytes:
            info = {} if reply == STEP else self._infos.get(None)
            step = self._results.get(None, borrow) + (info,)  # noqa: RUF005  (the step path)
            self.idle = True
            return step
        kind, content, warned = pickle.loads(reply)
        if kind == "step":
            parcel, has_info, info_parcel = content
            results = self._results.get(parcel, borrow)
            content = (*results, self._infos.get(info_parcel) if has_info else {})
        self.idle = True
        for warning in warned:
            warning.warn()
        if kind == "fault":
            raise Faulted(**content)
        if kind == "raised":
            raise Raised(load_error(*content), content[1])
        return loads(content) if kind == "value" else content

    def last_observation(self) -> Any:
        return self._results.get_again()[0]

    def interrupt(self) -> None:
        self._interrupted = True
        self._channel.interrupt()

    def stop(self, *, want_stack: bool = False) -> str:
        with contextlib.suppress(TimeoutError):  # stuck in the kernel; its keeper will stay
            self._process.stop(_DUMP_SECONDS if want_stack else 0.0, DUMP_SIGNAL)
        return os.pread(self._files[0].fileno(), _MAX_STACK_BYTES, 0).decode(errors="replace")

    def discard(self) -> None:
        self._process.end()
        self.interrupt()
        self._channel.close()
        for lane in (self._actions, self._results, self._infos):
            lane.close()
        for file in self._files:
            file.close()

    def _begin(self, request: bytes, now: float, timeout: float) -> None:
        self._timeout, self._deadline, self.idle = timeout, now + timeout, False
        try:
            if self._interrupted:  # its server may be somebody else's by now
                raise ConnectionError
            self._channel.send(framed(request), self._deadline)
        except OSError as error:
            self._unsent = error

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
        self._recall: Callable[[], Any] = lambda: None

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
        if (recall := self._inner.observation_recall()) is not None:
            self._recall = recall
            return result
        self._recall = functools.partial(copy.deepcopy, copy.deepcopy(result[0]))
        return self._recall(), *result[1:4], copy.copy(result[4])

    def begin_step(self, action: Any, now: float, timeout: float) -> None:
        self._action = action

    def finish(self, borrow: bool) -> Any:
        return self.call("step", (self._action,), 0.0)

    def last_observation(self) -> Any:
        return self._recall()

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
