"""Runs an env's operations in a process of its own, and never waits long for one.

A thread would be no guard against a call that holds the GIL.

A healthy step bypasses the driver: its action and results lie in shared memory, and one byte goes
through a pipe each way. The driver takes over when an answer is late, and watches the deadline and
the lease. After a fault, neither the pipes nor the memory are used again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol

from envpool_mgr import _clock, _linux
from envpool_mgr._backends.process import BackgroundProcess
from envpool_mgr._env.faults import Symptom
from envpool_mgr._env.messages import Answer, News, Sources
from envpool_mgr._env.process.channel import DUMP_SIGNAL, STEP, STEP_WITH_INFO, Reply, WrapperEnd
from envpool_mgr._env.process.frames import Destination
from envpool_mgr._env.process.portable import load_error
from envpool_mgr._env.process.shared_values import SharedValues
from envpool_mgr._env.script_settings import log_here
from envpool_mgr._env.setup import Call
from envpool_mgr._pickling import dumps, loads
from envpool_mgr._waiting import Signal, Wait

# At once, after a dump of its stack, or after its own `close`.
Ending = Literal["kill", "dump", "close"]

# The time that a process gets to vanish after SIGKILL. One that is stuck in the kernel never does.
KILL_SECONDS = 10.0
# What a process takes of `ulimit -n`: pipes, files in memory and their maps, and its keeper's line.
FILES_PER_PROCESS = 12
_DUMP_SECONDS = 0.25
_EXIT_SECONDS = 0.5
_MAX_STACK_BYTES = 16384
# Not multiprocessing: that fails in daemonic workers, and imports the user's script again.
_BOOT = (
    "import sys, ast; sys.path[:], sys.argv[:], fds = ast.literal_eval(sys.argv[1]); "
    "from envpool_mgr._env.child.main import main; main(*fds)"
)


class Surroundings(NamedTuple):
    """What a process starts with."""

    variables: dict[str, str]
    folder: str
    path: list[str]
    argv: list[str]
    # Each process adds the modules that it is the first to import.
    sources: Sources


class Worker(Protocol):
    """Runs the operations of an `InnerEnv`, one at a time."""

    # Whether an operation can be given up, at its deadline or when the lease is lost.
    is_isolated: bool
    # False from the start of an operation until its answer has been received.
    is_idle: bool
    # Set once nothing is left of the env.
    gone: Signal[None]
    news: News

    @property
    def pid(self) -> int: ...

    def send(self, call: Call) -> None: ...

    def send_step(self, action: Any) -> None: ...

    def receive(self, patience: float = 0.0, borrow: bool = False) -> Answer | None:
        """The answer, if it has come. With `borrow`, its observation lasts until the next."""

    def wait(self, seconds: float, signal: Signal[Any]) -> Wait:
        """Ends when it is worth calling `receive` again."""

    def last_observation(self) -> Any:
        """A new copy of the last good observation."""

    def last_info(self) -> Any:
        """Likewise, of the info that came with it."""

    def end(self, how: Ending, seconds: float) -> None:
        """Begins to end the env."""

    def stack(self) -> str:
        """Where the env was when it crashed, or was ended with a dump."""

    def free(self) -> None:
        """Ends the env if it still runs, and frees the rest. The collector may call it."""


class ProcessWorker:
    is_isolated = True

    def __init__(self, surroundings: Surroundings) -> None:
        self.is_idle, self._has_info = True, False
        self.news: News = {}
        # Where the next step is to write the large parts of its observation.
        self.destination: Destination | None = None
        variables, folder, path, arguments, self._sources = surroundings
        self._hung_up_at: float | None = None
        with contextlib.ExitStack() as opened:
            # Memory with no name: it goes with its last user, however that ends.
            memory = []
            for job in ("stack", "mailbox", "actions", "results", "infos"):
                file = os.fdopen(_linux.memfd_create(f"envpool-mgr-{job}"), "rb", buffering=0)
                memory.append(opened.enter_context(file).fileno())
            self._stack = memory[0]
            self._channel = channel = WrapperEnd(memory[1])
            shared = self._actions, self._results, self._infos = [*map(SharedValues, memory[2:])]
            for close in (channel.close, *(values.close for values in shared)):
                opened.callback(close)
            fds = [channel.their_in.fileno(), channel.their_out.fileno(), *memory]
            argv = [sys.executable, "-u", "-c", _BOOT, ascii((path, arguments, fds))]
            cwd = folder if os.path.isdir(folder) else None
            with channel.their_out:
                self._process = BackgroundProcess(argv, env=variables, cwd=cwd, pass_fds=fds)
            opened.callback(self._process.end)
            self.free, self.gone = opened.pop_all().close, self._process.gone

    @property
    def pid(self) -> int:
        return self._process.pid

    def report_sources_to(self, sources: Sources) -> None:
        self._sources = sources

    def send(self, call: Call) -> None:
        request, self._is_closing = dumps(tuple(call)), call.operation == "close"
        self.is_idle = False
        self._channel.send(request)

    def send_step(self, action: Any) -> None:
        self.is_idle = False  # first, since Ctrl-C may come between any two of these lines
        try:
            pickled = self._actions.put(action)
        except Exception:
            self.is_idle = True
            raise
        if self.destination is not None:
            (address, arrays), self.destination = self.destination, None
            self._results.aim(arrays)
            self._channel.send(pickle.dumps(("step", (pickled, address))))
        elif pickled is None:
            self._channel.signal(STEP)
        else:
            self._channel.send(pickle.dumps(("step", (pickled,))))

    def receive(self, patience: float = 0.0, borrow: bool = False) -> Answer | None:
        reply = self._channel.receive(patience)
        if reply == STEP:
            step: Answer = self._results.get(None, borrow) + ({},)  # noqa: RUF005  (the step path)
            self.is_idle, self._has_info = True, False
            return step
        if reply == STEP_WITH_INFO:
            whole: Answer = (*self._results.get(None, borrow), self._infos.get(None))
            self.is_idle = self._has_info = True
            return whole
        if not reply:
            return None if reply is None else self._crash()
        return self._unpack(Reply(*pickle.loads(reply)), borrow)

    def wait(self, seconds: float, signal: Signal[Any]) -> Wait:
        if self._hung_up_at is not None:
            return Wait(min(seconds, _EXIT_SECONDS), self._process.exited)
        return Wait(seconds, signal, (self._channel.file,))

    def last_observation(self) -> Any:
        return self._results.get_again()[0]

    def last_info(self) -> Any:
        return self._infos.get_again() if self._has_info else {}

    def end(self, how: Ending, seconds: float) -> None:
        if how == "close":
            if not self._is_closing:
                self.send(Call("close"))  # it exits after that
            self._process.end(seconds, first=0)
        else:
            self._process.end(_DUMP_SECONDS if how == "dump" else 0.0, DUMP_SIGNAL)

    def stack(self) -> str:
        return os.pread(self._stack, _MAX_STACK_BYTES, 0).decode(errors="replace")

    def _unpack(self, reply: Reply, borrow: bool) -> Answer:
        self.news.update(reply.news)
        self._sources.update(reply.sources | self._sources if reply.sources else {})
        for folder in reply.import_path:  # the reply may hold objects whose classes live there
            if folder not in sys.path:
                sys.path.append(folder)
        if reply.step is not None:
            pickled, has_info, pickled_info = reply.step
            results, self._has_info = self._results.get(pickled, borrow), has_info
            step: Answer = (*results, self._infos.get(pickled_info) if has_info else {})
        self.is_idle = True
        for record in reply.records:
            log_here(record)
        for warning in reply.warnings:
            warning.warn()
        if (symptom := reply.symptom) is None:
            return step if reply.step else (loads(reply.value),)
        if symptom.kind is None:
            return replace(symptom, error=load_error(reply.value, symptom.stack or symptom.detail))
        return symptom

    def _crash(self) -> Symptom | None:
        """The pipe closes a moment before the keeper can say how the process has ended."""
        if self._hung_up_at is None:
            self._hung_up_at = _clock.now()
        ending = self._process.exited.value
        if ending is None and _clock.now() < self._hung_up_at + _EXIT_SECONDS:
            return None
        return Symptom("crash", f"the env's process {ending or 'hung up'}", exit=ending)
